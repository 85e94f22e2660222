"""The config of `--from`: a stored task with its method and settings, on new rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import load_settings
from megatron_ptune.data.readers.file_names import shown_name
from megatron_ptune.formats.config_files.named_files import matching_files
from megatron_ptune.formats.importing import read_any_archive
from megatron_ptune.formats.storage.archive import Archive, StoredTask, archive_path
from megatron_ptune.formats.storage.lasting_settings import lasting_settings
from megatron_ptune.formats.storage.origins import read_origins
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES, Split, files_in_root
from megatron_ptune.training.auto.config_writing import (
    ChosenConfig,
    default_hold_out,
    default_length,
    survey_files,
    task_names,
)
from megatron_ptune.training.auto.given_data import files_by_split, lasting_path
from megatron_ptune.training.auto.task_choice import Settings
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.errors import UserError, counted, first_few, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_STYLES = {None: "no-prompts", "input": "prompt-tuning", "layers": "deep-prompt-tuning"}


def continuing_config(
    parent: str, data: Any, overrides: Sequence[str], output: Path | None
) -> ChosenConfig:
    """Returns the config that goes on tuning a run's or an archive's tasks, with `overrides`."""
    archive = read_any_archive(parent)
    inherited = lasting_settings(archive.provenance)
    inherited["model"] = inherited.get("model", {}) | {"restore_path": lasting_path(parent)}
    general = [x for x in overrides if not x.lstrip("+").startswith("model.task_templates")]
    given = load_settings(Config, as_literal(inherited), general)
    files = (
        {} if data is None else files_by_split(data, output / "data" if output else cache_folder())
    )
    earlier = {split: _files_of(archive, split, parent) for split in SPLIT_NAMES}
    files.setdefault("train_ds", earlier["train_ds"])
    if not files["train_ds"]:
        raise UserError(f"The training files of {parent} are not here. Give rows with --data.")
    survey = survey_files(given, files["train_ds"])
    tasks = _tasks_with_rows(archive, given.model.new_tasks or task_names(survey))

    rows: dict[str, Any] = {"keep_held_out": True, "train_ds": files["train_ds"]}
    older = _there(archive.provenance.get("model", {}).get("data", {}).get("parent_ds", ()), parent)
    rows["parent_ds"] = list(dict.fromkeys([*earlier["train_ds"], *older]))
    for split in ("validation_ds", "test_ds"):
        rows[split] = list(dict.fromkeys([*earlier[split], *files.get(split, ())]))
    if not (given.model.data.validation_share or "validation_ds" in files):
        rows |= default_hold_out(given, survey.rows, has_validation=False)
    model = inherited["model"] | _method(tasks[0], inherited["model"])
    model["data"] = model.get("data", {}) | {key: x for key, x in rows.items() if x}
    model["new_tasks"] = [task.spec.name for task in tasks]
    # A task with a private text is left to the archive, which keeps it from task.yaml.
    templates = [_template(x) for x in tasks if not OBJECTIVES[x.spec.objective].private_options]
    trainer = inherited.get("trainer", {}) | default_length(given, survey.rows)
    settings = inherited | {"name": tasks[0].spec.name, "trainer": trainer}
    settings["model"] = model | {"task_templates": templates}
    config = load_settings(Config, as_literal(settings), overrides)
    folder = {"exp_manager.explicit_log_dir": lasting_path(config.run_folder)}
    written = config.with_values(folder).model_dump(mode="json", exclude_unset=True)
    description = (
        f"continuing {first_few(model['new_tasks'])} of {parent}, on {counted(survey.rows, 'row')} "
        f"of {first_few(list(map(shown_name, files['train_ds'])))}"
    )
    return ChosenConfig(written, description)


def _tasks_with_rows(archive: Archive, named: Sequence[str]) -> list[StoredTask]:
    if not named and len(archive.tasks) > 1:
        raise UserError(
            f"The parent has several tasks ({first_few(list(archive.tasks))}), and the rows name "
            "none. Give them a taskname, or add 'model.new_tasks=[NAME]'."
        )
    by_name = {x.spec.template.former_name: x for x in archive.tasks.values()} | archive.tasks
    for name in (x for x in named if x not in by_name):
        raise UserError(f"The parent has no task {name!r}. {suggest(name, archive.tasks)}")
    return [by_name[name] for name in named] or list(archive.tasks.values())


def _method(task: StoredTask, model: Mapping[str, Any]) -> Settings:
    """Returns the task's own method, since a merged archive has the settings of only one run."""
    style = "p-tuning" if task.encoder is not None else _STYLES[task.spec.depth]
    lora = model.get("lora", {}) if task.spec.has_adapter else None
    return {"virtual_prompt_style": style, "lora": lora}


def _template(task: StoredTask) -> Settings:
    """Returns its settings, with those that follow from its rows left open to new ones."""
    opened = {"choices": "auto" if task.spec.choices else None, "tokens_to_generate": None}
    return {key: x for key, x in (task.spec.settings() | opened).items() if x is not None}


def _files_of(archive: Archive, split: Split, parent: str) -> list[str]:
    data = archive.provenance.get("model", {}).get("data", {})
    names = [
        *data.get(split, ()),
        *(x for task in archive.tasks.values() for x in getattr(task.tuning, split)),
    ]
    if not data.get(split) and data.get("dataset_root"):
        with suppress(UserError):  # it may be on another's machine
            names += files_in_root(Path(data["dataset_root"]).expanduser(), split)
    return _there(names, parent)


def _there(names: Sequence[str], parent: str) -> list[str]:
    """Returns the files that can be found, and gives a notice of any others."""
    found: list[str] = []
    inputs = list(map(Path, read_origins(archive_path(parent).parent).inputs)) if names else []
    for name in names:
        # A relative name is of the directory that the parent was run in.
        places = [str(x) for x in inputs if not Path(name).is_absolute() and x.match(name)]
        there = [x for x in places or [name] if any(map(Path.exists, matching_files([x])))]
        if not there:
            logger.warning(
                f"{shown_name(name)} is not here, so the parent's rows in it are not scored."
            )
        found += map(lasting_path, there)
    return found
