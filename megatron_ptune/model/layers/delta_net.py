"""The Gated DeltaNet sublayer, which takes attention's place in a recurrent layer."""

from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import DeltaNetSpec, LayerSpec
from megatron_ptune.config.specs.prompt import state_names
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.joining import joined
from megatron_ptune.kernels.recurrence.delta_rule import DecayWeights
from megatron_ptune.kernels.recurrence.mixing import MixerWeights, States, by_key_head, mix_run
from megatron_ptune.model.batching.recurrent_run import AnyRecurrentRun, RecurrentRun, RecurrentStep
from megatron_ptune.model.layers.attention import BatchAttention
from megatron_ptune.model.layers.recompute import recomputed
from megatron_ptune.model.layers.sublayer import ResidualStream, Sublayer
from megatron_ptune.model.layers.tensor_parallel import ColumnLinear, Norm, RowLinear
from megatron_ptune.model.runtime import Runtime


class Convolution(nn.Module):
    """The weights of the short convolution, split by channel over TP."""

    split_dims: ClassVar = {"weight": 0}

    def __init__(self, shares: list[Share], kernel_size: int) -> None:
        super().__init__()
        self.shares = shares
        self.weight = nn.Parameter(torch.empty(sum(x.size for x in shares), 1, kernel_size))


class Decay(nn.Module):
    """The weights that set each head's decay, split by head over TP."""

    split_dims: ClassVar = {"log_rate": 0, "bias": 0}

    def __init__(self, heads: Share) -> None:
        super().__init__()
        self.shares = [heads]
        self.log_rate = nn.Parameter(torch.empty(heads.size))
        self.bias = nn.Parameter(torch.empty(heads.size))

    @property
    def weights(self) -> DecayWeights:
        return DecayWeights(self.log_rate, self.bias)


class DeltaNet(Sublayer):
    """The Gated DeltaNet sublayer. Each TP rank has some of the heads, which exchange nothing."""

    def __init__(
        self, layer: LayerSpec, spec: DeltaNetSpec, number: int, hidden_size: int, runtime: Runtime
    ) -> None:
        super().__init__(layer, hidden_size, runtime)
        self.spec, self.number = spec.per_rank(runtime.world.tensor.size), number
        keys = runtime.share_of(spec.key_heads).times(spec.key_size)
        heads = runtime.share_of(spec.value_heads)
        values = heads.times(spec.value_size)
        # Queries, keys, values, the output's gate, and each head's strength and decay.
        shares = [keys, keys, values, values, heads, heads]
        self.input = ColumnLinear(hidden_size, shares, bias=False, runtime=runtime)
        self.convolution = Convolution(shares[:3], spec.kernel_size)
        self.decay = Decay(heads)
        self.output_norm = Norm(spec.output_norm, spec.value_size)
        self.output = RowLinear(values, hidden_size, bias=False, runtime=runtime)

    def forward(self, stream: ResidualStream, batch: BatchAttention) -> ResidualStream:
        hidden, inputs = self._branch_off(stream, batch.num_tokens)
        runs = batch.recurrent_runs
        by_run = self.input(inputs, batch.adapters).split([run.num_tokens for run in runs])
        mixed = joined([self._mix(batch, *pair) for pair in zip(runs, by_run, strict=True)])
        kept = batch.query_indices(self.number)
        if kept is not None:
            hidden, mixed = self._only(hidden, kept), mixed.index_select(0, kept)
        return self._rejoin(hidden, self.output(mixed, batch.adapters))

    def _mix(self, batch: BatchAttention, run: AnyRecurrentRun, projected: Tensor) -> Tensor:
        if isinstance(run, RecurrentStep):
            held = run.cache.layer(self.number)
            return self.runtime.kernels.mix_step(
                projected, self._weights, held, run.sources, run.targets
            )
        # The chunks' products are many times the size of their inputs, and cheap to make again.
        return recomputed(partial(self._mix_run, batch, run), projected)

    def _mix_run(self, batch: BatchAttention, run: RecurrentRun, projected: Tensor) -> Tensor:
        given, rule = self._given_states(batch, run), self.runtime.delta_rules.current
        outputs, kept = mix_run(projected, self._weights, given, run.plan, rule)
        if kept is not None:
            self._keep(batch, run, kept)
        return outputs

    def _given_states(self, batch: BatchAttention, run: RecurrentRun) -> States:
        spec, device = self.spec, self.runtime.world.device
        matrix = torch.zeros(1, spec.value_heads, spec.key_size, spec.value_size, device=device)
        parts = [States(matrix, torch.zeros(1, *spec.history_shape, device=device))]
        if run.prompts:
            names = state_names(self.number)
            matrices, histories = (batch.prompts[x].unflatten(0, (run.prompts, -1)) for x in names)
            parts.append(States(matrices.transpose(1, 2), histories))
        if run.cache is not None and len(run.resumed_slots):
            parts.append(run.cache.read(self.number, run.resumed_slots))
        return States(*map(joined, zip(*parts, strict=True)))

    def _keep(self, batch: BatchAttention, run: RecurrentRun, states: States) -> None:
        if run.cache is not None:
            run.cache.write(self.number, run.kept_slots, states)
        if batch.captured is not None:  # in the form of stacked deep prompts
            arrays = states.matrices.transpose(1, 2).flatten(0, 1), states.histories.flatten(0, 1)
            batch.captured.update(zip(state_names(self.number), arrays, strict=True))

    @cached_property
    def _weights(self) -> MixerWeights:
        kernel = by_key_head(self.convolution.weight[:, 0].T, self.spec)
        return MixerWeights(self.spec, kernel, self.decay.weights, self.output_norm.weights)
