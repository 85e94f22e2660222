"""megatron-core's tensor-parallel layers, frozen and wired to our kernels.

Each layer's `split_dims` tells the loader which dimension of a parameter is divided over TP,
and its `shares` which parts of it this rank holds.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import Architecture, NormSpec
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.grouped import GroupedMatrix
from megatron_ptune.kernels.norm import NormWeights, normalize
from megatron_ptune.model.layers.adapters import BatchAdapters
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.parallel.megatron_core import tensor_parallel


class FrozenLinear:
    """A mixin that has a megatron-core linear multiply by a frozen `matrix`."""

    matrix: FrozenMatrix
    """What holds the weight, which the loader sets. `weight` stays on the meta device."""
    weight: Any
    bias: Any
    """megatron-core's parameters. The bias may be None."""
    tp_group: Any
    may_be_fp8 = True

    @property
    def matmul_bias(self) -> Tensor | None:
        """The bias that `matrix` adds."""
        return self.bias

    def _forward_impl(self, input: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        return self.matrix(input, bias)

    def forward(self, inputs: Tensor, adapters: BatchAdapters | None = None) -> Tensor:
        if adapters is not None and adapters.adapts(self):
            return adapters.matmul(self, self.matrix, inputs, self.matmul_bias)
        if self.tp_group.size() == 1:  # megatron-core's checks take as long as a few tokens' norm
            return self.matrix(inputs, self.matmul_bias)
        outputs, _unadded_bias = super().forward(inputs)  # type: ignore[misc]
        return outputs


class ColumnLinear(FrozenLinear, tensor_parallel.ColumnParallelLinear):
    """A linear whose outputs are split. Its input must come through `Runtime.to_tp_region`.

    It stacks projections, and a rank holds its share of each in turn.
    """

    split_dims: ClassVar = {"weight": 0, "bias": 0}

    def __init__(self, inputs: int, shares: Sequence[Share], bias: bool, runtime: Runtime) -> None:
        super().__init__(
            inputs,
            runtime.world.tensor.size * sum(share.size for share in shares),
            config=runtime.megatron,
            init_method=None,
            bias=bias,
            disable_grad_reduce=True,
            tp_group=runtime.world.tensor.handle,
        )
        self.shares = shares


class RowLinear(FrozenLinear, tensor_parallel.RowParallelLinear):
    """A linear that takes split inputs, and sums the ranks' partial outputs."""

    split_dims: ClassVar = {"weight": 1}

    def __init__(self, inputs: Share, outputs: int, bias: bool, runtime: Runtime) -> None:
        super().__init__(
            runtime.world.tensor.size * inputs.size,
            outputs,
            config=runtime.megatron,
            init_method=None,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            tp_group=runtime.world.tensor.handle,
        )
        self.sequence_parallel = runtime.sequence_parallel
        self.shares = [inputs]
        self._runtime = runtime

    @property
    def matmul_bias(self) -> Tensor | None:
        """The bias that `matrix` adds. Under TP it is added to the ranks' sum instead."""
        return self.bias if self._runtime.world.tensor.size == 1 else None

    def forward(self, inputs: Tensor, adapters: BatchAdapters | None = None) -> Tensor:
        runtime = self._runtime
        if runtime.world.tensor.size == 1:
            return super().forward(inputs, adapters)
        outputs = super().forward(runtime.padded(inputs), adapters)
        if adapters is None or not adapters.adapts(self):
            return outputs
        # The update is in each rank's term, so it takes no exchange of its own.
        summed = runtime.from_tp_region(outputs)
        return summed if self.bias is None else summed + self.bias


class ExpertLinear(nn.Module):
    """The same projections of all experts, each expert's split over TP as a dense MLP's are.

    The loader stacks them along the dimension that is split.
    """

    matrix: GroupedMatrix

    def __init__(
        self, experts: int, shares: Sequence[Share], hidden: int, split_dim: int, runtime: Runtime
    ) -> None:
        super().__init__()
        self.experts, self.shares = experts, list(shares) * experts
        self.split_dims = {"weight": split_dim}
        shape = [hidden, hidden]
        shape[split_dim] = sum(share.size for share in self.shares)
        self.weight = nn.Parameter(torch.empty(shape, dtype=runtime.dtype))


class VocabularyTable(tensor_parallel.VocabParallelEmbedding):
    """A vector for each token, with zero vectors added so that the vocabulary divides by TP."""

    split_dims: ClassVar = {"weight": 0}

    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        share = runtime.share_of(architecture.vocab_size)
        super().__init__(
            runtime.world.tensor.size * share.size,
            architecture.hidden_size,
            config=runtime.megatron,
            init_method=None,
            tp_group=runtime.world.tensor.handle,
        )
        self.shares = [share]


class HeadBias(nn.Module):
    """The bias of the logits, split over TP as the head is."""

    split_dims: ClassVar = {"weight": 0}

    def __init__(self, head: VocabularyTable) -> None:
        super().__init__()
        self.shares = head.shares
        self.weight = nn.Parameter(torch.empty(len(head.weight)))


class Norm(nn.Module):
    """A layer norm or an RMS norm, in float32 whatever the precision of the matmuls."""

    def __init__(self, spec: NormSpec, width: int) -> None:
        super().__init__()
        self.epsilon, self.zero_centered = spec.epsilon, spec.zero_centered
        self.weight = nn.Parameter(torch.empty(width))
        has_bias = spec.kind == "layer" and spec.bias
        self.bias = nn.Parameter(torch.empty(width)) if has_bias else None
        self._lacks_bias = spec.kind == "layer" and not has_bias
        self.te_norm: Callable[[Tensor], Tensor] | None = None
        """Transformer Engine's, if the loader has put one on these weights."""

    @cached_property
    def weights(self) -> NormWeights:
        """Its weights as the kernels take them. Read it only once they are loaded."""
        bias = torch.zeros_like(self.weight) if self._lacks_bias else self.bias
        return NormWeights(self.weight, bias, self.epsilon)

    def forward(self, hidden: Tensor) -> Tensor:
        return normalize(hidden, self.weights) if self.te_norm is None else self.te_norm(hidden)
