"""CUDA graphs on a CPU. A tape repeats the recorded operators on the very same tensors.

As with a real graph, Python does not run again: a value from the host stays as it was recorded, and
reading one from the device is an error. Unlike a real graph, a tape shares no memory with others.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from megatron_ptune import train
from megatron_ptune.backbones import decode_graphs, graph_runner
from megatron_ptune.batching import buckets
from megatron_ptune.kernels import cuda_graph
from megatron_ptune.training import build
from tests.support.dry_runs import launches_replaced


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a value was read"
        assert operation is not torch.ops.aten.lift_fresh.default or not arguments[0].ndim
        call = partial(operation, *arguments, **(options or {}))
        results = call()
        if not operation.is_view:
            self._calls.append((call, tree_leaves(results)))
        return results

    def launch(self, kernel, grid, arguments, options):
        call = partial(kernel.run, *arguments, grid=grid, warmup=False, **options)
        with _disable_current_modes():
            call()
        self._calls.append((call, []))

    @torch.no_grad()
    def replay(self):
        for call, recorded in self._calls:
            results = tree_leaves(call()) if recorded else call() or []
            for work in results:
                if isinstance(work, torch.ScriptObject):  # a collective
                    work.wait()
            for old, new in zip(recorded, results, strict=True):
                if torch.is_tensor(old):
                    old.data.copy_(new)

    def pool(self):
        return None

    def reset(self):
        self._calls.clear()


def _untaped_wait(work, wait=torch.distributed.Work.wait):
    """gloo copies a result out of its own buffer as it waits. A replay's wait does that anew."""
    with _disable_current_modes():
        return wait(work)


@contextmanager
def taped_graphs():
    """Gives a list of the tapes that have been recorded."""
    tapes = []

    @contextmanager
    def record(tape, *_):
        with tape, launches_replaced(tape.launch):
            yield
        tapes.append(tape)

    with (
        patch.object(torch.cuda, "CUDAGraph", Tape),
        patch.object(torch.distributed.Work, "wait", _untaped_wait),
        patch.object(cuda_graph, "_recording", record),
        patch.object(graph_runner, "warm_up", lambda work, _: work()),
        patch.object(decode_graphs, "warm_up", lambda work, _: work()),
    ):
        yield tapes


def graphs_on(device):
    return taped_graphs() if device.type == "cpu" else nullcontext()


def use_graphs(train_step):
    model = train_step.runner.model
    train_step.runner.model = replace(model, graph_runner=graph_runner.CudaGraphRunner(model.stage))
    return train_step.runner.model.graph_runner


def train_on_tapes(config):
    """A whole run on a CPU, in buckets as fine as suits tiny rows."""
    with (
        taped_graphs() as tapes,
        patch.object(build, "uses_cuda_graphs", lambda *_, **__: True),
        patch.object(buckets, "_MULTIPLE", 16),
    ):
        train(config)
    assert tapes
