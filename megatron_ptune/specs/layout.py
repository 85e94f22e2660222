"""How the ranks are arranged."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_ptune.utils.errors import UserError


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def world_size(self) -> int:
        return self.tensor * self.pipeline * self.data

    def rank_folder(self, rank: int) -> str:
        """Megatron's name for a model-parallel rank's files. Ranks count through TP first."""
        stage, tensor_rank = divmod(rank, self.tensor)
        if self.pipeline > 1:
            return f"tp_rank_{tensor_rank:02d}_pp_rank_{stage:03d}"
        return f"mp_rank_{tensor_rank:02d}"

    def __str__(self) -> str:
        return f"TP×PP×DP = {self.tensor}×{self.pipeline}×{self.data}"


@dataclass(frozen=True)
class LayoutFix:
    ranks: int
    overrides: tuple[str, ...] = ()


class LayoutError(UserError):
    """A layout that does not fit the ranks or the backbone, and some that would."""

    def __init__(self, problem: str, fix: LayoutFix, alternative: LayoutFix | None = None) -> None:
        super().__init__(problem, fix, alternative)
        self._problem, self._fix, self._alternative = problem, fix, alternative

    def describe(self, spell: Callable[[LayoutFix], str]) -> str:
        message = f"{self._problem} This would work:\n  {spell(self._fix)}"
        if self._alternative is not None:
            message += f"\nor, on {self._alternative.ranks} ranks:\n  {spell(self._alternative)}"
        return message

    def __str__(self) -> str:
        return self.describe(lambda fix: " ".join([*fix.overrides, f"trainer.devices={fix.ranks}"]))
