"""A layer's MLP, or its experts."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import LayerSpec, MlpSpec
from megatron_ptune.kernels.dispatch import Dispatch
from megatron_ptune.model.layers.adapters import BatchAdapters
from megatron_ptune.model.layers.sublayer import ResidualStream, Sublayer
from megatron_ptune.model.layers.tensor_parallel import ColumnLinear, ExpertLinear, RowLinear
from megatron_ptune.model.runtime import Runtime


class Mlp(Sublayer):
    """A dense feed-forward sublayer, whose units are split over TP."""

    def __init__(self, layer: LayerSpec, hidden_size: int, runtime: Runtime) -> None:
        super().__init__(layer, hidden_size, runtime)
        self.spec = spec = layer.mlp
        units = runtime.share_of(spec.size)
        shares = [units, units] if spec.gated else [units]
        self.up = ColumnLinear(hidden_size, shares, spec.bias, runtime)
        if spec.overflows_float16 and runtime.dtype == torch.float16:
            runtime = replace(runtime, dtype=torch.float32)
        self.down = RowLinear(units, hidden_size, spec.bias, runtime)

    def forward(self, stream: ResidualStream, adapters: BatchAdapters | None) -> ResidualStream:
        spec, dtype = self.spec, self.down.weight.dtype
        hidden, inputs = self._branch_off(stream)
        inner = self.up(inputs, adapters)
        inner = self.runtime.kernels.activate(inner, spec.activation, spec.gated, dtype)
        return self._rejoin(hidden, self.down(inner, adapters))


class Experts(Sublayer):
    """A mixture of experts in place of the MLP.

    Every TP rank has a slice of every expert, so all do equal work and no token is sent.
    No adapter changes them.
    """

    def __init__(self, layer: LayerSpec, hidden_size: int, runtime: Runtime) -> None:
        super().__init__(layer, hidden_size, runtime)
        assert layer.mlp.experts is not None
        self.spec, self.experts = layer.mlp, layer.mlp.experts
        units, count = runtime.share_of(self.spec.size), self.experts.count
        self.router = nn.Linear(hidden_size, count, bias=False)
        self.up = ExpertLinear(count, [units] * (1 + self.spec.gated), hidden_size, 0, runtime)
        self.down = ExpertLinear(count, [units], hidden_size, 1, runtime)
        self.shared = None
        if self.experts.shared_size:
            self.shared = SharedExpert(self.spec, self.experts.shared_size, hidden_size, runtime)

    def forward(self, stream: ResidualStream, _: BatchAdapters | None) -> ResidualStream:
        spec = self.spec
        hidden, inputs = self._branch_off(stream)
        weights, chosen = self._route(inputs)
        dispatch = Dispatch(chosen, self.experts.count)
        inner = self.up.matrix(dispatch.spread(inputs), dispatch.ends)
        inner = self.runtime.kernels.activate(inner, spec.activation, spec.gated, inputs.dtype)
        inner = inner * weights.flatten().index_select(0, dispatch.order)[:, None].to(inner.dtype)
        summed = dispatch.summed(self.down.matrix(inner, dispatch.ends))
        if self.shared is not None:
            summed = summed + self.shared(inputs)
        return self._rejoin(hidden, self.runtime.from_tp_region(summed))

    def _route(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's weights, and its experts. In float32, since near ties decide them."""
        probabilities = F.linear(inputs.float(), self.router.weight).softmax(dim=1)
        weights, chosen = probabilities.topk(self.experts.per_token)
        if self.experts.normalizes:
            weights = weights / weights.sum(dim=1, keepdim=True)
        return weights, chosen


class SharedExpert(nn.Module):
    """The expert that every token goes through.

    It gives this rank's part, which is summed over TP together with the other experts'.
    """

    def __init__(self, spec: MlpSpec, size: int, hidden_size: int, runtime: Runtime) -> None:
        super().__init__()
        self.spec, self.runtime = spec, runtime
        units = runtime.share_of(size)
        self.gate = nn.Linear(hidden_size, 1, bias=False)
        self.up = ColumnLinear(hidden_size, [units] * (1 + spec.gated), False, runtime)
        self.down = RowLinear(units, hidden_size, False, runtime)

    def forward(self, inputs: Tensor) -> Tensor:
        spec, dtype = self.spec, inputs.dtype
        inner = self.runtime.kernels.activate(self.up(inputs), spec.activation, spec.gated, dtype)
        weights = self.gate(inputs.float()).sigmoid()
        return self.down.matrix(inner * weights.to(dtype))
