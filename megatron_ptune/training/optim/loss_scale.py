"""Loss scaling, which keeps float16 gradients from rounding to zero."""

from dataclasses import dataclass

from megatron_ptune.config.schema import ModelConfig


@dataclass
class LossScale:
    """Halved after `hysteresis` overflows, and doubled after an interval without any."""

    value: float = 1.0
    clean_steps: int = 0
    overflows: int = 0

    def update(self, model: ModelConfig, *, overflowed: bool) -> None:
        if overflowed:
            self.clean_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= model.hysteresis:
                self.value = max(1.0, self.value / 2)
            return
        self.clean_steps += 1
        if self.clean_steps >= model.native_amp_growth_interval:
            self.value, self.clean_steps, self.overflows = 2 * self.value, 0, 0
