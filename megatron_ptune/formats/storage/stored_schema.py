"""The JSON of format version 3. docs/formats.md explains it.

Files hold these records and nothing of the config's schema, so either can change alone. A change
here that an older file does not fit needs a new version, and a step in `migrations.py`.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, PositiveFloat

from megatron_ptune.config.specs.hold_out import HoldOut


class StoredRecord(BaseModel):
    """The base of all records, which are frozen and refuse keys that they do not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class BackboneRecord(StoredRecord):
    """The backbone that prompts were tuned on."""

    name: str
    revision: str | None
    fingerprint: str | None
    """None for imported prompts, whose files do not say which weights they were tuned on."""
    dense_fingerprint: str | None = None
    """The fingerprint of a sentence encoder's Dense modules, if it has any."""
    hidden_size: int
    config: dict[str, Any] = {}
    """The content of its config.json."""

    def revision_for(self, name: str, asked_for: str | None) -> str | None:
        """Returns the revision to open: the one asked for, or for this backbone the stored one."""
        return asked_for or (self.revision if name == self.name else None)


class TokenizerRecord(StoredRecord):
    """The special tokens and the origin of the archive's tokenizer.json."""

    bos: int | None
    eos: int | None
    pad: int | None
    starts_with_bos: bool
    source: dict[str, str]
    """The keys of `model.tokenizer` that chose it; none for the backbone's own."""


class TemplateRecord(StoredRecord):
    """A task's `Template`."""

    prompt_template: str | None
    system: str | None
    user: str | None
    before_system: str | None
    before_user: str | None
    chat_format: str | None
    virtual_token_splits: tuple[int, ...]
    answer_field: str | None
    answer_only_loss: bool
    truncate_field: str | None
    messages_field: str | None = None
    assistant_turns: Literal["all", "last"] = "all"
    chat_template: str | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    answer_format: Literal["text", "any_of", "json"] = "text"
    answer_pattern: str | None = None
    empty_answer: str | None = None
    label_map: dict[str, str] | None = None
    former_name: str | None = None
    visible_beyond_window: bool = False


class RowFormatRecord(StoredRecord):
    """A task's `RowFormat`."""

    max_seq_length: int
    add_bos: bool
    bos_after_prompt: bool
    add_eos: bool
    add_sentinel_to_input: bool | None
    add_eos_to_decoder_output: bool
    decoder_starts_with_pad: bool | None
    tokenization_version: Literal[1, 2] = 1


class TuningRecord(StoredRecord):
    """How a task's prompt came to be."""

    method: str
    step: int
    validation: dict[str, float | None] = {}
    init_from_task: str | None = None
    quantization: Literal["int8", "nf4", "fp8"] | None = None
    """The quantisation of the backbone's weights."""
    integer_products: bool = False
    fp8: bool = False
    train_ds: tuple[str, ...] = ()
    """This and the next two are the task's own files, which tuning it further reads by default."""
    validation_ds: tuple[str, ...] = ()
    test_ds: tuple[str, ...] = ()
    hold_outs: tuple[HoldOut, ...] = ()
    """The rules that kept rows out of its training."""
    scored_files: tuple[Literal["validation_ds", "test_ds", "held_out_ds"], ...] | None = None
    """The splits whose rows came from files, and not from a rule. None in earlier releases."""
    has_default_rates: bool = False
    teacher_digest: str | None = None
    """The digest of its teacher's text, if that was left in a file beside the archive."""
    speech_fingerprint: str | None = None
    """That of the speech encoder whose frames its projector was tuned on."""


class TaskRecord(StoredRecord):
    """One task, without its arrays."""

    name: str
    objective: str
    template: TemplateRecord
    options: dict[str, JsonValue]
    row_format: RowFormatRecord
    choices: tuple[str, ...]
    validation_metric: str | None
    decoding: dict[str, JsonValue]
    """The defaults of decoding, under the names of `generate`'s options."""
    tokens_to_generate: int | None
    decoder_seq_length: int | None
    tuning: TuningRecord
    encoder: int | None
    tokenizer: int | None = None
    """The number of its file in tokenizers/, if it is not the archive's."""
    main_fields: tuple[str, ...] | None = None
    choice_temperature: PositiveFloat = 1.0


