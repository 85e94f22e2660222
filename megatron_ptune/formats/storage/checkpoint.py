"""Checkpoints: all that a run needs to go on, and never the backbone. See docs/formats.md."""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.formats.storage.archive import Archive, archive_from_files, archive_to_files
from megatron_ptune.formats.storage.manifest import (
    MANIFEST,
    DamagedError,
    explained_damage,
    sealed,
    verified,
)
from megatron_ptune.formats.storage.migrations import migrated
from megatron_ptune.formats.storage.shards import Shards, decode_arrays, encode_arrays
from megatron_ptune.formats.storage.stored_schema import RunState
from megatron_ptune.utils.atomic import explained_write_errors, sync_folder, write_folder
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.permissions import EVERYONE, Readers
from megatron_ptune.utils.text_files import read_json_object

logger = get_logger(__name__)

# A step is saved a second time when its validation ran only after a resume. For a moment the first
# save is then `step_N.old`.
_NAME = re.compile(r"step_([0-9]+)(\.old)?")


@dataclass(frozen=True)
class Checkpoint:
    """A run at one step: its prompts, parameters, optimizer state and progress."""

    archive: Archive
    """The tasks that are being tuned, with their prompts as they are at this step."""
    state: RunState
    shards: Shards
    """`parameters/NAME` and `optimizer/NAME/KEY`."""
    best_prompts: dict[str, Prompt]


def is_checkpoint(path: Path) -> bool:
    """Returns whether the path is the folder of one of our checkpoints."""
    return (path / MANIFEST).exists()


def write_checkpoint(folder: Path, checkpoint: Checkpoint, readers: Readers = EVERYONE) -> None:
    """Write a checkpoint into a new folder, through to the disk."""
    files = archive_to_files(checkpoint.archive) | checkpoint.shards.to_files()
    files["state.json"] = checkpoint.state.model_dump_json(indent=1).encode()
    for number, task in enumerate(checkpoint.archive.tasks):
        if task in checkpoint.best_prompts:
            files[_best_name(number)] = encode_arrays(checkpoint.best_prompts[task])
    write_folder(folder, sealed("checkpoint", files), readers)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Returns the checkpoint in a folder, from any format version so far."""

    def read(name: str) -> bytes | None:
        try:
            return (folder / name).read_bytes() if (folder / name).is_file() else None
        except OSError as error:
            raise UserError(f"{folder / name} cannot be read: {error.strerror}.") from None

    version, files = verified("checkpoint", folder, read)
    with explained_damage(folder):
        files = migrated("checkpoint", version, files)
        archive = archive_from_files(files)
        state = RunState.model_validate_json(files["state.json"])
        best_prompts = {
            task: decode_arrays(files[_best_name(number)])
            for number, task in enumerate(archive.tasks)
            if _best_name(number) in files
        }
        return Checkpoint(archive, state, Shards.from_files(state.sharding, files), best_prompts)


def _best_name(number: int) -> str:
    return f"best/{number}.safetensors"


class CheckpointStore:
    """A run's `checkpoints/`, whose `step_N` are whole: each gets and loses its name by rename."""

    def __init__(self, path: Path, readers: Readers = EVERYONE) -> None:
        self.path, self._readers = path, readers
        self._scratch = path / ".partial"
        self._damaged: list[Path] = []

    def steps(self) -> list[int]:
        return sorted({step for step, _ in self._folders()})

    def latest_until(self, last_step: int) -> Checkpoint | None:
        """Returns the newest whole checkpoint that is not past a step, if any."""
        for step, folder in self._folders():
            if step <= last_step:
                with suppress(DamagedError):
                    return read_checkpoint(folder)
        return None

    def newest(self) -> Checkpoint | None:
        """Returns the newest whole checkpoint. It reports damaged ones, and changes no file."""
        for _, folder in self._folders():
            try:
                return read_checkpoint(folder)
            except DamagedError as error:
                logger.warning(f"{error} Looking for an earlier checkpoint.")
                self._damaged.append(folder)
        if self._damaged:
            raise UserError(
                f"{self.path} has no whole checkpoint. Restore one from a copy, or add --restart "
                "to set this run aside and begin again."
            )
        return None

    def newest_config(self) -> dict[str, Any]:
        """Returns the config of the run so far, or nothing. `newest` reports any damage."""
        for _, folder in self._folders():
            with suppress(UserError):
                return read_json_object(folder / "provenance.json")
        return {}

    def set_damaged_aside(self) -> None:
        with explained_write_errors(self.path):
            while self._damaged:
                folder = self._damaged.pop()
                names = (folder.with_name(f"damaged_{n}_{folder.name}") for n in count(1))
                folder.rename(next(name for name in names if not name.exists()))

    def remove_partial(self) -> None:
        """Delete what a killed run was saving or deleting."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    def save(self, checkpoint: Checkpoint) -> Path:
        folder = self.path / f"step_{checkpoint.state.progress.step}"
        old = folder.with_suffix(".old")
        with explained_write_errors(folder):
            self.remove_partial()
            try:
                write_checkpoint(self._scratch, checkpoint, self._readers)
                if folder.exists():
                    shutil.rmtree(old, ignore_errors=True)
                    folder.rename(old)
                self._scratch.rename(folder)
                sync_folder(self.path)
            finally:
                self.remove_partial()
            if old.exists():
                self._delete(old)
        return folder

    def keep_only(self, steps: Collection[int]) -> None:
        with explained_write_errors(self.path):
            for step, folder in self._folders():
                if step not in steps:
                    self._delete(folder)

    def _delete(self, folder: Path) -> None:
        shutil.rmtree(folder.rename(self._scratch))

    def _folders(self) -> list[tuple[int, Path]]:
        """Returns each checkpoint's step and folder, the newest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.path.glob("step_*"))
        found = [(int(match[1]), path) for match, path in matches if match]
        return sorted(found, key=lambda item: (-item[0], item[1]))
