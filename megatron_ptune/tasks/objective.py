"""What an objective decides, and the registry of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.prompt_methods import InitMethod
from megatron_ptune.config.section import Section
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import RowFormat, TaskSpec
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.conversation_rows import ConversationEncoder
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import InputSequence, Row
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.registry import Registry

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

FirstPass = Mapping[int, Any]
"""What an objective has worked out for rows before the backward pass, by index in the batch."""


@dataclass(frozen=True)
class RowScore:
    """The loss of one row, and what else its pass shows."""

    loss: float
    """Summed over the row's targets."""
    targets: int
    exact: bool | None = None
    """Whether greedy decoding would give the answer's very tokens, if all are targets."""
    prediction: str | None = None
    """The predicted answer, where it takes no decoding."""
    probabilities: Mapping[str, float] | None = None
    """Those of the classes, beside such a prediction."""
    rank: int | None = None
    """The rank of the right document among the row's own, from 1."""
    agreed: int | None = None
    """The targets at which the likeliest token is the teacher's."""
    earlier_exact: tuple[bool, ...] = ()
    """What `exact` says of the answer, for each of the row's `earlier_answers`."""
    logprobs: tuple[float, ...] = ()
    """The log-probability of each of the row's continuations."""
    reward: float | None = None
    """That of the task's own answer, if rewards are what it learns from."""


class Forward(Protocol):
    """A pass over the global batch that an objective may ask for."""

    def __call__(
        self, read: Callable[["Outputs"], Sequence[Any]], rows: Sequence[Row] | None = None
    ) -> dict[int, Any]:
        """Run the batch, or other `rows`, without gradients. `read` gives each row's value."""


