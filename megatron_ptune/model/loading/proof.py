"""The generic family's proof at load, that a stage computes what transformers' own pass does.

Both sides have stand-in weights in float32. So the proof is quick at any size, and its tolerance
is tight whatever the precision, the quantisation and the real weights are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.data.rows import InputSequence, TokenIds
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.model.batching.kv_cache import KVCache
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.batching.packing import (
    PackedSequence,
    Packer,
    PromptOffsets,
    pack_sequences,
)
from megatron_ptune.model.families.generic.description import refusal
from megatron_ptune.model.families.generic.stand_ins import StandInMatrix, give_stand_ins, stand_in
from megatron_ptune.model.families.generic.tracing import UnfitError
from megatron_ptune.model.generic_stage import GenericStage
from megatron_ptune.model.layers.planned import PlannedExperts, PlannedLinear
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.failures import Failure
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.parallel.world import World
from megatron_ptune.pretrained.transformers_model import empty_model

_TOLERANCE = 1e-3
_VOCABULARY = 32
_START = [9, 21, 5, 13, 7]
_ROWS = [np.array(ids, np.int32) for ids in ([*_START, 11, 30], [*_START, 17, 6, 25], [8, 19, 12])]


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    earlier, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = earlier


@_without_tf32()
def prove(backbone: str, architecture: Architecture, layers: range, world: World) -> None:
    """Refuses a model whose stages differ from transformers' pass. All ranks call it together."""
    # The last row is as far on as a row can be, since some models rotate by a batch's farthest.
    shift = architecture.max_positions - len(_ROWS[-1])
    batches = {
        "packed rows": _packed(world.device, shift, share_prefix=False),
        "a shared start": _packed(world.device, shift, share_prefix=True),
    }
    batches["a prefill"], batches["cached decoding"] = _cached(world.device)
    try:
        stage = _stand_in_stage(architecture, layers, world)
        found = run_pipeline(
            world,
            list(batches.values()),
            lambda batch, received: stage(batch, received, {}),
            lambda _, states: (states, states.cpu()),
            backward=False,
        )
        errors = {}
        if world.is_last_stage:
            rows = _their_states(architecture, shift)
            whole = torch.cat(rows)
            parts = [torch.cat([row[part] for row in rows[:-1]]) for part in np.s_[:-1, -1:]]
            errors = dict(zip(batches, map(_error, found, [whole, whole, *parts]), strict=True))
        for theirs in world.everyone.all_gather_object(errors):
            for name, error in theirs.items():
                if not error < _TOLERANCE:
                    raise UnfitError(f"with {name}, it is {error:.1%} off transformers' own pass")
    except Exception as error:  # transformers' code may raise anything
        if Failure.of(error).is_second_hand:
            raise
        where = backbone if world.layout.world_size == 1 else f"On {world.layout}, {backbone}"
        raise refusal(where, architecture.family, error) from error


def _packed(device: torch.device, shift: int, *, share_prefix: bool) -> Microbatch:
    tasks = ["", "", "apart"]
    sequences = [
        InputSequence(task, None, ids, outputs=np.arange(len(ids)))
        for task, ids in zip(tasks, _ROWS, strict=True)
    ]
    batch = pack_sequences(sequences, PromptOffsets(), device, share_prefix=share_prefix)
    batch.decoder.queries.positions[-len(_ROWS[-1]) :] += shift
    return batch


def _cached(device: torch.device) -> tuple[Microbatch, Microbatch]:
    """Returns all but the last token of the near rows, and then those."""
    cache = KVCache(sum(map(len, _ROWS)))
    prefill, decode = (Packer(device, PromptOffsets(), cache) for _ in range(2))

    def add(packer: Packer, ids: TokenIds, after: PackedSequence) -> PackedSequence:
        whole = packer.add_tokens(ids, after, cache.allocate(len(ids)))
        packer.add_outputs(whole, np.arange(len(after), len(whole)))
        return PackedSequence.cached(whole.keys)

    for ids in _ROWS[:-1]:
        add(decode, ids[-1:], add(prefill, ids[:-1], PackedSequence.cached()))
    return prefill.finish(), decode.finish()


def _stand_in_stage(architecture: Architecture, layers: range, world: World) -> Stage:
    runtime, device = Runtime(world, torch.float32, FrozenMatrix), world.device
    small = replace(architecture, vocab_size=_VOCABULARY, head_scale=1)
    with torch.device("meta"):
        stage = GenericStage(small, layers, runtime)
    give_stand_ins(stage.model, device)
    assert architecture.generic is not None
    if stage.embedding is not None:
        shape = architecture.vocab_size, architecture.hidden_size
        table = stand_in(f"{architecture.generic.embedding}.weight", shape, device)
        stage.embedding.weight = _own(table, runtime.share_of(_VOCABULARY))
    module: Any
    for path, tokens, _ in architecture.generic.layer_tables:
        module = stage.model.get_submodule(path)
        (share,) = module.shares
        whole = stand_in(f"{path}.weight", (tokens, share.whole), device)
        module.weight = torch.nn.Parameter(_own(whole.T, share).T, requires_grad=False)
    for name, module in stage.model.named_modules():
        if isinstance(module, PlannedLinear):
            _set_linear(module, name.removesuffix(module.spec.paths[0]), device)
        elif isinstance(module, PlannedExperts):
            assert architecture.generic.experts is not None
            first, hidden = architecture.generic.experts.first, Share.even(module.width, 0, 1)
            _set_experts(module.up, StandInMatrix(f"{name}.{first}", module.parts, hidden, device))
            down = StandInMatrix(f"{name}.down_proj", [hidden], module.units, device)
            _set_experts(module.down, down)
    return stage


def _set_linear(module: PlannedLinear, layer: str, device: torch.device) -> None:
    parts = list(zip((layer + path for path in module.spec.paths), module.outputs, strict=True))
    matrices = [StandInMatrix(name, [share], module.inputs, device) for name, share in parts]

    def stacked(inputs: Tensor, bias: Tensor | None) -> Tensor:
        outputs = torch.cat([matrix(inputs) for matrix in matrices], dim=1)
        return outputs if bias is None else outputs + bias

    linear: Any = module.linear
    linear.matrix = stacked
    if module.spec.has_bias:
        biases = [_own(stand_in(f"{name}.bias", [x.whole], device), x) for name, x in parts]
        linear.bias = torch.nn.Parameter(torch.cat([*biases]), requires_grad=False)


def _set_experts(linear: Any, matrix: StandInMatrix) -> None:
    linear.matrix = lambda inputs, _ends: matrix(inputs)


def _own(whole: Tensor, share: Share) -> torch.nn.Parameter:
    return torch.nn.Parameter(whole[share.span.start :][: share.size], requires_grad=False)


@torch.no_grad()
def _their_states(architecture: Architecture, shift: int) -> list[Tensor]:
    """Returns what the head is given for each row alone, with transformers' masks and attention."""
    assert architecture.generic is not None
    model = empty_model(architecture.generic.settings, torch.device("cpu"))
    give_stand_ins(model, torch.device("cpu"))
    states: list[Tensor] = []

    def keep(hidden: Tensor) -> Tensor:
        states.append(hidden[0])
        return hidden

    model.get_output_embeddings().forward = keep
    for ids in _ROWS[:-1]:
        model(input_ids=torch.tensor(ids).long()[None], use_cache=False)
    far = torch.tensor(_ROWS[-1]).long()[None]
    model(input_ids=far, position_ids=shift + torch.arange(far.shape[1])[None], use_cache=False)
    return states


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
