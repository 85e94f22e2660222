"""The files that a name, a pattern or a folder saved by `datasets` stands for."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_ptune.config.specs.external import AttachmentFinder
from megatron_ptune.data.hub_datasets import HubDataset
from megatron_ptune.data.readers.file_names import split_part
from megatron_ptune.data.speech import attachment_finder
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import read_json_object

_TABLE, _SPLITS = "state.json", "dataset_dict.json"


@dataclass(frozen=True)
class FileSource:
    """One entry of a list of data files: a name or a pattern, and how to read it."""

    pattern: str
    task: str | None = None
    """The task of all its rows, if that is known."""
    shards: Sequence[str] = ()
    """The tars that hold the recordings that its rows name, if they are not loose files."""
    columns: Sequence[str] = ()
    """Those of its tables that have no header."""
    encoding: str | None = None
    """That of its text files which are not Unicode. By default it is detected."""

    def finder(self, path: str) -> AttachmentFinder:
        """Returns the finder of the attachments that one of its files names."""
        return attachment_finder(Path(path).parent, self.shards)

    def paths(self) -> list[str]:
        if (hub := HubDataset.named(self.pattern)) is not None:
            return hub.files()
        # A file may have brackets in its name.
        path = str(Path(self.pattern).expanduser()) if self.pattern[:1] == "~" else self.pattern
        if os.path.lexists(split_part(path)[0]) or not glob.has_magic(path):
            if Path(path).is_dir():
                if files := _saved_files(Path(path)):
                    return files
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


def saved_splits(folder: Path) -> list[str]:
    """Returns the names of the splits that `datasets` has saved in a folder."""
    if not (folder / _SPLITS).is_file():
        return []
    return list(map(str, read_json_object(folder / _SPLITS).get("splits", [])))


def _saved_files(folder: Path) -> list[str]:
    """Returns the files that `datasets` has saved in a folder, if any, in order."""
    splits = saved_splits(folder)
    if len(splits) > 1:
        raise UserError(
            f"{folder} has the splits {', '.join(splits)}. Name one, as in {folder / splits[0]}, "
            "or give the folder as model.data.dataset_root."
        )
    folder = folder.joinpath(*splits)
    if not (folder / _TABLE).is_file():
        return []
    listed = read_json_object(folder / _TABLE).get("_data_files", [])
    return [str(folder / file["filename"]) for file in listed]
