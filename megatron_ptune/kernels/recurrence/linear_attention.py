"""The gated delta rule on flash-linear-attention's kernels, which only a GPU's run imports.

They are compiled and tuned for a backbone's heads and precision, not for the rows' lengths.
"""

import inspect
import os
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from megatron_ptune.kernels.budgets import CHUNK
from megatron_ptune.kernels.joining import joined
from megatron_ptune.kernels.recurrence.delta_rule import DecayWeights, DeltaInputs
from megatron_ptune.kernels.recurrence.plan import Level, RecurrencePlan

LIBRARY = "flash-linear-attention"


def is_installed() -> bool:
    """Whether flash-linear-attention is installed."""
    return find_spec("fla") is not None


class LinearAttention:
    """The library's `delta_rule`, with products and outputs in `dtype` and states in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            # Triton would otherwise round the factors of the library's products to 10 bits.
            os.environ.setdefault("TRITON_F32_DEFAULT", "tf32x3")
        self._dtype, self._library = dtype, import_module("fla.ops.gated_delta_rule")
        # It ignores arguments that it does not know, and would then wait for the device.
        signature = inspect.signature(self._library.chunk_gated_delta_rule)
        if "chunk_indices" not in signature.parameters:
            raise ImportError("fla-core 0.6 or later is needed")

    def __call__(
        self, inputs: DeltaInputs, decay: DecayWeights, given: Tensor, plan: RecurrencePlan
    ) -> tuple[Tensor, Tensor]:
        tree = plan.in_levels
        heads = *inputs.queries_keys.unbind(2), inputs.values
        queries, keys, values = (x.to(self._dtype) for x in heads)
        parts = queries, keys, values.flatten(1, 2), inputs.strengths, inputs.decays
        sizes = [level.num_tokens for level in tree.levels]
        by_level = (tree.by_level(x)[None].split(sizes, dim=1) for x in parts)
        outputs, states = [], [given]
        for level, *own in zip(tree.levels, *by_level, strict=True):
            output, state = self._advance(level, own, decay, level.origins(states[-1]))
            outputs.append(output.squeeze(0))
            states.append(state)
        kept = given[:0] if tree.kept is None else tree.kept(joined(states[1:]))
        return tree.by_token(joined(outputs)), kept

    def _advance(
        self, level: Level, parts: Sequence[Tensor], decay: DecayWeights, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        queries, keys, values, strengths, decays = parts
        arguments = {
            "q": queries,
            "k": keys,
            "v": values,
            "beta": strengths,
            "g": decays,
            "A_log": decay.log_rate,
            "dt_bias": decay.bias,
            "cu_seqlens": level.bounds,
            "initial_state": states,
            # Even where none is wanted, so that only the kernels which were checked ever run.
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "use_gate_in_kernel": True,
        }
        # Token by token is one launch, and the chunks take a dozen. It has no backward pass.
        if level.longest <= CHUNK and not torch.is_grad_enabled():
            return self._library.fused_recurrent_gated_delta_rule(**arguments)
        return self._library.chunk_gated_delta_rule(
            **arguments, chunk_indices=level.chunks, chunk_size=CHUNK
        )
