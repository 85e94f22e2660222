"""A run's folder: its lock, its files, and who may read them."""

import fcntl
import json
import os
import shutil
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

from megatron_ptune.config.yaml_io import to_yaml
from megatron_ptune.data.records import to_json
from megatron_ptune.formats.storage.archive import ARCHIVE_NAME
from megatron_ptune.formats.storage.checkpoint import CheckpointStore
from megatron_ptune.formats.storage.manifest import explained_damage
from megatron_ptune.formats.storage.origins import ORIGINS_NAME, Origins, read_origins
from megatron_ptune.formats.storage.private_texts import TEXT_FILES
from megatron_ptune.formats.storage.stored_schema import Progress, SweepRecord
from megatron_ptune.utils.atomic import (
    atomic_write,
    explained_write_errors,
    remove_abandoned,
    write_atomically,
)
from megatron_ptune.utils.cache import entry_pattern
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.permissions import EVERYONE, Readers
from megatron_ptune.utils.text_files import with_nulls

logger = get_logger(__name__)

Status = Literal["running", "finished", "interrupted", "failed"]

_TASK_OPENING = b"# Chosen for "
_CONFIG_HEADER = (
    b"# Written by megatron-ptune: every setting of this run, with the defaults filled in.\n"
)
_SHORT_REASON = 300  # characters, which fit a block of 4 kB however they are escaped
_TASK_CONFIGS = ("task.yaml", "task-[0-9]*.yaml")
_QUESTIONS = f"questions-{'[0-9a-f]' * 8}.jsonl"
_QUOTING_FILES = (
    "checkpoints/step_[0-9]*",
    "checkpoints/damaged_[0-9]*",
    "candidates/[0-9]*",
    "config.yaml",
    f"data/{entry_pattern('rows')}",
    "origins.json",
    _QUESTIONS,
    "report.html",
    "standings.json",
    "sweep.json",
    "teacher_answers.jsonl",
    "test.json",
    TEXT_FILES,
)
_OTHER_FILES = (
    ".lock",
    "checkpoints",
    "metrics.jsonl",
    "mlflow_run_id",
    "previous",
    "status.json",
    "tensorboard",
    "wandb",
    ARCHIVE_NAME,
)


class FolderTakenError(UserError):
    """The folder is another run's, and is left exactly as it was."""


