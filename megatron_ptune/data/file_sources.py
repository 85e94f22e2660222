"""Which files make up the training, validation and test rows."""

import glob
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.readers import SUFFIXES, format_suffix
from megatron_ptune.utils.errors import UserError, counted

logger = logging.getLogger(__name__)

Split = Literal["train_ds", "validation_ds", "test_ds"]

_STEMS: dict[Split, str] = {
    "train_ds": "training",
    "validation_ds": "validation",
    "test_ds": "test",
}


@dataclass(frozen=True)
class FileSource:
    """One entry of a list of files."""

    pattern: str
    task: str | None = None
    """The task of all its rows, if that is known."""
    shards: Sequence[str] = ()
    """The tars that hold the recordings that its rows name, if they are not loose files."""

    def paths(self) -> list[str]:
        # A file may have brackets in its name.
        path = str(Path(self.pattern).expanduser()) if self.pattern[:1] == "~" else self.pattern
        if os.path.lexists(path) or not glob.has_magic(path):
            if Path(path).is_dir():
                raise UserError(
                    f"{path} is a folder. Name its files, as in {Path(path, '*.jsonl')}, or give "
                    "it as model.data.dataset_root."
                )
            return [path]
        found = glob.glob(path, recursive=True)  # noqa: PTH207 (pathlib takes no absolute pattern)
        if files := sorted(name for name in found if not Path(name).is_dir()):
            return files
        place = "" if Path(path).is_absolute() else f" in {Path.cwd()}"
        raise UserError(f"{self.pattern} matches no file{place}. Check the pattern.")


def split_sources(model: ModelConfig, split: Split) -> list[FileSource]:
    """Those of `model.data`, then each new task's own."""
    data, prefix = model.data, split.removesuffix("_ds")
    shared = getattr(data, split) or getattr(data, f"{prefix}_manifest") or _in_root(model, split)
    shards = getattr(data, f"{prefix}_audio_path")
    own = [
        FileSource(path, t.taskname, shards)
        for t in model.new_templates
        for path in getattr(t, split)
    ]
    return [*(FileSource(path, None, shards) for path in shared), *own]


def check_weights(model: ModelConfig, sources: list[FileSource]) -> None:
    given = len(model.data.train_weights)
    if given not in (0, len(sources)):
        raise UserError(
            f"model.data.train_weights has {counted(given, 'value')}. Give one for each entry of "
            f"train_ds, in this order: {', '.join(source.pattern for source in sources)}."
        )


def _in_root(model: ModelConfig, split: Split) -> list[str]:
    if model.data.dataset_root is None:
        return []
    root, stem = Path(model.data.dataset_root).expanduser(), _STEMS[split]
    try:
        files = sorted(path for path in root.iterdir() if format_suffix(path) in SUFFIXES)
    except OSError as error:
        raise UserError(
            f"model.data.dataset_root: {root}: {error.strerror}. Name a folder that holds "
            "training.jsonl."
        ) from None

    def stem_of(path: Path) -> str:
        return path.name.lower().removesuffix(".gz").removesuffix(format_suffix(path))

    found = [path for path in files if stem_of(path) == stem]
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise UserError(f"model.data.dataset_root has {names}. Name one in model.data.{split}.")
    others = ", ".join(path.name for path in files if stem_of(path) not in _STEMS.values())
    if not found and others:
        logger.warning(
            f"{root} has no {stem}.jsonl. To use one of {others}, set model.data.{split}."
        )
    return [str(path) for path in found]