class DefaultsRecord(StoredRecord):
    """The `TaskDefaults` of plain prompts, and of tasks that a later run adds."""

    row_format: RowFormatRecord
    decoding: dict[str, JsonValue]
    decoder_seq_length: int | None


class Sharding(StoredRecord):
    """The layout that some arrays were saved at."""

    tensor: int
    pipeline: int
    split_dims: dict[str, int]
    """The arrays that are divided over TP. The first TP rank has the others whole."""


class EncoderRecord(StoredRecord):
    """The shape and the layout of a p-tuning encoder."""

    kind: Literal["tpmlp", "mlp", "lstm"]
    hidden_size: int
    layers: int
    dropout: float
    init_std: float
    output_scale: float
    sharding: Sharding


class Contents(StoredRecord):
    """An archive's or a checkpoint's contents.json."""

    backbone: BackboneRecord
    tokenizer: TokenizerRecord
    speech_encoder: str
    defaults: DefaultsRecord
    tasks: list[TaskRecord]
    encoders: list[EncoderRecord]


class RateChanges(StoredRecord):
    """How a run has corrected its own learning rate."""

    cuts: int = 0
    loss_before_cut: float | None = None
    """The early check's loss, if that caused the last cut."""
    is_settled: bool = False


class LossWindow(StoredRecord):
    """The training losses of the last few steps, and the lowest mean of any such window."""

    total: float = 0.0
    steps: int = 0
    lowest_mean: float | None = None


class Progress(StoredRecord):
    """How far a run has come. With the seed, `step` and `consumed_samples` are its random state."""

    model_config = ConfigDict(frozen=False)

    step: int = 0
    consumed_samples: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    validation_is_due: bool = False
    validations: dict[int, dict[str, Any]] = {}
    """The scores so far, by step, as in metrics.jsonl: a loss that was not finite is None."""
    loss_window: LossWindow = LossWindow()
    rate_changes: RateChanges = RateChanges()


class RunIdentity(StoredRecord):
    """What makes a run this run: a checkpoint is resumed only if none of it has changed."""

    settings: dict[str, JsonValue]
    """Under the config's dotted keys. A task's own are in its record."""
    chosen: list[str]
    """Those of them whose values the run chose for itself."""
    digests: dict[str, str]
    """The digests of inputs that the config only names: the rows, and a restored archive."""


class LossScaleRecord(StoredRecord):
    """The state of float16's dynamic loss scale."""

    value: float
    clean_steps: int
    overflows: int


class RunState(StoredRecord):
    """A checkpoint's state.json."""

    progress: Progress
    identity: RunIdentity
    precision: Literal["32", "bf16", "16"]
    matmul: Literal["torch", "onednn", "onednn-packed"]
    loss_scale: LossScaleRecord
    sharding: Sharding


class CandidateRecord(StoredRecord):
    """One of a sweep's runs."""

    model_config = ConfigDict(frozen=False)

    overrides: tuple[str, ...]
    scores: list[tuple[int, float | None]] = []
    """The step and the monitored score at the end of each of its rounds. None if it diverged."""
    losses: list[tuple[int, float]] = []
    """Its training losses, once it is out."""
    is_out: bool = False


class SweepRecord(StoredRecord):
    """A run's sweep.json."""

    varied: dict[str, tuple[str, ...]]
    """The values that were given for each key. There are none in a sweep of the usual rates."""
    monitor: str
    candidates: list[CandidateRecord]

    @property
    def remaining(self) -> dict[int, CandidateRecord]:
        """The candidates that are not out, by their numbers from 1."""
        return {number: x for number, x in enumerate(self.candidates, 1) if not x.is_out}
