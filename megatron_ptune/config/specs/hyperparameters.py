"""What trains, and how."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from megatron_ptune.config.optimizer import OptimizerName, ScheduleName
from megatron_ptune.config.prompt_methods import EncoderType
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.marks import Free, Key

_TOKENS_PER_MICROBATCH = 4096


@dataclass(frozen=True)
class PromptInit:
    """Where a prompt's first values come from."""

    method: Literal["text", "vocab", "random", "task", "rows", "teacher"]
    text: str | None = None
    ids: tuple[int, ...] = ()
    """The tokens that it starts from, if they are the rows' or the teacher's."""


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """P-tuning's network between the trained vectors and the prompts."""

    kind: Annotated[EncoderType, Key("model.p_tuning.encoder_type")]
    hidden_size: Annotated[int, Key("model.p_tuning.encoder_hidden")]
    layers: Annotated[int, Key("model.p_tuning.num_layers")]
    dropout: float = 0.0
    init_std: float = 0.023
    output_scale: Free[float] = 1.0
    """A run's identity has it among its `Scales`."""

    def parameters(self, width: int, tensor_ranks: int) -> float:
        """Returns about how many weights a TP rank holds, for a backbone of that width."""
        inner = self.hidden_size
        if self.kind == "tpmlp":
            return 2 * width * inner / tensor_ranks
        if self.kind == "mlp":
            return 2 * width * inner + (self.layers - 2) * inner**2
        gates = 8 * inner  # four in each direction
        lstm = gates * (width + inner) + (self.layers - 1) * gates * 3 * inner
        return lstm + 2 * inner * (2 * inner + width)


@dataclass(frozen=True)
class BatchSizes:
    """The rows of a step, and the most of them in a microbatch."""

    global_size: int
    micro_size: int


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    """How the learning rate changes over a run."""

    name: ScheduleName
    total_steps: Free[int]
    """The length of the run."""
    max_steps: int | None = None
    """The length of the schedule, if it is not the run's."""
    warmup_steps: int
    constant_steps: int = 0
    min_lr: float = 0.0


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """An optimiser, with every default resolved."""

    name: OptimizerName
    lr: float
    module_lr: float
    """The rate of a head or a projector."""
    adapter_lr: float
    weight_decay: float
    betas: tuple[float, float]
    momentum: float
    clip_norm: float
    """Zero turns clipping off."""


@dataclass(frozen=True, kw_only=True)
class LossScaleSpec:
    """How the loss is scaled in float16."""

    initial: float
    growth_interval: int
    hysteresis: int


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The optimiser, any prompt encoder, and the factor on a prompt's first values."""

    optimizer: OptimizerSpec
    encoder: EncoderSpec | None
    init_scale: float


def micro_batch_size(layout: Layout, global_rows: int, mean_length: float) -> int:
    """Returns as many rows as fit a token budget, and leave enough microbatches for a pipeline."""
    rows_in_budget = int(_TOKENS_PER_MICROBATCH / mean_length)
    microbatches = layout.data * (2 * layout.pipeline if layout.pipeline > 1 else 1)
    return max(1, min(rows_in_budget, math.ceil(global_rows / microbatches)))
