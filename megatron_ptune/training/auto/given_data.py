"""What `--data` names: rows, files, or folders or a mapping of splits."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ptune.config.specs.task_request import Split
from megatron_ptune.data.file_sources import FileSource, saved_splits
from megatron_ptune.data.hub_datasets import HubDataset
from megatron_ptune.data.readers import RARER_SUFFIXES, SUFFIXES
from megatron_ptune.data.readers.arrow_tables import read_features
from megatron_ptune.data.readers.file_names import format_suffix, split_part
from megatron_ptune.data.spool import spooled
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES
from megatron_ptune.utils.call_arguments import as_paths
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.hub import hub_name
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_SUFFIXES = (*SUFFIXES, *RARER_SUFFIXES, ".txt")
_USUAL_NAMES = {name: names[0] for names in SPLIT_NAMES.values() for name in names}


def files_by_split(data: Any, spool: Path) -> dict[Split, list[str]]:
    """Returns each split's files by their whole paths. Rows are written to files in `spool`."""
    parts = data if isinstance(data, Mapping) else _parts(data)
    files, unused = {}, list(map(str, parts))
    for split, names in SPLIT_NAMES.items():
        found = [x for x in unused if x in names] or [x for x in unused if _first_word(x) in names]
        if len(found) == 1:
            paths = as_paths("data", spooled(_first_word(found[0]), parts[found[0]], spool))
            files[split] = list(map(lasting_path, paths))
            unused.remove(found[0])
    if not files.get("train_ds"):
        fix = f"Give one of its splits: {', '.join(unused)}" if unused else "Give some"
        raise UserError(f"data has no training rows, or several splits of them. {fix}.")
    if unused:
        logger.warning(
            f"Not used: {', '.join(unused)}. Name one in model.data.validation_ds or test_ds."
        )
    return files


def lasting_path(path: str) -> str:
    """Returns a path that holds from any directory."""
    name = hub_name(path)
    return str(Path(path).expanduser().absolute()) if name is None else f"hf://{name}"


def features_of(data: Any, file: str) -> Mapping[str, Any]:
    """Returns what `datasets` knows of the columns, such as the names of their classes."""
    training: Any = data.get("train") if isinstance(data, Mapping) else data
    if hasattr(type(training), "features"):  # and no DataFrame's column of that name
        return {} if training.features is None else dict(training.features.to_dict())
    path = FileSource(file).paths()[0]
    return read_features(path) if format_suffix(path) in (".parquet", ".arrow") else {}


def _parts(data: Any) -> dict[str, Any]:
    """Returns the data by the names of its splits, which folders and the names of files give."""
    given = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(path, str | Path) for path in given):
        return {"train": data}
    paths = list(dict.fromkeys(as_paths("data", given)))
    if len(paths) == 1:
        return _parts_of_a_folder(paths[0]) or {"train": paths}
    parts: dict[str, list[str]] = {}
    for path in paths:
        own = _parts_of_a_folder(path) or {_split_of_a_file(path, paths): [path]}
        for name, files in own.items():
            parts.setdefault(_USUAL_NAMES.get(name, name), []).extend(files)
    return parts


def _split_of_a_file(path: str, given: list[str]) -> str:
    """Returns `test` for test.csv, and for sms_test.csv if it is given beside sms_train.csv.

    A longer name says too little alone: dev_tickets.csv may stand beside sales_tickets.csv.
    """
    words = _words_of_a_file(path)
    splits = [word for word in words if word in _USUAL_NAMES]
    has_training = any(_USUAL_NAMES.get(x) == "train" for y in given for x in _words_of_a_file(y))
    return splits[-1] if splits and (has_training or len(words) == 1) else "train"


def _words_of_a_file(path: str) -> list[str]:
    """Returns the words of its name, or of the sheet or key that follows a #."""
    file, part = split_part(path)
    name = part or Path(Path(file).name.removesuffix(".gz")).stem
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _parts_of_a_folder(given: str) -> dict[str, list[str]]:
    """Returns a folder's files by how their names start, as in train-00000-of-00002.parquet."""
    if (hub := HubDataset.named(given)) is not None:
        return {} if hub.split else {name: [f"{given}#{name}"] for name in hub.splits()}
    if not (folder := Path(given).expanduser()).is_dir():
        return {}
    parts = {name: [str(folder / name)] for name in saved_splits(folder)}
    for path in sorted(folder.iterdir()):
        name = re.split("[-.]", path.name.lower())[0]
        if _first_word(name) in _USUAL_NAMES and format_suffix(path) in _SUFFIXES:
            parts.setdefault(name, []).append(str(path))
    for name, paths in parts.items():
        if len(set(map(format_suffix, paths))) > 1:
            raise UserError(f"{folder} has {name} rows in several formats. Name one file.")
    return parts


def _first_word(split: str) -> str:
    return split.partition("_")[0]
