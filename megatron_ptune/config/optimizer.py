"""`model.optim`: the optimiser and its schedule."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from megatron_ptune.config.section import (
    Count,
    NonNegative,
    Positive,
    Section,
    Share,
)


class ScheduleConfig(Section):
    name: Literal["CosineAnnealing", "WarmupAnnealing", "WarmupPolicy"] = "WarmupAnnealing"
    warmup_steps: Count | None = None
    constant_steps: Count = 0
    min_lr: NonNegative = 0.0

    @field_validator("name", mode="before")
    @classmethod
    def _short_names(cls, name: Any) -> Any:
        short = {
            "cosine": "CosineAnnealing",
            "linear": "WarmupAnnealing",
            "constant": "WarmupPolicy",
        }
        return short.get(str(name), name)


class OptimizerConfig(Section):
    name: Literal["muon", "adamw", "fused_adam", "adafactor"] | None = None
    lr: Positive | None = None
    module_lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    betas: tuple[Share, Share] = (0.7, 0.9)
    momentum: Share | None = None
    sched: ScheduleConfig = ScheduleConfig()

    @model_validator(mode="after")
    def _momentum_selects_muon(self) -> Self:
        if self.name is None and self.momentum is not None:
            self.name = "muon"
        return self
