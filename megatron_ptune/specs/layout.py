"""How the ranks are arranged."""

from dataclasses import dataclass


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
