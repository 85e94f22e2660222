"""`model.restore_path`: what a run takes over from the archive that it adds tasks to."""

import logging
from pathlib import Path

from megatron_ptune.config.data_section import FRAMING_KEYS, TokenizerConfig
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.task import SHAPING_KEYS, TaskConfig
from megatron_ptune.config.yaml_io import backbone_override
from megatron_ptune.interop.importing import read_any_archive
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.specs.prompt import depth_of
from megatron_ptune.storage.archive import ARCHIVE_NAME, Archive, StoredEncoder
from megatron_ptune.utils.errors import UserError, suggest

logger = logging.getLogger(__name__)


def restore(config: Config) -> Archive | None:
    """Read the archive, and fill in the settings that default to its own."""
    model = config.model
    if model.restore_path is None:
        for task in model.task_templates:
            if task.init_from_task is not None:
                raise UserError(f"init_from_task of {task.taskname!r} needs model.restore_path.")
        if model.existing_tasks:
            raise UserError("model.existing_tasks needs model.restore_path, which holds them.")
        return None
    path, folder = (Path(p).expanduser().resolve() for p in (model.restore_path, config.run_folder))
    if folder == path or path == folder / ARCHIVE_NAME:
        raise UserError(
            "model.restore_path is in the run's own folder, where this run would replace it. Set "
            "exp_manager.explicit_log_dir to another folder."
        )
    archive = read_any_archive(
        model.restore_path, backbone_override(model.language_model_path or None)
    )
    model.language_model_path = model.language_model_path or archive.backbone.name
    archive.backbone.pin(model)
    _settle_task_lists(model, archive)
    _settle_framing(model, archive)
    return archive


def encoder_to_continue(model: ModelConfig, archive: Archive | None) -> StoredEncoder | None:
    """The stored encoder that p-tuning starts from, if a new task starts from an old one."""
    starts = {t.taskname: t for t in model.new_templates if t.init_from_task is not None}
    if archive is None or not starts or not model.has_prompt_encoder:
        return None
    encoders = set()
    for name, task in starts.items():
        old = archive.tasks[task.init_from_task or name]
        shape = ("encoder_type", "encoder_hidden", "num_layers")
        fits = old.encoder is not None and all(
            getattr(old.encoder.settings, key) == getattr(model.p_tuning, key) for key in shape
        )
        encoders.add(old.encoder)
        if not fits or len(encoders) > 1:
            raise UserError(
                f"{name!r} cannot start from {task.init_from_task!r} under p-tuning, which needs "
                "the run's one encoder to be the one that it was tuned with. Give model.p_tuning "
                "as it was then, or use prompt-tuning, which starts from any prompt."
            )
    (encoder,) = encoders
    assert encoder is not None
    model.p_tuning.output_scale = model.p_tuning.output_scale or encoder.settings.output_scale
    return encoder


def _settle_task_lists(model: ModelConfig, archive: Archive) -> None:
    given = {task.taskname: task for task in model.task_templates}
    model.new_tasks = model.new_tasks or [name for name in given if name not in archive.tasks]
    if not model.new_tasks:
        raise UserError(
            f"There is no new task: the archive has {', '.join(archive.tasks)} already. Add a "
            "template, or name a task in model.new_tasks to go on tuning it."
        )
    others = [name for name in archive.tasks if name not in model.new_tasks]
    model.existing_tasks = model.existing_tasks or others
    for name in model.existing_tasks:
        if name in model.new_tasks:
            raise UserError(f"{name!r} is in both model.existing_tasks and new_tasks. Choose one.")
        _check_stored(name, archive, "model.existing_tasks")
        if name in given:
            _settle_existing(given[name], archive.tasks[name].template)
    if dropped := [name for name in others if name not in model.existing_tasks]:
        logger.warning(f"Not in existing_tasks, so not in the new archive: {', '.join(dropped)}.")

    for name in (*model.existing_tasks, *model.new_tasks):
        if name not in given and name in archive.tasks:
            stored = archive.tasks[name].template
            model.task_templates.append(stored.model_copy(update={"init_from_task": None}))
    for task in model.new_templates:
        if task.init_from_task is None and task.taskname in archive.tasks:
            task.init_from_task = task.taskname
        if task.init_from_task is not None:
            _check_stored(task.init_from_task, archive, f"init_from_task of {task.taskname!r}")
            _check_start(task.init_from_task, archive, model)


def _check_start(name: str, archive: Archive, model: ModelConfig) -> None:
    old = archive.tasks[name]
    if not old.arrays:
        raise UserError(f"The archive's {name!r} has no prompt to start from.")
    if model.prompt_depths and depth_of(old.prompt) not in model.prompt_depths.values():
        raise UserError(
            f"The archive's {name!r} was made by {old.record.method}, and lacks what "
            f"{model.method} starts from. Change model.virtual_prompt_style, or start a new task."
        )


def _check_stored(name: str, archive: Archive, setting: str) -> None:
    if name not in archive.tasks:
        raise UserError(f"{setting}: the archive has no {name!r}. {suggest(name, archive.tasks)}")


def _settle_existing(given: TaskConfig, stored: TaskConfig) -> None:
    """What shaped the prompt must be as it was. What only inference reads may change."""
    given.chat_format = given.chat_format or stored.chat_format
    for key in SHAPING_KEYS:
        if getattr(given, key) != getattr(stored, key):
            raise UserError(
                f"The existing task {given.taskname!r} was tuned with {key} "
                f"{getattr(stored, key)!r}. Leave its template out, or put it in model.new_tasks "
                "to tune it again."
            )
    given.tokens_to_generate = given.tokens_to_generate or stored.tokens_to_generate
    given.choices = stored.choices if given.has_head else given.choice_list or stored.choices


def _settle_framing(model: ModelConfig, archive: Archive) -> None:
    """Old prompts work only with the tokens that they were tuned between."""
    stored = archive.config.model
    if model.tokenizer not in (TokenizerConfig(), stored.tokenizer):
        raise UserError("model.tokenizer: the archive brings its own. Leave the setting out.")
    if not model.changed("inference"):
        model.inference = stored.inference
    if not model.changed("speech_encoder"):
        model.speech_encoder = stored.speech_encoder
    elif (
        archive.has_speech
        and stored.speech_encoder != ModelFolder(model.speech_encoder).lasting_name
    ):
        raise UserError("model.speech_encoder: the archive has its own. Leave the setting out.")
    model.decoder_seq_length = model.decoder_seq_length or stored.decoder_seq_length
    model.data.max_seq_length = model.data.max_seq_length or stored.data.max_seq_length
    for key in FRAMING_KEYS:
        value = getattr(stored.data, key)
        if key in model.data.model_fields_set and value not in (None, getattr(model.data, key)):
            raise UserError(
                f"model.data.{key}: the archive's prompts were tuned with {value}. Leave the "
                "setting out."
            )
        setattr(model.data, key, value)
