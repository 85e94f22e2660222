"""The config of `--from`: a stored task with its method and settings, on new rows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import BACKBONE_KEY, load_settings
from megatron_ptune.data.readers.file_names import shown_name
from megatron_ptune.formats.config_files.lasting_settings import lasting_settings
from megatron_ptune.formats.config_files.named_files import matching_files
from megatron_ptune.formats.importing import read_any_archive
from megatron_ptune.formats.storage.archive import Archive, StoredTask, archive_path
from megatron_ptune.formats.storage.archive_editing import tasks_of_the_run
from megatron_ptune.formats.storage.origins import read_origins
from megatron_ptune.model.methods.lora import Lora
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
from megatron_ptune.utils.errors import UserError, first_few, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_STYLES = {None: "no-prompts", "input": "prompt-tuning", "layers": "deep-prompt-tuning"}


def continuing_config(
    parent: str, data: Any, overrides: Sequence[str], output: Path | None
) -> ChosenConfig:
    """Returns the config that goes on tuning a run's or an archive's tasks, with `overrides`."""
    archive = read_any_archive(parent, [x for x in overrides if x.startswith(BACKBONE_KEY)])
    settings = lasting_settings(archive.provenance)
    model = settings.setdefault("model", {})
    model["restore_path"] = lasting_path(parent)
    general = [x for x in overrides if not x.lstrip("+").startswith("model.task_templates")]
    given = load_settings(Config, as_literal(settings), general)
    files = (
        {} if data is None else files_by_split(data, output / "data" if output else cache_folder())
    )
    survey = survey_files(given, files["train_ds"]) if files else None
    named = tasks_of_the_run(archive) if survey is None else task_names(survey)
    tasks = _tasks_with_rows(archive, given.model.new_tasks or named)

    earlier = _EarlierFiles(parent, archive, tasks)
    # A task with a private text is left to the archive, which keeps it from task.yaml.
    listed = [x for x in tasks if not OBJECTIVES[x.spec.objective].private_options]
    own_splits = [x for x in SPLIT_NAMES if x != "train_ds" or survey is None]
    templates = [_template(x) | earlier.own(x, own_splits) for x in listed]
    rows: dict[str, Any] = {"keep_held_out": True, "parent_ds": earlier.trained_on()}
    rows["train_ds"] = sources = files.get("train_ds") or earlier.shared("train_ds")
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

    if all(task.tuning.has_default_rates for task in tasks):  # which the new run may then correct
        model["optim"] = {k: x for k, x in model.get("optim", {}).items() if not k.endswith("lr")}
    model |= _method(tasks[0], model) | {"task_templates": templates}
    model["data"] = model.get("data", {}) | {key: x for key, x in rows.items() if x}
    model["new_tasks"] = [task.spec.name for task in tasks]
    length = default_length(given, None if survey is None else survey.rows)
    settings |= {"name": tasks[0].spec.name, "trainer": settings.get("trainer", {}) | length}
    config = load_settings(Config, as_literal(settings), overrides)
    folder = {"exp_manager.explicit_log_dir": lasting_path(config.run_folder)}
    written = config.with_values(folder).model_dump(mode="json", exclude_unset=True)
    on = first_few(list(map(shown_name, sources))) or "questions about its text"
    return ChosenConfig(written, f"continuing {first_few(model['new_tasks'])} of {parent}, on {on}")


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


class _EarlierFiles:
    """The files that some of a parent's tasks were tuned on, as far as they can be found."""

    def __init__(self, parent: str, archive: Archive, tasks: Sequence[StoredTask]) -> None:
        self._tasks, self._data = tasks, archive.provenance.get("model", {}).get("data", {})
        self._inputs = list(map(Path, read_origins(archive_path(parent).parent).inputs))
        self._found: dict[str, list[str]] = {}
        # An archive has the config of one run, but may have tasks of others.
        known = tasks_of_the_run(archive) if self._data else []
        if unknown := [x.spec.name for x in tasks if x.spec.name not in known]:
            self._data = {} if len(unknown) == len(tasks) else self._data
            logger.warning(
                f"{parent} does not name the files that {first_few(unknown)} shared with its run. "
                "Give any validation or test file with --data, or its rows may be trained on."
            )

    def shared(self, split: Split) -> list[str]:
        names, root = self._data.get(split) or [], self._data.get("dataset_root")
        with suppress(UserError):  # it may be on another's machine
            names = files_in_root(Path(root).expanduser(), split) if root and not names else names
        return self._there(names)

    def own(self, task: StoredTask, splits: Iterable[Split]) -> dict[str, list[str]]:
        found = {str(split): self._there(getattr(task.tuning, split)) for split in splits}
        return {split: names for split, names in found.items() if names}

    def trained_on(self) -> list[str]:
        """Returns the training files whose rows show their task, and those of earlier parents."""
        own = self._tasks[0].tuning.train_ds if len(self._tasks) == 1 else ()
        others = self._there([*own, *self._data.get("parent_ds", ())])
        return list(dict.fromkeys([*self.shared("train_ds"), *others]))

    def _there(self, names: Sequence[str]) -> list[str]:
        for name in (x for x in names if x not in self._found):
            # A relative name is of the directory that the parent was run in.
            places = [
                str(x) for x in self._inputs if not Path(name).is_absolute() and x.match(name)
            ]
            there = [x for x in places or [name] if any(map(Path.exists, matching_files([x])))]
            if not there:
                logger.warning(f"{shown_name(name)} is not here, so its rows are left out.")
            self._found[name] = list(map(lasting_path, there))
        return [path for name in names for path in self._found[name]]
