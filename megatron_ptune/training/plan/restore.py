"""`model.restore_path`: what a run takes over from the archive that it adds tasks to."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ptune.config.inference import CONSTRAINTS, InferenceConfig
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.specs.hold_out import HoldOut
from megatron_ptune.config.specs.hyperparameters import EncoderSpec
from megatron_ptune.config.specs.task_request import SPLITS, TaskRequest
from megatron_ptune.config.specs.task_spec import RowFormat, TaskDefaults, TaskSpec
from megatron_ptune.config.task import TaskConfig, is_template_key
from megatron_ptune.config.yaml_io import backbone_override, check_settings
from megatron_ptune.data.tokenization.chat_template import is_pinned_from
from megatron_ptune.formats.config_files.lasting_settings import lasting_settings
from megatron_ptune.formats.importing import read_any_archive
from megatron_ptune.formats.storage.archive import ARCHIVE_NAME, Archive, StoredEncoder, StoredTask
from megatron_ptune.formats.storage.matching import check_tokenizer_is_stored, speech_fingerprints
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.sentences import check_embeds_as_stored
from megatron_ptune.tasks.resolve.specs import prompt_depth
from megatron_ptune.utils.errors import UserError, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_TOKEN_KEYS = (
    "objective",
    "virtual_token_splits",
    "visible_beyond_window",
    "answer_field",
    "truncate_field",
    "messages_field",
    "chat_template_kwargs",
    "answer_format",
    "label_map",
)
"""With the templates, what decides the tokens that a prompt is tuned among."""


def read_restored(config: Config) -> Archive | None:
    """Returns the archive that `model.restore_path` names, if any."""
    model = config.model
    if model.restore_path is None:
        for task in model.task_templates:
            if task.init_from_task is not None:
                raise UserError(f"init_from_task of {task.taskname!r} needs model.restore_path.")
        if model.existing_tasks:
            raise UserError("model.existing_tasks needs model.restore_path, which holds them.")
        return None
    path, folder = (Path(p).expanduser().resolve() for p in (model.restore_path, config.run_folder))
    if path in (folder, folder / ARCHIVE_NAME):
        raise UserError(
            "model.restore_path is in the run's own folder, where this run would replace it. Set "
            "exp_manager.explicit_log_dir to another folder."
        )
    return read_any_archive(
        model.restore_path, backbone_override(model.language_model_path or None)
    )


def restored_model(model: ModelConfig, archive: Archive) -> ModelConfig:
    """Returns the model with the archive's values for the settings that the user left open."""
    backbone = model.language_model_path or archive.backbone.name
    revision = archive.backbone.revision_for(backbone, model.language_model_revision)
    model = model.with_values(_task_lists(model, archive))
    check_tokenizer_is_stored(model.tokenizer, archive)
    _warn_of_unreached(model, archive)
    return model.with_values(
        {
            "language_model_path": backbone,
            "language_model_revision": revision,
            "speech_encoder": _speech_encoder(model, archive),
            "inference": decoding_over(archive.defaults.decoding, model.inference),
        }
    )


def requests_beside(model: ModelConfig, archive: Archive) -> list[TaskRequest]:
    """Returns the tasks that the run does not keep as stored, with the new ones' starts."""
    tasks = {x.taskname: TaskRequest.of(x) for x in model.task_templates}
    for name in (x for x in model.new_tasks if x not in tasks):
        stored = archive.tasks[name]
        tasks[name] = TaskRequest.again(stored.spec, {x: getattr(stored.tuning, x) for x in SPLITS})
    return [
        _with_start(task, archive, model) if name in model.new_tasks else task
        for name, task in tasks.items()
        if name not in model.existing_tasks
    ]


def restored_defaults(
    model: ModelConfig, archive: Archive, starts: list[TaskSpec], fresh: TaskDefaults
) -> TaskDefaults:
    """Returns the config's `fresh` defaults, with the archive's for those that it leaves open."""
    stored = archive.defaults
    row_format = _special_tokens(model, fresh.row_format, stored.row_format, starts)
    answer_length = fresh.decoder_seq_length or stored.decoder_seq_length
    length = (fresh if model.data.max_seq_length else stored).row_format.max_seq_length
    return TaskDefaults(row_format, fresh.decoding, answer_length).with_length(length)


def existing_tasks(model: ModelConfig, archive: Archive) -> dict[str, StoredTask]:
    """Returns the stored tasks that the run keeps, with any changes that the config makes."""
    repeated = (x for x in model.task_templates if x.taskname in model.existing_tasks)
    changed = {task.taskname: _existing(task, archive.tasks[task.taskname]) for task in repeated}
    return changed | {x: archive.tasks[x] for x in model.existing_tasks if x not in changed}


