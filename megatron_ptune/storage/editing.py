"""Listing, merging and removing the tasks of archives. No prompt changes by a bit."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_ptune.config.data_section import FRAMING_KEYS
from megatron_ptune.storage.archive import Archive, read_archive
from megatron_ptune.utils.errors import UserError, suggest

logger = logging.getLogger(__name__)


def describe_tasks(archive: Archive) -> list[dict[str, Any]]:
    return [
        {
            "task": name,
            "virtual_tokens": task.template.total_virtual_tokens if task.arrays else 0,
            **task.record.model_dump(),
            "template": task.template.summary,
        }
        for name, task in archive.tasks.items()
    ]


def merge_archives(paths: Sequence[str]) -> Archive:
    """The tasks of them all, under the first one's config."""
    archives = [read_archive(path) for path in paths]
    backbone = next((x.backbone for x in archives if x.backbone.fingerprint), archives[0].backbone)
    # Imported prompts have no fingerprint, and are taken to be for the others' weights.
    archives = [
        replace(x, backbone=backbone)
        if not x.backbone.fingerprint and x.backbone.hidden_size == backbone.hidden_size
        else x
        for x in archives
    ]
    first, homes, tasks = _conditions(archives[0]), dict[str, str](), {}
    for path, archive in zip(paths, archives, strict=True):
        if unlike := [name for name, value in _conditions(archive).items() if value != first[name]]:
            raise UserError(
                f"{paths[0]} and {path} differ in {' and '.join(unlike)}, so their prompts cannot "
                "share an archive. Keep them apart, or tune one of them again."
            )
        for key in ("inference", "decoder_seq_length"):
            if getattr(archive.config.model, key) != getattr(archives[0].config.model, key):
                logger.warning(
                    f"The tasks of {path} now use the model.{key} of {paths[0]}, which differs."
                )
        for name, task in archive.tasks.items():
            if name in tasks:
                raise UserError(
                    f"Both {homes[name]} and {path} have the task {name!r}. Take it out of one "
                    "with `ptune prompts remove`."
                )
            tasks[name], homes[name] = task, path
    config = archives[0].config.model_copy(deep=True)
    hearing = sorted({x.config.model.speech_encoder for x in archives if x.has_speech})
    if len(hearing) > 1:
        raise UserError(f"The archives have speech from {' and '.join(hearing)}. Keep them apart.")
    config.model.speech_encoder = next(iter(hearing), config.model.speech_encoder)
    config.model.data.max_seq_length = max(
        a.config.model.data.max_seq_length or 1 for a in archives
    )
    return replace(archives[0], config=config, tasks=tasks)


def without_tasks(archive: Archive, names: Sequence[str]) -> Archive:
    for name in names:
        if name not in archive.tasks:
            raise UserError(f"The archive has no task {name!r}. {suggest(name, archive.tasks)}")
    kept = {name: task for name, task in archive.tasks.items() if name not in names}
    if not kept:
        raise UserError("That would leave the archive with no task. Delete the file instead.")
    return replace(archive, tasks=kept)


def _conditions(archive: Archive) -> dict[str, Any]:
    """What a prompt was tuned under, and means nothing without."""
    data = archive.config.model.data
    return {
        "the backbone's weights": (archive.backbone.fingerprint, archive.backbone.hidden_size),
        "the vocabulary": json.loads(archive.tokenizer)["model"]["vocab"],
        "the special tokens": archive.special_tokens,
    } | {f"model.data.{key}": getattr(data, key) for key in FRAMING_KEYS}
