"""What trains, and how."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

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
    most_in_a_microbatch: int
    """What memory allows, which a larger batch could fill."""

    @classmethod
    def of(
        cls, layout: Layout, rows: int, mean_length: float, micro_rows: int | None = None
    ) -> Self:
        """Returns the sizes with the given `micro_rows`, or else as many as fit a token budget."""
        most = micro_rows or rows_in_a_microbatch(mean_length)
        return cls(rows, micro_rows or micro_batch_size(layout, rows, most), most)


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
    per_task: bool
    """Whether each task has the gradient of its own mean loss, and is clipped by itself."""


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


def rows_in_a_microbatch(mean_length: float) -> int:
    """Returns how many rows of that length fit a microbatch's budget of tokens."""
    return max(1, int(_TOKENS_PER_MICROBATCH / mean_length))


def micro_batch_size(layout: Layout, global_rows: int, most: int) -> int:
    """Returns at most so many rows, which leave enough microbatches for a pipeline."""
    return min(most, math.ceil(global_rows / rows_that_fill_a_pass(layout, 1)))


def rows_that_fill_a_pass(layout: Layout, micro_rows: int) -> int:
    """Returns the size of a batch that keeps all ranks busy with such microbatches."""
    return micro_rows * layout.data * (2 * layout.pipeline if layout.pipeline > 1 else 1)