def stored_hold_outs(archive: Archive) -> dict[str, tuple[HoldOut, ...]]:
    """Returns each task's rules. An earlier release's follow from the settings of its run."""
    model = lasting_settings(archive.provenance).get("model", {})
    share = model.get("data", {}).get("validation_share")
    seed = model.get("split_seed", ModelConfig.model_fields["split_seed"].default)
    is_validated = archive.provenance.get("model", {}).get("data", {}).get("validation_ds")
    rules = {}
    for name, task in archive.tasks.items():
        rules[name], first_name = task.tuning.hold_outs, task.spec.template.former_name or name
        if share and not (rules[name] or is_validated or task.tuning.validation_ds):
            rules[name] = (HoldOut(first_name, seed, share),)
    return rules


def decoding_over(stored: InferenceConfig, given: InferenceConfig) -> InferenceConfig:
    """Returns the stored options with the given ones in their place, which alone count as given."""
    options, defaults = given.model_dump(exclude_unset=True), stored.model_dump()
    if any(map(options.get, CONSTRAINTS)):  # it replaces the stored one, of either kind
        defaults |= dict.fromkeys(CONSTRAINTS)
    merged = check_settings(
        InferenceConfig, defaults | options, "model.inference over the archive's"
    )
    return InferenceConfig.model_construct(set(options), **dict(merged))


def encoder_to_continue(
    starts: Mapping[str, StoredTask], encoder: EncoderSpec | None
) -> StoredEncoder | None:
    """Returns the stored encoder that p-tuning starts from, if a task starts from an old one."""
    if encoder is None:
        return None
    wanted = encoder.kind, encoder.hidden_size, encoder.layers
    chosen = None
    for name, start in starts.items():
        stored = start.encoder
        shape = stored and (stored.spec.kind, stored.spec.hidden_size, stored.spec.layers)
        if shape != wanted or chosen not in (None, stored):
            raise UserError(
                f"{name!r} cannot start from {start.spec.name!r} under p-tuning, "
                "which needs the run's one encoder to be the one that it was tuned with. Give "
                "model.p_tuning as it was then, or use prompt-tuning, which starts from any prompt."
            )
        chosen = stored
    return chosen


def _task_lists(model: ModelConfig, archive: Archive) -> dict[str, Any]:
    given = [task.taskname for task in model.task_templates]
    new_tasks = model.new_tasks or tuple(name for name in given if name not in archive.tasks)
    if not new_tasks:
        raise UserError(
            f"There is no new task: the archive has {', '.join(archive.tasks)} already. Add a "
            "template, or name a task in model.new_tasks to go on tuning it."
        )
    for name in (x for x in new_tasks if x not in given):
        _check_stored(name, archive, "model.new_tasks")
    others = tuple(name for name in archive.tasks if name not in new_tasks)
    existing = model.existing_tasks or others
    for name in existing:
        if name in new_tasks:
            raise UserError(f"{name!r} is in both model.existing_tasks and new_tasks. Choose one.")
        _check_stored(name, archive, "model.existing_tasks")
    if dropped := [name for name in others if name not in existing]:
        logger.warning(f"Not in existing_tasks, so not in the new archive: {', '.join(dropped)}.")
    return {"existing_tasks": existing, "new_tasks": new_tasks}


def _existing(given: TaskConfig, stored: StoredTask) -> StoredTask:
    """Returns the stored task, with any changes to what only inference reads.

    What shaped the prompt must be as it was, and what the config omits stays as it is stored.
    """
    spec, objective = stored.spec, OBJECTIVES[stored.spec.objective]
    _check_same_tokens(given, spec)
    check_embeds_as_stored(given, spec)
    of_template = (key for key in vars(spec.template) if not _decides_tokens(key))
    template = {key: getattr(given, key) for key in given.changed(*of_template)}
    options = objective.options.model_construct(**given.options)
    spec = replace(
        spec,
        template=replace(spec.template, **template),
        options={**spec.options, **{x: given.options[x] for x in options.changed(*given.options)}},
        choices=spec.choices if objective.has_head else given.listed_choices or spec.choices,
        main_fields=spec.main_fields if given.main_fields is None else given.main_fields,
        validation_metric=given.validation_metric or spec.validation_metric,
        tokens_to_generate=given.tokens_to_generate or spec.tokens_to_generate,
    )
    files = {split: getattr(given, split) for split in given.changed(*SPLITS)}
    return replace(stored, spec=spec, tuning=stored.tuning.model_copy(update=files))


