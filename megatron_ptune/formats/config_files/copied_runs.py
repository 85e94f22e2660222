"""A config in a run's folder goes with that folder, wherever the folder is copied or moved."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from megatron_ptune.config.schema import Config
from megatron_ptune.config.section import Section
from megatron_ptune.formats.config_files.named_files import ROW_KEYS, matching_files
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

SectionT = TypeVar("SectionT", bound=Section)

_FOLDER_KEY, _EXPORT_KEY = "exp_manager.explicit_log_dir", "model.nemo_path"
_WRITTEN_KEYS = ("nemo_path", "index_mapping_dir")
_READ_KEYS = (
    *ROW_KEYS,
    "dataset_root",
    "teacher_prompt_file",
    "metric_function",
    "reward_function",
    "language_model_path",
)


def following_its_folder(config: Config, file: Path, overrides: Sequence[str]) -> Config:
    """Returns the config in `file`, with its run's present folder in place of earlier ones.

    Overrides stand as they are, and so does a folder that the run has never lain in.
    """
    folder = file.expanduser().absolute().parent
    if folder.parent.name == "previous":
        folder = folder.parent.parent
    earlier = [_whole(name) for name in RunFolder(folder).origins().folders]
    earlier = [path for path in earlier if path.resolve() != folder.resolve()]
    if not earlier:
        return config
    move, model = _Move(earlier, folder, overrides), config.model
    tasks = [
        move.applied(task, f"model.task_templates.{number}")
        for number, task in enumerate(model.task_templates)
    ]
    values = {"data": move.applied(model.data, "model.data"), "task_templates": tuple(tasks)}
    config = config.with_values({"model": move.applied(model, "model").with_values(values)})
    if move.is_overridden(_FOLDER_KEY) or _whole(config.run_folder) not in earlier:
        return config
    logger.info(f"this run has come from {config.run_folder}, and now works in {folder}")
    export = None if move.is_overridden(_EXPORT_KEY) else config.model.nemo_path
    is_a_copy = RunFolder(config.run_folder).holds_a_run
    if export and is_a_copy and not _whole(export).is_relative_to(_whole(str(folder))):
        config = config.with_values({_EXPORT_KEY: str(folder / Path(export).name)})
        logger.info(f"{export} is the original's, so the export goes to {config.model.nemo_path}")
    return config.with_values({_FOLDER_KEY: str(folder)})


class _Move:
    """A move from the folders that a run has lain in to the one that it lies in now."""

    def __init__(self, earlier: Sequence[Path], folder: Path, overrides: Sequence[str]) -> None:
        self._earlier, self._folder = earlier, folder
        keys = (override.lstrip("+").partition("=")[0] for override in overrides)
        self._overridden = {key.replace("[", ".").replace("]", "") for key in keys}

    def is_overridden(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{given}.") for given in self._overridden)

    def applied(self, section: SectionT, place: str) -> SectionT:
        values: dict[str, Any] = {}
        for key, value in section:
            is_a_path = key in _READ_KEYS or key in _WRITTEN_KEYS
            if not (is_a_path and value) or self.is_overridden(f"{place}.{key}"):
                continue
            if isinstance(value, str):
                values[key] = self._moved(key, value)
            elif isinstance(value, tuple):
                values[key] = tuple(self._moved(key, name) for name in value)
        return section.with_values(values)

    def _moved(self, key: str, name: str) -> str:
        """Returns the path after the move. An input that was not copied stays the original's."""
        path = _whole(name)
        for earlier in filter(path.is_relative_to, self._earlier):
            moved = str(self._folder / path.relative_to(earlier))
            file = moved.rpartition(":")[0] if key.endswith("_function") else moved
            if key in _WRITTEN_KEYS or _is_there(file):
                return moved
        return name


def _is_there(pattern: str) -> bool:
    return Path(pattern).is_dir() or any(map(Path.exists, matching_files([pattern])))


def _whole(name: str) -> Path:
    # An earlier folder may be gone, or be in the home of a user whom this machine does not know.
    return Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
