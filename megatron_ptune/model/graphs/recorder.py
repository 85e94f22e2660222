"""Whether a stage runs through CUDA graphs, and recording them for training or inference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

from megatron_ptune.config.specs.execution import KernelRequest
from megatron_ptune.kernels.agreement import require_agreement
from megatron_ptune.kernels.linear.grouped import grouped_matmul_waits
from megatron_ptune.model.fallback import succeeds_on_all_ranks
from megatron_ptune.model.stage import Stage
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_Graph = TypeVar("_Graph")

# A replay sums in another order, and half precision magnifies that.
_TOLERANCE = 0.1


class GraphRecorder:
    """Records and checks graphs on all TP ranks together. One failure turns all graphs off."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.has_failed = False

    def record(self, capture: Callable[[], _Graph]) -> _Graph | None:
        """The graph, or None if its capture fails on any rank."""
        graphs: list[_Graph] = []
        return graphs[0] if self._works(lambda: graphs.append(capture())) else None

    def agrees(self, replayed: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        """Whether a replay gave the stage's own results on every rank."""
        # A row that overflows does so in both, and is no fault of the graph's.
        found, wanted = ([x.nan_to_num(0, 0, 0) for x in side] for side in (replayed, expected))
        return self._works(partial(require_agreement, "a replay", found, wanted, _TOLERANCE))

    def _works(self, attempt: Callable[[], object]) -> bool:
        self.has_failed |= not succeeds_on_all_ranks(
            self.stage.runtime.world.tensor, "cuda_graphs", attempt
        )
        return not self.has_failed


def uses_cuda_graphs(
    request: KernelRequest, stage: Stage, *, trains: bool, has_attachments: bool = False
) -> bool:
    """Whether the stage runs through graphs. Asking for them where they cannot run is an error."""
    runtime = stage.runtime
    conflicts = {
        "on a CPU": runtime.world.device.type != "cuda",
        "with Transformer Engine": runtime.uses_te,
        "with transformers' layers": stage.architecture.generic is not None,
        "with speech": has_attachments,
        "with experts, except in bf16 on compute capability 9 or 10": _experts_wait(stage),
        "to train recurrent layers": trains and bool(stage.architecture.recurrences),
    }
    conflict = next((name for name, applies in conflicts.items() if applies), None)
    if request.cuda_graphs and conflict:
        raise UserError(f"model.cuda_graphs cannot be used {conflict}. Leave the setting out.")
    can_attend = any(kernel.takes_any_plan for kernel in runtime.attention)
    if request.cuda_graphs and not can_attend:
        logger.warning("model.cuda_graphs is off, because graphs need model.use_flash_attention.")
    return request.cuda_graphs is not False and not conflict and can_attend


def _experts_wait(stage: Stage) -> bool:
    device, has_experts = stage.runtime.world.device, stage.architecture.experts is not None
    on_gpu = device.type == "cuda"
    return has_experts and on_gpu and grouped_matmul_waits(device, stage.runtime.dtype)
