"""The user's files that a config names. Each function takes its `model`, which may lack any key."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.question_rows import REWARD_FUNCTION
from megatron_ptune.data.readers.file_names import split_part
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.user_functions import function_file

ROW_KEYS = (
    *SPLIT_NAMES,
    "parent_ds",
    "held_out_ds",
    "seen_ds",
    "train_manifest",
    "validation_manifest",
    "test_manifest",
    "train_audio_path",
    "validation_audio_path",
    "test_audio_path",
)
"""The keys of `model.data` that list files. A task has the first three too."""

# A run reports these when it reads its rows. An archive's files may be on another's machine.
_UNREACHABLE = (UserError, OSError, RuntimeError, ValueError)


def quoted_files(model: Mapping[str, Any]) -> list[Path]:
    """Returns the files whose text a run may quote: its rows, and its teachers' texts."""
    data, tasks = model.get("data") or {}, model.get("task_templates") or ()
    patterns = [x for section in (data, *tasks) for key in ROW_KEYS for x in section.get(key) or ()]
    if root := data.get("dataset_root"):
        stems = {name for names in SPLIT_NAMES.values() for name in names}
        with suppress(*_UNREACHABLE):
            found = Path(root).expanduser().iterdir()
            patterns += [str(x) for x in found if x.name.lower().partition(".")[0] in stems]
    texts = whole_paths(task.get("teacher_prompt_file") for task in tasks)
    return [*matching_files(patterns), *texts]


def function_files(model: Mapping[str, Any]) -> list[Path]:
    """Returns the files of the metric's function and the rewards'."""
    rewards = (task.get(REWARD_FUNCTION) for task in model.get("task_templates") or ())
    return whole_paths(map(function_file, [model.get("metric_function"), *rewards]))


def matching_files(patterns: Iterable[str]) -> Iterator[Path]:
    """Yields the files that the patterns match, passing over any that cannot be reached."""
    for pattern in patterns:
        with suppress(*_UNREACHABLE):
            yield from whole_paths(split_part(name)[0] for name in FileSource(pattern).paths())


def whole_paths(names: Iterable[str | None]) -> list[Path]:
    """Returns the absolute path of each name that is not empty."""
    return [Path(os.path.expanduser(x)).absolute() for x in names if x]  # noqa: PTH111 (never raises)