class RunFolder:
    """The folder of one run. `readers` are those who may read the files that quote its data."""

    def __init__(self, path: str | Path, readers: Readers = EVERYONE) -> None:
        self.path, self.readers = Path(path).expanduser(), readers
        self._name = str(path)
        self.archive = self.path / ARCHIVE_NAME
        self.checkpoints = CheckpointStore(self.path / "checkpoints", readers)
        self.tensorboard, self.wandb = self.path / "tensorboard", self.path / "wandb"
        self.wandb_id = self.wandb / "run_id"
        self.mlflow_id = self.path / "mlflow_run_id"
        self._sweep, self._candidates = self.path / "sweep.json", self.path / "candidates"
        self.written_answers = self.path / "teacher_answers.jsonl"
        self._report = self.path / "report.html"
        self._config = self.path / "config.yaml"
        self._metrics = self.path / "metrics.jsonl"
        self._test = self.path / "test.json"
        self._standings = self.path / "standings.json"
        self._status = self.path / "status.json"
        self._origins = self.path / ORIGINS_NAME

    @property
    def holds_a_run(self) -> bool:
        signs = self.archive, self.checkpoints.path, self._metrics, self._sweep
        return any(map(os.path.exists, signs))

    def owns(self, path: Path) -> bool:
        """Whether a path within this folder is one that a run has here, or will have."""
        relative = path.relative_to(self.path)
        patterns = (*_TASK_CONFIGS, *_QUOTING_FILES, *_OTHER_FILES)
        names = map(str, (relative, *relative.parents))
        return any(fnmatchcase(name, x) for name in names for x in patterns) and self._is_a_run

    def origins(self) -> Origins:
        return read_origins(self.path) if self._is_a_run else Origins()

    def record_origins(self, inputs: Iterable[Path]) -> None:
        """Note where the run lies and what it reads. A copy then parts from its original."""
        earlier, here = self.origins().folders, (self._name, str(self.path.absolute()))
        latest = RunFolder(earlier[-1]) if earlier else self
        if latest.holds_a_run and not latest.path.samefile(self.path):
            self.wandb_id.unlink(missing_ok=True)
            self.mlflow_id.unlink(missing_ok=True)
        folders = dict.fromkeys([*(x for x in earlier if x not in here), *here])
        origins = Origins(folders=tuple(folders), inputs=tuple(dict.fromkeys(map(str, inputs))))
        self.write(self._origins, origins.as_file())

    def leave_task_config(self, content: bytes, inputs: Iterable[Path]) -> Path:
        """Write `task.yaml`. One that is there may have been edited, and is never replaced."""
        paths = (self.path / ("task.yaml" if n == 1 else f"task-{n}.yaml") for n in count(1))
        with explained_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            path = next(x for x in paths if not x.exists() or x.read_bytes() == content)
            origins = self.origins()
            is_a_users_file = self._origins.exists() and not origins.folders
            if str(self.path.absolute()) not in origins.folders and not is_a_users_file:
                self.record_origins([*map(Path, origins.inputs), *inputs])
        self.write(path, content)
        return path

    def tidy(self) -> None:
        """Delete what killed starts have left, and close what is more readable than the data."""
        self.checkpoints.remove_partial()
        for folder in (self.path, self.path / "data"):
            remove_abandoned(folder)
        for pattern in _QUOTING_FILES:
            for path in (*self.path.glob(pattern), *self.path.glob(f"previous/*/{pattern}")):
                self.readers.restrict_tree(path)
        for path in chain.from_iterable(map(self.path.glob, _TASK_CONFIGS)):
            with suppress(OSError):
                if _starts_with(path, _TASK_OPENING):  # or else it is the user's own
                    self.readers.restrict(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock when its holder ends, however it ends."""
        with explained_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+b", buffering=0)
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.pread(lock.fileno(), 200, 0).decode(errors="replace")
                raise FolderTakenError(
                    f"{self.path} is in use by another run ({holder}). Wait for it to end, or set "
                    "exp_manager.explicit_log_dir to another folder."
                ) from None
            except OSError as error:
                logger.warning(
                    f"{self.path} cannot be locked ({error.strerror}). Start only one run in it."
                )
            with suppress(OSError):  # the lock holds on a full disk too
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            with explained_write_errors(self.path):
                self._check_files_are_ours()
            yield

    def check_room(self, needed_bytes: int) -> None:
        free = shutil.disk_usage(self.path).free
        if free < needed_bytes:
            raise UserError(
                f"{self.path} has {free / 2**20:,.1f} MiB free, and the checkpoints and archive "
                f"need about {needed_bytes / 2**20:,.1f}. Free some space or choose another folder."
            )

    def set_run_aside(self) -> Path:
        targets = (self.path / "previous" / str(number) for number in count(1))
        target = next(path for path in targets if not path.exists())
        ours = (
            self.checkpoints.path,
            self.archive,
            self.tensorboard,
            self.wandb,
            self.mlflow_id,
            self._sweep,
            *([self._candidates] if self._sweep.exists() else []),
            self.written_answers,
            self._report,
            self._test,
            self._standings,
            self._metrics,
            self._config,
            self._status,
            self._origins,
            *self.path.glob(TEXT_FILES),
        )
        origins = self.origins()  # task.yaml stays, and may name any earlier folder
        with explained_write_errors(target):
            target.mkdir(parents=True)
            for path in filter(Path.exists, ours):
                path.rename(target / path.name)
        self.write(self._origins, origins.as_file())
        return target

    def read_sweep(self) -> SweepRecord | None:
        if not self._sweep.exists():
            return None
        with explained_damage(self._sweep):
            return SweepRecord.model_validate_json(self._sweep.read_bytes())

    def write_sweep(self, sweep: SweepRecord) -> None:
        if self._candidates.exists() and not self._sweep.exists():
            raise FolderTakenError(
                f"The sweep would write into {self._candidates}, which it did not make. Choose a "
                "folder of the run's own."
            )
        self.write(self._sweep, sweep.model_dump_json().encode())

    def candidate(self, number: int) -> "RunFolder":
        """Returns the folder in which one of a sweep's runs has its checkpoints and metrics."""
        return RunFolder(self._candidates / str(number), self.readers)

    def adopt(self, number: int) -> None:
        """Take over a candidate's state, and delete the others'. A second call does no harm."""
        winner = self.candidate(number)
        with explained_write_errors(self.path):
            for path in filter(Path.exists, (winner._metrics, winner.checkpoints.path)):
                path.rename(self.path / path.name)
            shutil.rmtree(self._candidates, ignore_errors=True)

    def write(self, path: Path, content: bytes) -> None:
        """Write a file that may quote the data."""
        write_atomically(path, content, self.readers)

    def write_config(self, config: Mapping[str, Any]) -> None:
        self.write(self._config, _CONFIG_HEADER + to_yaml(config).encode())

    def write_status(self, status: Status, reason: str, step: int) -> None:
        readers = self.readers if status == "failed" else EVERYONE  # its reason may quote a row
        write_atomically(self._status, _status_line(status, reason, step), readers)

    def write_last_status(self, status: Status, reason: str, step: int) -> None:
        """Record why a run ends early. It raises nothing, which would hide the reason."""
        try:
            self.write_status(status, reason, step)
        except UserError:
            # A full disk has no room for a new file, but the old one has a block already.
            with suppress(OSError), self._status.open("r+b") as file:
                self.readers.restrict(self._status)
                file.write(_status_line(status, reason[:_SHORT_REASON], step))
                file.truncate()

    def correct_status(self, status: Status, reason: str) -> None:
        """After an end that no rank could record, keep a script from waiting or requeueing."""
        with suppress(UserError, OSError, ValueError, KeyError):
            last = json.loads(self._status.read_bytes())
            if last["status"] == "running" or (last["status"], status) == ("interrupted", "failed"):
                with self.locked():
                    self.write_last_status(status, reason, last["step"])

    def write_scores(self, test: dict[str, Any] | None, standings: list[dict[str, Any]]) -> None:
        for path, scores in ((self._test, test), (self._standings, {"standings": standings})):
            if scores is not None:
                self.write(path, json.dumps(with_nulls(scores), indent=1).encode() + b"\n")

    def questions(self, key: str) -> Path:
        """Returns the path of the questions written for a key, which outlast a restart."""
        return self.path / f"questions-{key[:8]}.jsonl"

    def all_questions(self) -> list[Path]:
        """Returns the paths of the questions written for any key, the newest first."""
        return sorted(self.path.glob(_QUESTIONS), key=lambda x: x.stat().st_mtime, reverse=True)

    def write_rows(self, path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        with atomic_write(path, self.readers) as file:
            file.writelines(f"{to_json(row)}\n".encode(errors="backslashreplace") for row in rows)

    def write_report(self, page: bytes) -> None:
        self.write(self._report, page)

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = []
        content = self._metrics.read_bytes() if self._metrics.exists() else b""
        for text in content.splitlines():
            with suppress(ValueError):  # cut short by the end of an earlier attempt
                lines.append(json.loads(text))
        return lines

    def log(self, line: Mapping[str, Any]) -> None:
        with explained_write_errors(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(with_nulls(dict(line))) + "\n")

    def sync_metrics(self) -> None:
        """Flush the metrics to disk, so that they are as safe as the next checkpoint."""
        with explained_write_errors(self._metrics), self._metrics.open("a") as file:
            os.fsync(file.fileno())

    def rewind(self, progress: Progress) -> None:
        """Drop what is left of work beyond a checkpoint, since it is about to be done again."""
        self.checkpoints.set_damaged_aside()
        trained = range(progress.step + 1)
        kept = (
            f"{json.dumps(line)}\n"
            for line in self.read_metrics()
            if line["step"] in (progress.validations if "val_rows" in line else trained)
        )
        write_atomically(self._metrics, "".join(kept).encode())

    @property
    def _is_a_run(self) -> bool:
        """Whether a run has ever started here. A folder that only holds an archive is none."""
        for path in (self._origins, self._config, self._status):
            with suppress(OSError):
                if _starts_with(path, self._openings[path]):
                    return True
        return False

    @property
    def _openings(self) -> dict[Path, bytes]:
        """How the files start whose names a user might have taken too."""
        return {
            self._origins: b'{\n "folders": ',
            self._config: _CONFIG_HEADER,
            self._status: b'{"status": "',
            self._report: b"<!DOCTYPE html>\n<!-- Written by megatron-ptune.",
            self.written_answers: b'{"written_by": ',
            self._test: b'{\n "rows": ',
            self._standings: b'{\n "standings": ',
            self._sweep: b'{"varied":',
        }

    def _check_files_are_ours(self) -> None:
        for path, opening in self._openings.items():
            if path.exists() and not _starts_with(path, opening):
                raise FolderTakenError(
                    f"The run would replace {path}, which it did not write. Set "
                    "exp_manager.explicit_log_dir to a folder of the run's own."
                )


def _starts_with(path: Path, opening: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def _status_line(status: Status, reason: str, step: int) -> bytes:
    return json.dumps({"status": status, "reason": reason, "step": step}).encode() + b"\n"
