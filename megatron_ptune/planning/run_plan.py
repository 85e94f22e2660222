"""Everything about a run that can be known, and checked, before the weights are loaded."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.data import answers
from megatron_ptune.data.dataset import load_splits
from megatron_ptune.data.encoders import row_encoders
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.framing import settle_row_format
from megatron_ptune.data.rows import Row
from megatron_ptune.data.sampler import Sampler
from megatron_ptune.inference.requests import RequestMaker
from megatron_ptune.interop.obstacles import obstacle
from megatron_ptune.planning import defaults
from megatron_ptune.planning.partition import Workload, partition_layers
from megatron_ptune.planning.restore import encoder_to_continue
from megatron_ptune.planning.resume import digest_inputs, inherit_defaults
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.prompt import PROJECTOR, depths_of
from megatron_ptune.specs.vocabulary import TokenizerSpec
from megatron_ptune.speech.whisper_files import SpeechEncoderFiles
from megatron_ptune.storage.archive import Archive
from megatron_ptune.storage.checkpoint import Checkpoint, Progress
from megatron_ptune.tokenization.choice import load_tokenizer
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.training.dashboards import check_dashboards
from megatron_ptune.utils.errors import UserError


@dataclass(frozen=True)
class Plan:
    config: Config
    backbone: Backbone
    tokenizer: Tokenizer
    training: Examples
    validation: Examples
    test: Examples
    sampler: Sampler
    total_steps: int
    restored: Archive | None
    digests: dict[str, str]
    chosen: list[str]
    frame_widths: dict[str, int]
    """For the tasks that have speech."""

    def batch(self, consumed_samples: int) -> list[Row]:
        return [self.training[number].row for number in self.sampler.batch(consumed_samples)]

    def validates_after(self, progress: Progress, samples_before: int) -> bool:
        step, interval = progress.step, self.config.trainer.val_check_interval
        if isinstance(interval, int):
            is_due = step % interval == 0
        else:
            samples = max(1, round(interval * self.sampler.rows))
            is_due = progress.consumed_samples // samples > samples_before // samples
        return bool(self.validation) and is_due


def plan_run(
    config: Config,
    backbone: Backbone,
    restored: Archive | None = None,
    resumed: Checkpoint | None = None,
) -> Plan:
    """Read the tokenizer and the data, and fill in the settings that follow from them."""
    model, trainer, architecture = config.model, config.trainer, backbone.architecture
    check_dashboards(config.exp_manager)
    chosen = inherit_defaults(config, resumed)
    if restored is None:
        tokenizer = load_tokenizer(model.tokenizer, backbone.pretrained)
    else:
        tokenizer = Tokenizer(TokenizerSpec(restored.tokenizer, restored.special_tokens))
    settle_row_format(model, backbone.pretrained, architecture, tokenizer)
    defaults.settle_encoder(model, architecture, backbone.layout)
    encoder_to_continue(model, restored)
    trains = model.virtual_prompt_style != "no-prompts"

    encoders = row_encoders(model, tokenizer, architecture, model.prompt_depths)
    splits = load_splits(model, encoders)
    training, validation, test = splits.training, splits.validation, splits.test
    if not (trains or validation or test):
        raise UserError("no-prompts only scores the backbone. Give it model.data.validation_ds.")
    frame_widths = _frame_widths(model, training, validation + test)
    _check_nemo_path(model, architecture, restored, frame_widths)
    defaults.settle_optimizer(model, architecture, has_speech=bool(frame_widths))
    answers.settle_choices(model, splits.with_held_out)
    answers.settle_starts(model, training)
    answers.settle_lengths(model, training or validation or test)
    RequestMaker(model, model.inference, backbone, tokenizer, model.prompt_depths).check(
        validation + test
    )
    defaults.settle_batches(model, backbone.layout, (training or validation + test).mean_length())
    validation = _without_last_part(validation, config)
    _check_monitors(config, validation)

    if training:
        split_rank, workload = model.pipeline_model_parallel_split_rank, _workload(model, training)
        stages = partition_layers(architecture, backbone.layout.pipeline, split_rank, workload)
        backbone = replace(backbone, stages=stages)
    defaults.settle_length(trainer)
    sampler = Sampler(
        rows=len(training),
        seed=model.seed,
        batch_size=model.global_batch_size,
        ramp=model.rampup_batch_size,
        shuffle=model.data.shuffle,
        max_epochs=trainer.max_epochs,
        blend=splits.blend,
    )
    total_steps = sampler.count_steps(trainer.max_steps) if trains else 0
    defaults.settle_warmup(model.optim.sched, total_steps)
    return Plan(
        config,
        backbone,
        tokenizer,
        training,
        validation,
        test,
        sampler,
        total_steps,
        restored,
        digest_inputs(training, validation, restored),
        chosen,
        frame_widths,
    )


def _frame_widths(model: ModelConfig, training: Examples, scored: Examples) -> dict[str, int]:
    tasks = [task for task in model.prompt_depths if training.of(task).total("frames")]
    for task in (task for task in model.new_tasks if task not in tasks):
        if spoken := scored.where(scored.is_of(task) & (scored.column("frames") > 0)):
            raise UserError(
                f"{spoken[0].row.origin} has speech, but {task!r} trains on none, so it has no "
                "projector. Give it training rows with speech, and a prompt."
            )
    if not tasks:
        if model.data.train_audio_path:
            raise UserError(
                "model.data.train_audio_path is set, but no training row has speech. Give each "
                'row `"<field>_type": "SPEECH"` for the field that names its recording.'
            )
        return {}
    files = SpeechEncoderFiles(model.speech_encoder)
    model.speech_encoder = files.folder.lasting_name
    return dict.fromkeys(tasks, files.width)


def _check_nemo_path(
    model: ModelConfig,
    architecture: Architecture,
    restored: Archive | None,
    speech: Collection[str],
) -> None:
    if model.nemo_path is None or not model.prompt_depths:
        return
    path = Path(model.nemo_path).expanduser().resolve()
    if path.suffix != ".nemo" or path.is_dir():
        raise UserError(f"model.nemo_path is {model.nemo_path}. Name a file that ends in .nemo.")
    for key in ("language_model_path", "restore_path"):
        if path == Path(getattr(model, key) or "").expanduser().resolve():
            raise UserError(f"model.nemo_path would replace model.{key}. Name another file.")
    kept = {name: restored.tasks[name].prompt for name in model.existing_tasks if restored}
    depths = depths_of({name: x for name, x in kept.items() if x}) | model.prompt_depths
    for task in (task for task in model.task_templates if task.taskname in depths):
        name = task.taskname
        has_speech = name in speech or PROJECTOR in kept.get(name, {})
        if reason := obstacle(
            "nemo", task, depths[name], model.data, architecture, has_speech=has_speech
        ):
            raise UserError(f"model.nemo_path cannot hold {task.taskname!r}: {reason}.")


def _workload(model: ModelConfig, training: Examples) -> Workload:
    source, targets = training.total("source_tokens"), training.total("targets")
    text = training.total("text_tokens") - len(training)
    if text < 0:  # BERT's rows are all source, and all of it is read at the end
        return Workload(0, source, source)
    own = (t for t in model.new_templates if t.taskname in model.prompt_depths)
    virtual = sum(t.total_virtual_tokens * len(training.of(t.taskname)) for t in own)
    if model.is_deep or not source:  # they are not computed, or mostly once for all rows
        source, text = max(0, source - virtual), text - virtual
    return Workload(source, max(text, targets), targets)


def _check_monitors(config: Config, validation: Examples) -> None:
    manager = config.exp_manager
    if manager.early_stopping is not None and not validation:
        raise UserError("Early stopping needs validation rows. Set model.data.validation_ds.")
    templates = [
        task
        for task in config.model.new_templates
        if task.answer_field and validation.is_of(task.taskname).any()
    ]
    measured = {f"val_{name}" for t in templates for name in ("accuracy", t.validation_metric)}
    for rule in filter(None, (manager.checkpoint_callback_params, manager.early_stopping)):
        if rule.monitor not in {"val_loss", *measured}:
            raise UserError(
                f"exp_manager monitors {rule.monitor}, which is not measured. It needs validation "
                f"rows with answers, and validation_metric: {rule.monitor.removeprefix('val_')}."
            )


def _without_last_part(rows: Examples, config: Config) -> Examples:
    size = config.model.validation_global_batch_size
    assert size is not None
    if not (rows and config.model.validation_drop_last):
        return rows
    if len(rows) < size:
        raise UserError(
            f"model.validation_drop_last would drop all {len(rows)} validation rows, which do not "
            f"fill a batch of {size}. Turn it off, or lower model.validation_global_batch_size."
        )
    return rows[: len(rows) - len(rows) % size]
