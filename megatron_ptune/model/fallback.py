"""Turning off, on all ranks alike, a faster routine whose check fails on one of them."""

from collections.abc import Callable

from megatron_ptune.parallel.group import Group
from megatron_ptune.utils.errors import PtuneError, in_one_line
from megatron_ptune.utils.logs import THIS_RANK_ALONE, get_logger

logger = get_logger(__name__)


class CaptureError(PtuneError):
    """A failed CUDA graph capture, which leaves PyTorch's allocator and generator unusable."""


def succeeds_on_all_ranks(
    ranks: Group, key: str, attempt: Callable[[], object], part: str | None = None
) -> bool:
    """Whether `attempt` raises on no rank.

    Otherwise the user is told that the setting `key`, or only this `part` of it, is now off.
    """
    failure = None
    try:
        attempt()
    except CaptureError:
        raise
    except Exception as error:  # a compiler, a driver or a device may raise anything
        failure = in_one_line(error)
    failure = next(filter(None, ranks.all_gather_object(failure)), None)
    if failure is not None and ranks.rank == 0:
        logger.warning(
            f"{part or f'model.{key}'} is off, because its check failed here ({failure}). The run "
            f"goes on more slowly, with the same results. Set model.{key}=false to skip the check.",
            extra=THIS_RANK_ALONE,
        )
    return failure is None
