"""A task, with every default resolved: all that its rows and its answers depend on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Self

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.specs.marks import Free, Key
from megatron_ptune.config.specs.prompt import Depth
from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.specs.vocabulary import TokenizerSpec


def _version(split_at_markers: bool) -> int:
    return 1 if split_at_markers else 2


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    """A row's length, the special tokens around it, and how its text is tokenised."""

    max_seq_length: Free[int]
    """The digests of the rows show any change that it makes."""
    add_bos: bool
    bos_after_prompt: bool = False
    add_eos: bool = True
    add_sentinel_to_input: bool | None = None
    """None on a backbone that has no encoder."""
    add_eos_to_decoder_output: bool = True
    decoder_starts_with_pad: bool | None = None
    """False means BOS, and None the backbone's own start token."""
    split_at_markers: Annotated[bool, Key("model.data.tokenization_version", _version)] = False
    """Whether the texts between markers are tokenised apart, with no text pairs or word lists."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Returns the row format that has these `settings`."""
        values = dict(settings)
        return cls(split_at_markers=values.pop("tokenization_version") == 1, **values)

    def settings(self) -> dict[str, Any]:
        """Returns the row format under the keys of `model.data`, which archives have too."""
        values = asdict(self)
        values["tokenization_version"] = _version(values.pop("split_at_markers"))
        return values


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """A task with every default resolved. A resumed run may change only its `Free` fields."""

    name: str
    objective: str
    template: Template
    options: Free[Mapping[str, Any]] = field(default_factory=dict)
    """The objective's own keys, which resuming compares one by one."""
    row_format: Annotated[RowFormat, Key("model.data")]
    depth: Free[Depth | None]
    """None without a prompt. The template's markers are then left out."""
    has_adapter: Free[bool] = False
    choices: tuple[str, ...] = ()
    """The answers or classes that there are, if the answer is not free text."""
    choice_temperature: Free[float] = 1.0
    """What divides the logarithms of their probabilities, once they are calibrated."""
    main_fields: Free[tuple[str, ...] | None] = None
    """The inputs that some row of every file must have. None if no rows have shown which."""
    validation_metric: str | None = None
    decoding: Free[InferenceConfig]
    """The defaults that a call's options override."""
    tokens_to_generate: int | None = None
    decoder_seq_length: Free[int | None] = None
    """A limit on T5's answer that no option raises."""
    tokenizer: Free[TokenizerSpec | None] = field(default=None, repr=False)
    """The one that it was tuned with, if a merge has put it beside another of that vocabulary."""

    @property
    def is_tuned(self) -> bool:
        return self.depth is not None or self.has_adapter

    @property
    def virtual_tokens(self) -> int:
        """How many its rows have: none without a prompt, whatever its template says."""
        return 0 if self.depth is None else self.template.virtual_tokens

    @property
    def global_keys(self) -> int:
        """How many of a row's first keys no sliding window hides."""
        is_global = self.depth == "layers" and self.template.visible_beyond_window
        return self.template.virtual_tokens if is_global else 0

    def untuned(self) -> Self:
        """Returns the task as the bare backbone has it, with no prompt and no adapter."""
        return replace(self, depth=None, has_adapter=False)

    def with_defaults(self, defaults: "TaskDefaults") -> Self:
        """Returns the task with another row format, decoding and limit on T5's answer."""
        return replace(self, **vars(defaults))

    def settings(self) -> dict[str, Any]:
        """Returns the task as an entry of `model.task_templates`."""
        return {
            "taskname": self.name,
            "objective": self.objective,
            **asdict(self.template),
            "total_virtual_tokens": self.template.virtual_tokens,
            "virtual_token_splits": list(self.template.virtual_token_splits),
            "validation_metric": self.validation_metric,
            "tokens_to_generate": self.tokens_to_generate,
            "choices": list(self.choices) or None,
            "main_fields": None if self.main_fields is None else list(self.main_fields),
            **self.options,
        }


@dataclass(frozen=True)
class TaskDefaults:
    """What a config says once for all its tasks, and an archive for each."""

    row_format: RowFormat
    decoding: InferenceConfig
    decoder_seq_length: int | None

    @classmethod
    def of(cls, task: TaskSpec) -> Self:
        return cls(task.row_format, task.decoding, task.decoder_seq_length)

    def with_length(self, max_seq_length: int) -> Self:
        return replace(self, row_format=replace(self.row_format, max_seq_length=max_seq_length))
