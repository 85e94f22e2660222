"""The Gated DeltaNet sublayer, which takes attention's place in a recurrent layer."""

from functools import cached_property, partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import DeltaNetSpec, LayerSpec
from megatron_ptune.config.specs.prompt import state_names
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.activation import activate
from megatron_ptune.kernels.joining import joined
from megatron_ptune.kernels.norm import normalize
from megatron_ptune.kernels.recurrence.delta_rule import DecayWeights, DeltaInputs, convolve
from megatron_ptune.model.batching.recurrent_run import RecurrentRun
from megatron_ptune.model.batching.state_cache import States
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
        by_run = self.input(inputs, batch.adapters).split([run.plan.num_tokens for run in runs])
        # The chunks' products are many times the size of their inputs, and cheap to make again.
        mixed = joined(
            [
                recomputed(partial(self._mix, batch, run), x)
                for run, x in zip(runs, by_run, strict=True)
            ]
        )
        kept = batch.query_indices(self.number)
        if kept is not None:
            hidden, mixed = self._only(hidden, kept), mixed.index_select(0, kept)
        return self._rejoin(hidden, self.output(mixed, batch.adapters))

    def _mix(self, batch: BatchAttention, run: RecurrentRun, projected: Tensor) -> Tensor:
        spec, plan = self.spec, run.plan
        sizes = [spec.channels, *(share.size for share in self.input.shares[3:])]
        channels, gates, strengths, decays = projected.float().split(sizes, dim=1)
        channels, given = self._by_key_head(channels), self._given_states(batch, run)
        histories = given.histories.flatten(0, 1)
        convolved = convolve(channels, histories, self._kernel, plan)
        inputs = DeltaInputs(*self._heads(convolved), strengths, decays)
        rule = self.runtime.delta_rules.current
        outputs, matrices = rule(inputs, self.decay.weights, given.matrices, plan)
        if len(matrices):
            kept = States(matrices, torch.cat([channels, histories])[plan.kept_histories])
            self._keep(batch, run, kept)
        normed = normalize(outputs, self.output_norm.weights).flatten(1)
        return (normed * F.silu(gates)).to(projected.dtype)

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor]:
        """Each key head's query and key, and its values."""
        spec = self.spec
        active = activate(convolved, spec.activation, False, torch.float32)
        both, values = active.split([2 * spec.key_size, active.shape[2] - 2 * spec.key_size], dim=2)
        return both.unflatten(2, (2, -1)), values.unflatten(2, (-1, spec.value_size))

    def _given_states(self, batch: BatchAttention, run: RecurrentRun) -> States:
        spec, device = self.spec, self.runtime.world.device
        parts = []
        if run.has_zero_state:
            matrix = torch.zeros(1, spec.value_heads, spec.key_size, spec.value_size, device=device)
            parts.append(States(matrix, torch.zeros(1, *spec.history_shape, device=device)))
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

    def _by_key_head(self, channels: Tensor) -> Tensor:
        """[n, channels] to [n, key heads, channels of each], which TP can divide."""
        parts = channels.split([share.size for share in self.convolution.shares], dim=1)
        return torch.cat([x.unflatten(1, (self.spec.key_heads, -1)) for x in parts], dim=2)

    @cached_property
    def _kernel(self) -> Tensor:
        return self._by_key_head(self.convolution.weight[:, 0].T)
