"""The config of `--from`: a stored task with its method and settings, on new rows."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config
from megatron_ptune.config.specs.task_request import Split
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
    check_reward,
    default_hold_out,
    default_length,
    survey_files,
    task_names,
    with_whole_function_paths,
)
from megatron_ptune.training.auto.earlier_files import EarlierFiles
from megatron_ptune.training.auto.given_data import files_by_split, lasting_path
from megatron_ptune.training.auto.next_template import is_another_kind, next_template
from megatron_ptune.training.auto.task_choice import Settings
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.errors import UserError, first_few, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_TRAINING_KEY = re.compile(r"[^=]*\b(train_ds|train_manifest|dataset_root|model\.data)=")
_SCORED: tuple[Split, ...] = ("validation_ds", "test_ds")
_STYLES = {None: "no-prompts", "input": "prompt-tuning", "layers": "deep-prompt-tuning"}


def continuing_config(
    parent: str, data: Any, overrides: Sequence[str], output: Path | None, reward: str | None = None
) -> ChosenConfig:
    """Returns the config that goes on tuning a run's or an archive's tasks, with `overrides`.

    With a `reward`, or with rows that hold preferences, the tasks then learn from those.
    """
    check_reward(reward)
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
    model, earlier = settings["model"], EarlierFiles(parent, archive, tasks)
    is_careful = given.model.data.keep_held_out or not _is_given(given, "keep_held_out")
    has_new_rows = bool(files) or any(map(_TRAINING_KEY.match, overrides))
    if is_careful and has_new_rows:
        earlier.check_held_out_is_known(given.model.data)

    templates = {x.spec.name: next_template(x.spec, survey, reward, overrides) for x in tasks}
    changes_objective = any(is_another_kind(x.spec, templates[x.spec.name]) for x in tasks)
    # A task with a private text is left to the archive, which keeps it from task.yaml.
    templates = {
        k: x for k, x in templates.items() if not OBJECTIVES[x["objective"]].private_option
    }
    if changes_objective and has_new_rows:
        rows = _rows_of_another_kind(earlier, files)
    else:
        rows = _rows_of_the_same_kind(earlier, files)
        own_splits = [x for x in SPLIT_NAMES if x != "train_ds" or not files]
        for task in (x for x in tasks if x.spec.name in templates):
            templates[task.spec.name] |= earlier.own(task, own_splits)
    rows["keep_held_out"] = True
    sources = given.model.data.train_ds or rows.get("train_ds", [])
    if survey is None:
        own = (x for task in tasks for x in earlier.own(task, ["train_ds"]).get("train_ds", ()))
        sources = [*sources, *own]
        survey = survey_files(given, sources) if sources else None
    writes_rows = all(OBJECTIVES[x.spec.objective].written_rows_key for x in tasks)
    if survey is None and not (has_new_rows or writes_rows):
        raise UserError(f"The training files of {parent} are not here. Give rows with --data.")
    if rules := tasks[0].tuning.hold_outs:  # an edited archive has these, but less of its config
        model["split_seed"], rows["validation_share"] = rules[-1].seed, rules[-1].share
    elif survey is not None and not (given.model.data.validation_share or "validation_ds" in files):
        rows |= default_hold_out(given, survey.rows, has_validation=False)
    model["data"] = model.get("data", {}) | {key: x for key, x in rows.items() if x}
    if is_careful and not (given.model.data.parent_ds or earlier.has_all_training_rows):
        logger.warning(
            f"The training files of {parent} are not here, so any row may have been trained on, "
            "and no more are held out. To validate on others, give a validation file with --data."
        )
        model["data"]["validation_share"] = 0.0

    if changes_objective:
        settings.pop("exp_manager", None)  # whose monitor may not be measured any more
    if changes_objective or all(task.tuning.has_default_rates for task in tasks):
        model["optim"] = {k: x for k, x in model.get("optim", {}).items() if not k.endswith("lr")}
    model |= _method(tasks[0], model) | {"task_templates": list(templates.values())}
    model["new_tasks"] = names = [task.spec.name for task in tasks]
    length = default_length(given, None if survey is None else survey.rows)
    settings |= {"name": names[0], "trainer": settings.get("trainer", {}) | length}
    written = _written(settings, overrides, earlier if is_careful else None)
    on = first_few(list(map(shown_name, sources))) or "questions about its text"
    objective = written["model"]["task_templates"][0]["objective"] if changes_objective else None
    how = f", with the objective {objective}" if objective else ""
    return ChosenConfig(written, f"continuing {first_few(names)} of {parent}, on {on}{how}")


def _written(
    settings: Settings, overrides: Sequence[str], earlier: EarlierFiles | None
) -> Settings:
    """Returns the settings under `overrides`, holding out what any `earlier` files scored."""
    config = with_whole_function_paths(load_settings(Config, as_literal(settings), overrides))
    values = {
        "model.new_tasks": tuple(settings["model"]["new_tasks"]),  # not an override's former name
        "exp_manager.explicit_log_dir": lasting_path(config.run_folder),
    }
    if earlier is not None and (held := _held_out_files(config, earlier)):
        values["model.data.held_out_ds"] = held
    return config.with_values(values).model_dump(mode="json", exclude_unset=True)


def _rows_of_another_kind(earlier: EarlierFiles, files: Mapping[Split, list[str]]) -> Settings:
    """The parent's rows lack what a new objective needs, so only their inputs are read."""
    rows: Settings = {str(split): names for split, names in files.items()}
    return rows | {"seen_ds": [*earlier.trained_on(), *earlier.seen()]}


def _rows_of_the_same_kind(earlier: EarlierFiles, files: Mapping[Split, list[str]]) -> Settings:
    rows: Settings = {"parent_ds": earlier.trained_on(), "seen_ds": earlier.seen()}
    rows["train_ds"] = files.get("train_ds") or earlier.shared("train_ds")
    for split in _SCORED:
        rows[split] = list(dict.fromkeys([*earlier.shared(split), *files.get(split, ())]))
    return rows


def _held_out_files(config: Config, earlier: EarlierFiles) -> tuple[str, ...]:
    """Returns the files that a parent was scored on, and that the new run does not score."""
    sections = config.model.data, *config.model.task_templates
    scored = {name for section in sections for key in _SCORED for name in getattr(section, key)}
    named = map(lasting_path, config.model.data.held_out_ds)
    return tuple(dict.fromkeys([*named, *(x for x in earlier.scored_on() if x not in scored)]))


def _is_given(config: Config, key: str) -> bool:
    return key in config.model.data.model_fields_set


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
