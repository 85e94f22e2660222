"""A function and its backward pass, each recorded once as a CUDA graph."""

import atexit
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor


class Graph:
    """Replays `function` on tensors shaped like `examples`.

    Whatever else the function reads must keep its shape and address. A graph may share its memory
    with a `neighbour`. Then a call's backward pass must come before the next call to either.
    """

    def __init__(
        self, function: Callable[..., Tensor], examples: Sequence[Tensor], neighbour: "Graph | None"
    ) -> None:
        stream = _recording_stream(examples[0].device)
        # NCCL's watchdog thread makes calls that a stricter mode would refuse.
        recording = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        _live_graphs().add(self)
        inputs = [example.detach().clone().requires_grad_() for example in examples]
        with recording(self.forward, pool=None if neighbour is None else neighbour.forward.pool()):
            outputs = function(*inputs)
        self.output_gradient = torch.empty_like(outputs)
        with recording(self.backward, pool=self.forward.pool()):
            self.input_gradients = torch.autograd.grad(outputs, inputs, self.output_gradient)
        self.inputs, self.outputs = [x.detach() for x in inputs], outputs.detach()
        self.awaits_backward = False

    def __call__(self, *inputs: Tensor) -> Tensor:
        return _Replay.apply(self, *inputs)


def warm_up(work: Callable[[], list[Tensor]], device: torch.device) -> list[Tensor]:
    """Run `work` where graphs are recorded. Libraries set themselves up at a stream's first use."""
    stream = _recording_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = work()
    stream.synchronize()
    return results


class _Replay(torch.autograd.Function):
    """Results are copied out, since the next replay in the same memory overwrites them."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, *inputs: Tensor) -> Tensor:
        assert not graph.awaits_backward, "this call would overwrite the last one's activations"
        ctx.graph, graph.awaits_backward = graph, True
        for static, given in zip(graph.inputs, inputs, strict=True):
            static.copy_(given)
        graph.forward.replay()
        return graph.outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None  # a loss that lives on must not hold the graph's memory
        graph.output_gradient.copy_(gradient)
        graph.backward.replay()
        graph.awaits_backward = False
        return None, *(static.clone() for static in graph.input_gradients)


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@cache
def _live_graphs() -> WeakSet[Graph]:
    """NCCL cannot close while a graph holds its collectives. The last exit handler runs first."""
    graphs = WeakSet[Graph]()

    @atexit.register
    def release() -> None:
        for graph in graphs:
            graph.forward.reset()
            graph.backward.reset()

    return graphs
