"""The files that a parent was tuned and scored on, and what cannot be known without them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.specs.task_request import Split
from megatron_ptune.data.readers.file_names import shown_name
from megatron_ptune.formats.config_files.named_files import matching_files
from megatron_ptune.formats.storage.archive import Archive, StoredTask, archive_path
from megatron_ptune.formats.storage.archive_editing import tasks_of_the_run
from megatron_ptune.formats.storage.origins import read_origins
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES, files_in_root
from megatron_ptune.training.auto.given_data import lasting_path
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

Kind = Split | Literal["held_out_ds", "seen_ds"]


class EarlierFiles:
    """The files that some of a parent's tasks were tuned on, as far as they can be found."""

    def __init__(self, parent: str, archive: Archive, tasks: Sequence[StoredTask]) -> None:
        self._tasks, self._data = tasks, archive.provenance.get("model", {}).get("data", {})
        self._inputs = list(map(Path, read_origins(archive_path(parent).parent).inputs))
        self._found: dict[str, list[str]] = {}
        # An archive has the config of one run, but may have tasks of others.
        self._of_the_run = tasks_of_the_run(archive)
        if not any(task.spec.name in self._of_the_run for task in tasks):
            self._data = {}

    def shared(self, split: Kind) -> list[str]:
        return self._there(self._shared_names(split))

    def own(self, task: StoredTask, splits: Iterable[Split]) -> dict[str, list[str]]:
        found = {str(split): self._there(getattr(task.tuning, split)) for split in splits}
        return {split: names for split, names in found.items() if names}

    def trained_on(self) -> list[str]:
        """Returns the training files whose rows show their task, and those of earlier parents."""
        own = self._tasks[0].tuning.train_ds if len(self._tasks) == 1 else ()
        others = self._there([*own, *self._data.get("parent_ds", ())])
        return list(dict.fromkeys([*self.shared("train_ds"), *others]))

    def seen(self) -> list[str]:
        """Returns the other files that were trained on, of which only the inputs can be read."""
        own = self._there([name for task in self._tasks for name in task.tuning.train_ds])
        others = dict.fromkeys([*self.shared("seen_ds"), *own])
        return [name for name in others if name not in self.trained_on()]

    def scored_on(self) -> list[str]:
        """Returns the files that the tasks, or earlier parents, were validated or tested on."""
        kinds: list[Kind] = ["validation_ds", "test_ds", "held_out_ds"]
        names = [x for task in self._tasks for kind in kinds for x in self._names(task, kind)]
        return list(dict.fromkeys(self._there(names)))

    @property
    def has_all_training_rows(self) -> bool:
        """Whether any row can be told to be new. An imported prompt has no steps of ours."""
        names = [*self._data.get("parent_ds", ()), *self._data.get("seen_ds", ())]
        earlier = (self._there([name]) for name in names)
        trained = (task for task in self._tasks if task.tuning.step)
        return all(earlier) and all(self._has_all(task, "train_ds") for task in trained)

    def check_held_out_is_known(self, given: DataConfig) -> None:
        """Raises UserError if no file and no rule tells the rows that a task was scored on."""
        for task in self._tasks:
            for split in self._splits_that_tell(task):
                key = "parent_ds" if split == "train_ds" else "held_out_ds"
                if not (getattr(given, key) or self._has_all(task, split)):
                    raise UserError(
                        f"The files that tell which rows {task.spec.name!r} held out are not here, "
                        f"so those rows could be trained on. Name its {split} files in "
                        f"model.data.{key}, or if your rows are all new, add "
                        "model.data.keep_held_out=false."
                    )

    def _splits_that_tell(self, task: StoredTask) -> list[Kind]:
        if task.tuning.scored_files is not None:
            return list(task.tuning.scored_files)
        # An earlier release stored neither that, nor the bound of a held-out share.
        scored: list[Kind] = ["validation_ds", "test_ds"]
        splits = [split for split in scored if self._names(task, split)]
        if task.tuning.validation and "validation_ds" not in splits:
            splits.append("train_ds" if self._data.get("validation_share") else "validation_ds")
        return splits

    def _has_all(self, task: StoredTask, split: Kind) -> bool:
        names = self._names(task, split)
        return bool(names) and all(self._there([name]) for name in names)

    def _names(self, task: StoredTask, split: Kind) -> list[str]:
        shared = self._shared_names(split) if task.spec.name in self._of_the_run else []
        return [*shared, *getattr(task.tuning, split, ())]

    def _shared_names(self, split: Kind) -> list[str]:
        names, root = self._data.get(split) or [], self._data.get("dataset_root")
        for own in (x for x in SPLIT_NAMES if x == split and root and not names):
            with suppress(UserError):  # it may be on another's machine
                names = files_in_root(Path(root).expanduser(), own)
        return names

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
