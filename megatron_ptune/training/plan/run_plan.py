"""What planning hands to training: all that is known of a run before its weights are loaded.

A run's identity is derived from these specs. A field is part of it unless it is marked `Free`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic_core import to_jsonable_python

from megatron_ptune.config.experiment import (
    CheckpointConfig,
    EarlyStoppingConfig,
    MlflowConfig,
    WandbConfig,
)
from megatron_ptune.config.optimizer import OptimizerName
from megatron_ptune.config.prompt_methods import EncoderType, LoraConfig
from megatron_ptune.config.specs.execution import KernelChoice, KernelRequest, Placement
from megatron_ptune.config.specs.external import ExternalEncoder
from megatron_ptune.config.specs.hold_out import HoldOut
from megatron_ptune.config.specs.hyperparameters import (
    BatchSizes,
    EncoderSpec,
    LossScaleSpec,
    PromptInit,
    ScheduleSpec,
)
from megatron_ptune.config.specs.marks import Free, Key, fixed_settings
from megatron_ptune.config.specs.scales import HyperparameterPlan, Scales
from megatron_ptune.config.specs.task_spec import TaskDefaults, TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.rows import Row
from megatron_ptune.data.sampler import Sampler
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.storage.archive import Archive, StoredEncoder, StoredTask
from megatron_ptune.formats.storage.stored_schema import BackboneRecord, RunIdentity
from megatron_ptune.inference.evaluation.custom_metric import MetricFunction
from megatron_ptune.inference.feedback.rewards import Rewards
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.methods.method import ArraySpecs
from megatron_ptune.utils.nested import overlaid


@dataclass(frozen=True, kw_only=True)
class RunData:
    """A run's rows, which its identity has as digests, and their order."""

    training: Free[Examples]
    validation: Free[Examples]
    test: Free[Examples]
    split_seed: Annotated[int, Key("model.split_seed")]
    hold_outs: Free[Mapping[str, Sequence[HoldOut]]]
    scored_files: Free[Mapping[str, Sequence[str]]]
    sampler: Sampler

    def examples(self, consumed_samples: int) -> list[Example]:
        """Returns those of the step that starts here."""
        return [self.training[number] for number in self.sampler.batch(consumed_samples)]

    def batch(self, consumed_samples: int) -> list[Row]:
        return [example.row for example in self.examples(consumed_samples)]

    def coming_batches(
        self, consumed_samples: int, steps: int, max_rows: float = math.inf
    ) -> Iterator[list[int]]:
        """Yields the row numbers of the next steps, but stops once it has given `max_rows`."""
        end = consumed_samples + max_rows
        for _ in range(steps):
            numbers = self.sampler.batch(consumed_samples)
            yield numbers
            consumed_samples += len(numbers)
            if consumed_samples >= end:
                return


@dataclass(frozen=True, kw_only=True)
class PromptPlan:
    """What a run trains, and where its first values come from."""

    style: Annotated[str, Key("model.virtual_prompt_style")]
    encoder_type: Annotated[EncoderType, Key("model.p_tuning.encoder_type")]
    lora: Annotated[LoraConfig | None, Key("model.lora", to_jsonable_python)]
    method: Free[str]
    """What trains, as messages and archives name it."""
    seed: Annotated[int, Key("model.seed")]
    tasks: Annotated[Mapping[str, TaskSpec], Key("model.new_tasks", list)]
    """The new tasks. Their specs are compared with those that a checkpoint holds."""
    inits: Free[Mapping[str, PromptInit]]
    init_methods: Annotated[tuple[str, ...], Key("model.prompt_tuning.new_prompt_init_methods")]
    init_texts: Annotated[tuple[str | None, ...], Key("model.prompt_tuning.new_prompt_init_text")]
    """The methods and texts of `inits`, or the user's own if the style does not read them."""
    stored_starts: Free[Mapping[str, StoredTask]]
    """The stored task that each task with an `init_from_task` starts from."""
    external_widths: Free[Mapping[str, int]]
    """The external encoder's width, for each task whose rows have attachments."""
    arrays: Free[Mapping[str, ArraySpecs]]
    """Each task's arrays. A task without a prompt has none."""
    encoder: Annotated[EncoderSpec | None, Key("model.p_tuning")]
    stored_encoder: Free[StoredEncoder | None]


