"""Objectives' private texts lie in files beside an archive, which names each by its digest."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ptune.formats.storage.archive import Archive, StoredTask, archive_path
from megatron_ptune.tasks.objective import OBJECTIVES, private_keys

_DIGEST_LENGTH = 16

TEXT_FILES = f"teacher-{'[0-9a-f]' * _DIGEST_LENGTH}.txt"
"""A pattern for their names, which are part of the stored format."""


def text_of(task: StoredTask) -> str | None:
    """Returns a task's private text, if it has one and that is at hand."""
    key = _key(task)
    return None if key is None else task.spec.options[key]


def split_off_texts(archive: Archive) -> tuple[Archive, dict[str, bytes]]:
    """Returns the archive without its private texts, and the files that hold them."""
    tasks, files = dict(archive.tasks), {}
    for name, task in archive.tasks.items():
        if text := text_of(task):
            digest = _digest(text.encode())
            files[_file_name(digest)] = text.encode()
            tuning = task.tuning.model_copy(update={"teacher_digest": digest})
            tasks[name] = replace(_with_text(task, None), tuning=tuning)
    return replace(archive, tasks=tasks, provenance=without_texts(archive.provenance)), files


def without_texts(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a resolved config without any objective's private text."""
    tasks = config["model"]["task_templates"]
    templates = [task | dict.fromkeys(task.keys() & private_keys()) for task in tasks]
    return {**config, "model": config["model"] | {"task_templates": templates}}


def with_texts(archive: Archive, path: Path) -> Archive:
    """Returns the archive at `path`, with the private texts that can be read beside it."""
    tasks = dict(archive.tasks)
    for name, task in archive.tasks.items():
        if not text_of(task) and (file := _find(task, path)):
            tasks[name] = _with_text(task, file.read_bytes().decode())
    return replace(archive, tasks=tasks)


def text_sources(archive: Archive, path: Path) -> list[Path]:
    """Returns the files that the texts of the archive at `path` have come from."""
    return [_find(x, path) or archive_path(path) for x in archive.tasks.values() if text_of(x)]


def _find(task: StoredTask, path: Path) -> Path | None:
    digest, file = task.tuning.teacher_digest, archive_path(path)
    if digest is None or _key(task) is None:
        return None
    for folder in (file.parent, file.resolve().parent):
        with suppress(OSError, ValueError):
            candidate = folder / _file_name(digest)
            if candidate.is_file() and _digest(candidate.read_bytes()) == digest:
                return candidate
    return None


def _with_text(task: StoredTask, text: str | None) -> StoredTask:
    options = {**task.spec.options, str(_key(task)): text}
    return replace(task, spec=replace(task.spec, options=options))


def _key(task: StoredTask) -> str | None:
    return OBJECTIVES[task.spec.objective].private_option


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _file_name(digest: str) -> str:
    return f"teacher-{digest}.txt"
