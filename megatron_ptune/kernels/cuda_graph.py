"""A function and its backward pass, each recorded once as a CUDA graph."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor


class Graph:
    """Replays `function` on a tensor shaped like `example`.

    Whatever else the function reads must keep its shape and address. A replay overwrites the one
    before, so each call's backward pass must come before the next call.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        stream = _recording_stream(example.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up at a stream's first use
            function(example.detach().requires_grad_()).sum().backward()
        # NCCL's watchdog thread makes calls that a stricter mode would refuse.
        recording = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        inputs = example.detach().clone().requires_grad_()
        with recording(self.forward):
            outputs = function(inputs)
        self.output_gradient = torch.empty_like(outputs)
        with recording(self.backward, pool=self.forward.pool()):
            (self.input_gradient,) = torch.autograd.grad(outputs, inputs, self.output_gradient)
        self.inputs, self.outputs = inputs.detach(), outputs.detach()
        self.calls = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        return _Replay.apply(inputs, self)


class _Replay(torch.autograd.Function):
    """Results are copied out: autograd would keep the graph's own tensor as a leaf's gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, graph: Graph) -> Tensor:
        graph.calls += 1
        ctx.graph, ctx.call = graph, graph.calls
        graph.inputs.copy_(inputs)
        graph.forward.replay()
        return graph.outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        graph = ctx.graph
        assert ctx.call == graph.calls, "a later call has overwritten the activations"
        graph.output_gradient.copy_(gradient)
        graph.backward.replay()
        return graph.input_gradient.clone(), None


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
