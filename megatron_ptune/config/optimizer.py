"""`model.optim`: the optimiser and its schedule."""

from typing import Any, Literal

from pydantic import field_validator

from megatron_ptune.config.section import Count, Factor, Limit, PositiveFactor, Section, Share

OptimizerName = Literal["muon", "adamw", "fused_adam", "adafactor"]
ScheduleName = Literal["CosineAnnealing", "WarmupAnnealing", "WarmupPolicy"]


class ScheduleConfig(Section):
    """The learning rate's warm-up and decay."""

    name: ScheduleName = "WarmupAnnealing"
    max_steps: Limit = None
    warmup_steps: Count | None = None
    constant_steps: Count = 0
    min_lr: Factor = 0.0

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
    """The optimiser, its rates and its schedule."""

    name: OptimizerName | None = None
    lr: PositiveFactor | None = None
    module_lr: PositiveFactor | None = None
    adapter_lr: PositiveFactor | None = None
    per_task: bool | None = None
    weight_decay: Factor = 0.0
    betas: tuple[Share, Share] = (0.7, 0.9)
    momentum: Share | None = None
    sched: ScheduleConfig = ScheduleConfig()

    @property
    def named_optimizer(self) -> OptimizerName | None:
        """The optimiser that the user has asked for, by its name or by a key that only it reads."""
        if self.name is not None:
            return self.name
        if self.momentum is not None:
            return "muon"
        return "adamw" if self.changed("betas") else None