def _check_same_tokens(given: TaskConfig, stored: TaskSpec) -> None:
    now = dict(given)
    then = {"objective": stored.objective, **vars(stored.template), **stored.options}
    now["chat_format"] = given.chat_format or then["chat_format"]
    if "visible_beyond_window" not in given.model_fields_set:
        now["visible_beyond_window"] = then["visible_beyond_window"]
    source = given.chat_template
    if source is None or is_pinned_from(then["chat_template"], source) or then["chat_format"]:
        now["chat_template"] = then["chat_template"]
    for key in (*filter(is_template_key, then), *_TOKEN_KEYS):
        if now.get(key) != then[key]:
            shown = list(then[key]) if isinstance(then[key], tuple) else then[key]
            raise UserError(
                f"The existing task {given.taskname!r} was tuned with {key} {shown!r}. Leave its "
                "template out, or put it in model.new_tasks to tune it again."
            )


def _decides_tokens(key: str) -> bool:
    return is_template_key(key) or key in _TOKEN_KEYS


def _with_start(task: TaskRequest, archive: Archive, model: ModelConfig) -> TaskRequest:
    """Returns the task with its start. A stored one that is tuned again starts from itself."""
    source = task.init_from_task or (task.name if task.name in archive.tasks else None)
    if source is None:
        return task
    _check_stored(source, archive, f"init_from_task of {task.name!r}")
    stored = archive.tasks[source]
    if not stored.spec.is_tuned:
        raise UserError(f"The archive's {source!r} has no prompt to start from.")
    if model.trains and stored.spec.depth not in (None, prompt_depth(model)):
        raise UserError(
            f"The archive's {source!r} was made by {stored.tuning.method}, and lacks what "
            f"{model.method} starts from. Change model.virtual_prompt_style, or start a new task."
        )
    task = task.with_visibility(stored.spec.template.visible_beyond_window)
    return replace(task, init_from_task=source)


def _check_stored(name: str, archive: Archive, setting: str) -> None:
    if name not in archive.tasks:
        raise UserError(f"{setting}: the archive has no {name!r}. {suggest(name, archive.tasks)}")


def _speech_encoder(model: ModelConfig, archive: Archive) -> str:
    if not model.changed("speech_encoder"):
        return archive.speech_encoder
    given = model.speech_encoder
    is_unchecked = archive.has_speech and not speech_fingerprints(archive.tasks.values())
    if is_unchecked and archive.speech_encoder != ModelFolder(given).lasting_name:
        raise UserError("model.speech_encoder: the archive has its own. Leave the setting out.")
    return given


def _warn_of_unreached(model: ModelConfig, archive: Archive) -> None:
    """Warns of a setting that passes an existing task by."""
    length, answer_length = model.data.max_seq_length, model.decoder_seq_length
    options = model.inference.model_dump(exclude_unset=True)
    for name in model.existing_tasks:
        task = archive.tasks[name].spec
        for key, given, kept in (
            ("data.max_seq_length", length, task.row_format.max_seq_length),
            ("decoder_seq_length", answer_length, task.decoder_seq_length),
            ("inference", options, task.decoding.model_dump(include=set(options))),
        ):
            if given not in (None, kept):
                logger.warning(f"model.{key} is for the new tasks. {name!r} keeps its own.")


def _special_tokens(
    model: ModelConfig, fresh: RowFormat, stored: RowFormat, starts: list[TaskSpec]
) -> RowFormat:
    """Returns the archive's special tokens, since a prompt works only between its own."""
    values = (starts[0].row_format if starts else stored).settings()
    for key, given in fresh.settings().items():
        is_given = key in model.data.model_fields_set
        # Only a stored prompt needs an old version.
        if key == "max_seq_length" or (key == "tokenization_version" and not starts):
            values[key] = given
            continue
        is_changed = is_given and getattr(model.data, key) != values[key]
        if is_changed and values[key] is None:
            logger.warning(f"model.data.{key} has no effect: the archive was tuned without it.")
        elif is_changed:
            values[key] = given
        for task in starts:
            own = task.row_format.settings()[key]
            if own != values[key]:
                fix = "Leave the setting out" if is_changed else "Tune it in a run of its own"
                raise UserError(
                    f"model.data.{key}: the prompt of {task.name!r} was tuned with {own}. {fix}."
                )
    return RowFormat.of(values)