@dataclass(frozen=True, kw_only=True)
class LoopSpec:
    """A run's steps, and how often it validates and saves."""

    batch: Free[BatchSizes]
    """Its global size is fixed in the sampler."""
    optimizer: Annotated[OptimizerName, Key("model.optim.name")]
    schedule: Annotated[ScheduleSpec, Key("model.optim.sched")]
    validation_interval: Free[int | float]
    """In steps; or as a float, in epochs."""
    checkpoint_interval: Free[int]
    max_skipped_steps: Free[int]
    early_stopping: Free[EarlyStoppingConfig | None]


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """What a run writes, and where."""

    name: Free[str]
    folder: Free[Path]
    checkpoints: Annotated[CheckpointConfig, Key("exp_manager.checkpoint_callback_params")]
    steps_per_line: Free[int]
    report_rows: Free[int]
    tensorboard: Free[bool]
    wandb: Free[WandbConfig | None]
    mlflow: Free[MlflowConfig | None]
    nemo_path: Free[Path | None]
    archives_private_texts: Free[bool]


@dataclass(frozen=True, kw_only=True)
class RecordPlan:
    """What a run says of itself, as far as that needs no weights. It is written, and never read."""

    config: Mapping[str, Any]
    """The resolved config, as JSON."""
    public_starts: Mapping[str, Any]
    """The keys to replace where others may read it, so that it quotes no row's answer."""
    tasks: dict[str, StoredTask]
    """The new tasks, without their prompts."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What every checkpoint of a run says alike."""

    archive: Archive
    """The new tasks, without their prompts. Its provenance is the resolved config."""
    public_config: Mapping[str, Any]
    """The resolved config for the final archive and dashboards, which quotes no row's answer."""
    identity: RunIdentity
    kernels: KernelChoice
    scales: Scales
    encoder: EncoderSpec | None

    @property
    def has_open_rates(self) -> bool:
        """Whether the user has left all its learning rates to the run."""
        return all(f"model.optim.{name}" in self.identity.chosen for name in self.scales.rates())


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """A run, in specs."""

    backbone: Free[Backbone]
    """Its weights are compared by their fingerprint."""
    placement: Free[Placement]
    kernels: Annotated[KernelRequest, Key("model")]
    tokenizer: Free[Tokenizer]
    tokenizer_source: Free[Mapping[str, str]]
    external_encoder: Free[ExternalEncoder]
    speech_encoder: Annotated[str, Key("model.speech_encoder")]
    """The name of the external encoder."""
    cache_folder: Free[Path]
    restored_backbone: Free[BackboneRecord | None]
    allow_other_backbone: Free[bool]
    existing_tasks: Free[Mapping[str, StoredTask]]
    existing_names: Annotated[tuple[str, ...], Key("model.existing_tasks")]
    data: RunData
    prompts: PromptPlan
    hyperparameters: HyperparameterPlan
    loop: LoopSpec
    loss_scale: Free[LossScaleSpec]
    validation_batch: Free[BatchSizes]
    metric_function: Free[MetricFunction | None]
    rewards: Free[Rewards]
    output: OutputSpec
    record: Free[RecordPlan]
    digests: Free[dict[str, str]]
    chosen: Free[list[str]]
    """The settings whose values the run chooses for itself, and keeps when it resumes."""

    def record_with(
        self,
        backbone: BackboneRecord,
        kernels: KernelChoice,
        scales: Scales,
        encoder: EncoderSpec | None,
    ) -> RunRecord:
        """Returns the run's record, given what only its weights and its device could tell."""
        numbers = fixed_settings(scales)
        routines = {"trainer.precision": kernels.precision, "model.matmul": kernels.matmul}
        config = overlaid(self.record.config, numbers | routines)
        archive = Archive(
            backbone=backbone,
            tokenizer=self.tokenizer.spec,
            tokenizer_source=self.tokenizer_source,
            speech_encoder=self.speech_encoder,
            defaults=TaskDefaults.of(next(iter(self.prompts.tasks.values()))),
            tasks={name: self._with_speech_fingerprint(x) for name, x in self.record.tasks.items()},
            provenance=config,
        )
        settings = fixed_settings(self) | numbers
        return RunRecord(
            archive=archive,
            public_config=overlaid(config, self.record.public_starts),
            identity=RunIdentity(settings=settings, chosen=self.chosen, digests=self.digests),
            kernels=kernels,
            scales=scales,
            encoder=encoder,
        )

    def _with_speech_fingerprint(self, task: StoredTask) -> StoredTask:
        start = self.prompts.stored_starts.get(task.spec.name)
        fingerprint = None if start is None else start.tuning.speech_fingerprint
        if task.spec.name in self.prompts.external_widths:
            fingerprint = self.external_encoder.fingerprint
        tuning = task.tuning.model_copy(update={"speech_fingerprint": fingerprint})
        return replace(task, tuning=tuning)