class Objective(ABC):
    """What a task learns: its defaults, its rows, its loss and its scores.

    It has no state: a task's settings are in its `TaskSpec`, and its modules in its prompt. Targets
    that take a pass of the backbone with another prompt, or none, come from its `TargetWriter`.
    """

    generates: ClassVar[bool]
    """Whether it needs a backbone that writes, or one like BERT that only reads."""
    has_head: ClassVar[bool] = False
    """Whether it trains a classifier over its `choices`, without which there is no answer."""
    picks_one_choice: ClassVar[bool] = True
    """Whether a row's answer is one of its `choices`, whose probabilities then add up to one."""
    learns_answers: ClassVar[bool] = True
    """Whether its targets are the rows' own answers. If not, a row needs no answer."""
    learns_from_feedback: ClassVar[bool] = False
    """Whether it learns from judged answers, and is compared with its run's start."""
    samples_answers: ClassVar[bool] = False
    """Whether the task writes those answers itself, for a function to judge."""
    prompt_replaces: ClassVar[str | None] = None
    """Any text that another pass reads at the prompt's one marker, as messages name it."""

    # Settings

    options: ClassVar[type[Section]] = Section
    """The keys that a task has for this objective alone."""
    run_keys: ClassVar[tuple[str, ...]] = ()
    """The keys outside its tasks that it reads, and that may have no effect without it."""
    private_option: ClassVar[str | None] = None
    """The one that holds a user's own long text, which archives and dashboards leave out."""
    free_options: ClassVar[tuple[str, ...]] = ()
    """Those that may change when a run is resumed."""
    code_options: ClassVar[tuple[str, ...]] = ()
    """Those that name a user's function. An archive has only the function's own name."""

    def complete(self, task: TaskConfig) -> TaskConfig:
        """Return the task with this objective's defaults. Raises SettingError for a bad key."""
        return task

    def check_config(self, task: TaskConfig) -> None:
        """Raise SettingError for a key that a stored task may lack, but a config must give."""
        return

    def check_metric_suits(self, task: TaskRequest) -> None:
        """Raise SettingError if the task's other settings rule its `validation_metric` out."""
        return

    def resumed_options(self, task: TaskRequest, earlier: TaskSpec) -> Mapping[str, Any]:
        """Return the options with which a task goes on, given its spec from when its run began."""
        return task.options

    def warnings(self, task: TaskSpec) -> list[str]:
        """Return what the user should be told about the task, once its choices are known."""
        return []

    def for_export(self, task: TaskSpec) -> TaskSpec:
        """Return the task as other tools are to see it."""
        return task

    # Defaults

    virtual_tokens: ClassVar[int] = 20
    """The prompt's default length. Zero leaves it to `prompt_length`."""
    init_method: ClassVar[InitMethod] = "auto"
    """How a prompt starts by default. Any other than `auto` starts from `starting_ids`."""
    answers_are_words: ClassVar[bool] = True
    """Whether the method `auto` should start a prompt from the words of the answers."""
    takes_large_vectors: ClassVar[bool] = True
    """Whether a shallow prompt may start at many times the size of embeddings."""

    def prompt_length(self, task: TaskRequest, tokenizer: Tokenizer, row_format: RowFormat) -> int:
        """Return the number of virtual tokens for a task whose settings give none."""
        return 0

    def starting_ids(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> tuple[int, ...]:
        """Return the tokens that its own `init_method` starts a prompt from."""
        return ()

    def answer_length(self, rows: Examples) -> int:
        """Return the default of `tokens_to_generate`: half as much again as the longest answer."""
        return 3 * int(rows.column("longest_answer").max(initial=0)) // 2

    def rate_share(self, task: TaskSpec) -> float:
        """Return the factor on every default learning rate."""
        return 1.0

    def rate_factor(self, task: TaskSpec) -> float:
        """Return the factor on a shallow prompt's default learning rate, at most 1."""
        return 1.0

    # Rows

    row_encoder: ClassVar[type[RowEncoder]]
    conversation_encoder: ClassVar[type[RowEncoder]] = ConversationEncoder
    written_rows_key: ClassVar[str | None] = None
    """If the backbone writes the rows of a task that has none, the option that says how many."""

    def labels_in(self, answer: str) -> list[str]:
        """Return the choices that an answer is made of."""
        return [answer]

    def check_rows(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> None:
        """Raise UserError, before the weights are loaded, for rows that could get no targets."""
        return

    @abstractmethod
    def check_scorable(self, encoder: RowEncoder, examples: Examples) -> None:
        """Raise UserError for validation or test rows that could not be scored."""

    def added_targets(self, task: TaskSpec, rows: Examples) -> NDArray[np.int64]:
        """Return how many more targets each row may have in a pass than it has now."""
        return np.zeros(len(rows), np.int64)

    def added_tokens(self, task: TaskSpec, rows: Examples) -> int:
        """Return how many more tokens a pass over the rows computes than they have now."""
        return int(self.added_targets(task, rows).sum())

    def target_settings(self, task: TaskSpec) -> dict[str, Any]:
        """Return the settings that decide its targets, though no digest of the rows shows them."""
        return {}

    def preview(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> list[str | Row]:
        """Return the lines and rows that `ptune check` shows for this objective alone."""
        return []

    # Training

    def initial_modules(
        self, task: TaskSpec, hidden_size: int, stored: tuple[TaskSpec, Prompt] | None
    ) -> Prompt:
        """Return what trains beside the virtual tokens. `stored` is the task it starts from."""
        return {}

    def training_row(self, task: TaskSpec, row: Row) -> Row:
        """Return the part of a row that training uses."""
        return row

    def has_gradient(self, row: Row) -> bool:
        """Return whether a row needs a pass. One that does not still adds to the divisor."""
        return True

    def step_scores(self, rows: Sequence[Row]) -> dict[str, float]:
        """Return what the log says of a step's rows, beside the loss."""
        return {}

    @abstractmethod
    def sequences(self, row: Row) -> list[InputSequence]:
        """Return what the backbone computes for a row."""

    def first_pass(self, rows: Mapping[int, Row], forward: Forward) -> FirstPass:
        """Return what `loss` needs from the whole global batch, or from another pass over it."""
        return {}

    @abstractmethod
    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        """Return the sum of the rows' losses."""

    def divisor(self, rows: Iterable[Row]) -> int:
        """Return what its rows of a global batch add to the divisor of the batch's summed loss."""
        return sum(row.num_targets for row in rows)

    # Scores

    metrics: ClassVar[tuple[str, ...]]
    baselines: ClassVar[tuple[str, ...]] = ()
    """Those that its `TargetWriter` scores, first the one without a prompt. If there are none, a
    prompt is compared with the untuned backbone on the same rows."""

    @abstractmethod
    def score(self, outputs: "Outputs") -> list[RowScore]:
        """Return each row's score."""

    def result_fields(self, task: TaskSpec) -> list[str]:
        """Return the fields of a `Generation` that it fills beside the text."""
        if task.choices:
            return ["probabilities"]
        return ["reasoning", "tool_calls"] if task.template.messages_field else []

    def metrics_of(self, task: TaskSpec) -> tuple[str, ...]:
        """Return those of `metrics` that mean something for this task."""
        return self.metrics

    def own_scores(self, task: TaskSpec) -> tuple[str, ...]:
        """Return those that every validation has besides, and that a run may monitor."""
        return ()

    def why_unmeasured(self, task: TaskSpec) -> str | None:
        """Return a notice if the task's `validation_metric` is not among `metrics_of`."""
        return None

    def check_metric(self, task: TaskSpec) -> None:
        """Raise UserError if a new run should not start without its `validation_metric`."""
        return


OBJECTIVES: Registry[Objective] = Registry("megatron_ptune.tasks.objectives")


def option_keys() -> list[str]:
    """Return the option keys of all objectives."""
    return [key for objective in OBJECTIVES.values() for key in objective.options.model_fields]


def private_keys() -> list[str]:
    """Return the private options of all objectives."""
    return [x.private_option for x in OBJECTIVES.values() if x.private_option]


def without_code(task: TaskSpec) -> TaskSpec:
    """Return the task with `:NAME` for each function that it names, which nothing can run."""
    options = dict(task.options)
    for key in OBJECTIVES[task.objective].code_options:
        _, colon, name = (options[key] or "").rpartition(":")
        options[key] = colon + name or None
    return replace(task, options=options)


_kept_tokenizer = lru_cache(maxsize=8)(Tokenizer)


def row_encoder_for(task: TaskSpec, tokenizer: Tokenizer, architecture: Architecture) -> RowEncoder:
    """Return the encoder that turns the task's records into rows."""
    if task.tokenizer is not None:
        tokenizer = _kept_tokenizer(task.tokenizer)
    objective, is_rendered = OBJECTIVES[task.objective], task.template.chat_template is not None
    kind = objective.conversation_encoder if is_rendered else objective.row_encoder
    return kind(task, tokenizer, architecture)


def mean_row_length(tasks: Iterable[TaskSpec], examples: Examples) -> float:
    """Return the mean number of tokens that a pass computes for a row, once it has its targets."""
    added = sum(OBJECTIVES[x.objective].added_tokens(x, examples.of(x.name)) for x in tasks)
    return examples.mean_length() + added / len(examples)
