"""The config of `--from`: a stored task with its method and settings, on new rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import BACKBONE_KEY, load_settings
from megatron_ptune.data.readers.file_names import shown_name
from megatron_ptune.formats.config_files.lasting_settings import lasting_settings
from megatron_ptune.formats.importing import read_any_archive
from megatron_ptune.formats.storage.archive import Archive, StoredTask
from megatron_ptune.formats.storage.archive_editing import tasks_of_the_run
from megatron_ptune.model.methods.lora import Lora
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES
from megatron_ptune.training.auto.config_writing import (
    ChosenConfig,
    default_hold_out,
    default_length,
    survey_files,
    task_names,
)
from megatron_ptune.training.auto.earlier_files import EarlierFiles
from megatron_ptune.training.auto.given_data import files_by_split, lasting_path
from megatron_ptune.training.auto.task_choice import Settings
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.errors import UserError, first_few, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_STYLES = {None: "no-prompts", "input": "prompt-tuning", "layers": "deep-prompt-tuning"}


def continuing_config(
    parent: str, data: Any, overrides: Sequence[str], output: Path | None
) -> ChosenConfig:
    """Returns the config that goes on tuning a run's or an archive's tasks, with `overrides`."""
    archive = read_any_archive(parent, [x for x in overrides if x.startswith(BACKBONE_KEY)])
    settings, given = _inherited(parent, archive.provenance, overrides)
    files = (
        {} if data is None else files_by_split(data, output / "data" if output else cache_folder())
    )
    survey = survey_files(given, files["train_ds"]) if files else None
    in_rows = tasks_of_the_run(archive) if survey is None else task_names(survey)
    tasks = _tasks_with_rows(archive, given.model.new_tasks or in_rows)
    if not any(task.spec.name in tasks_of_the_run(archive) for task in tasks):  # it was merged in
        settings, given = _inherited(parent, {}, overrides)
    model = settings["model"]

    earlier = EarlierFiles(parent, archive, tasks)
    # A task with a private text is left to the archive, which keeps it from task.yaml.
    listed = [x for x in tasks if not OBJECTIVES[x.spec.objective].private_options]
    own_splits = [x for x in SPLIT_NAMES if x != "train_ds" or survey is None]
    templates = [_template(x) | earlier.own(x, own_splits) for x in listed]
    rows: dict[str, Any] = {"keep_held_out": True, "parent_ds": earlier.trained_on()}
    rows["train_ds"] = sources = files.get("train_ds") or earlier.shared("train_ds")
    asked = given.model.data
    is_careful = asked.keep_held_out or "keep_held_out" not in asked.model_fields_set
    if is_careful and survey is not None:
        named = {"validation_ds": asked.validation_ds, "test_ds": asked.test_ds}
        named["train_ds"] = asked.parent_ds
        again = [x for x, names in named.items() if names or (x in files and x != "train_ds")]
        earlier.check_held_out_is_known(again)
    for split in ("validation_ds", "test_ds"):
        rows[split] = list(dict.fromkeys([*earlier.shared(split), *files.get(split, ())]))
    if survey is None:
        sources = [
            *sources,
            *(x for task in tasks for x in earlier.own(task, ["train_ds"]).get("train_ds", ())),
        ]
        survey = survey_files(given, sources) if sources else None
    if survey is None and not all(OBJECTIVES[x.spec.objective].written_rows_key for x in tasks):
        raise UserError(f"The training files of {parent} are not here. Give rows with --data.")
    if rules := tasks[0].tuning.hold_outs:  # an edited archive has these, but less of its config
        model["split_seed"], rows["validation_share"] = rules[-1].seed, rules[-1].share
    elif survey is not None and not (given.model.data.validation_share or "validation_ds" in files):
        rows |= default_hold_out(given, survey.rows, has_validation=False)

    if is_careful and not (asked.parent_ds or earlier.has_all_training_rows):
        logger.warning(
            f"The training files of {parent} are not here, so any row may have been trained on, "
            "and no more are held out. To validate on others, give a validation file with --data."
        )
        rows["validation_share"] = model.setdefault("data", {})["validation_share"] = 0.0

    if all(task.tuning.has_default_rates for task in tasks):  # which the new run may then correct
        model["optim"] = {k: x for k, x in model.get("optim", {}).items() if not k.endswith("lr")}
    model |= _method(tasks[0], model) | {"task_templates": templates}
    model["data"] = model.get("data", {}) | {key: x for key, x in rows.items() if x}
    model["new_tasks"] = [task.spec.name for task in tasks]
    length = default_length(given, None if survey is None else survey.rows)
    settings |= {"name": tasks[0].spec.name, "trainer": settings.get("trainer", {}) | length}
    config = load_settings(Config, as_literal(settings), overrides)
    config = config.with_values({"model.new_tasks": tuple(model["new_tasks"])})  # no former name
    folder = {"exp_manager.explicit_log_dir": lasting_path(config.run_folder)}
    written = config.with_values(folder).model_dump(mode="json", exclude_unset=True)
    on = first_few(list(map(shown_name, sources))) or "questions about its text"
    return ChosenConfig(written, f"continuing {first_few(model['new_tasks'])} of {parent}, on {on}")


def _inherited(
    parent: str, provenance: Mapping[str, Any], overrides: Sequence[str]
) -> tuple[Settings, Config]:
    """Returns the settings of the parent's run, and their config with the general overrides."""
    settings = lasting_settings(provenance)
    settings.setdefault("model", {})["restore_path"] = lasting_path(parent)
    general = [x for x in overrides if not x.lstrip("+").startswith("model.task_templates")]
    return settings, load_settings(Config, as_literal(settings), general)


def _tasks_with_rows(archive: Archive, named: Sequence[str]) -> list[StoredTask]:
    if not named and len(archive.tasks) > 1:
        raise UserError(
            f"The parent has several tasks ({first_few(list(archive.tasks))}), and the rows name "
            "none. Give them a taskname, or add 'model.new_tasks=[NAME]'."
        )
    by_name = {x.spec.template.former_name: x for x in archive.tasks.values()} | archive.tasks
    for name in named:
        if name not in by_name:
            raise UserError(f"The parent has no task {name!r}. {suggest(name, archive.tasks)}")
    return [by_name[name] for name in named] or list(archive.tasks.values())


def _method(task: StoredTask, model: Mapping[str, Any]) -> Settings:
    """Returns the task's own method, since a merged archive has the settings of only one run."""
    style = "p-tuning" if task.encoder is not None else _STYLES[task.spec.depth]
    lora, adapter = None, Lora.stored(task.arrays)
    if adapter is not None:
        lora = model.get("lora", {}) | {"rank": max(rank for _, rank in adapter.ranks)}
    return {"virtual_prompt_style": style, "lora": lora}


def _template(task: StoredTask) -> Settings:
    """Returns its settings, with those that follow from its rows left open to new ones."""
    opened = {"choices": "auto" if task.spec.choices else None, "tokens_to_generate": None}
    return {key: x for key, x in (task.spec.settings() | opened).items() if x is not None}
