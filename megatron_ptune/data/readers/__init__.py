"""Reading a data file of any supported format, a row at a time and in bounded memory."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from megatron_ptune.data.readers.delimited import read_delimited
from megatron_ptune.data.readers.entries import Entry, UnreadableError
from megatron_ptune.data.readers.json_rows import read_json_array, read_json_lines
from megatron_ptune.data.readers.parquet import is_parquet, read_parquet
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import TextFile

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".parquet")

_OPENING_SIZE = 4096


def format_suffix(path: str | Path) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def refuse_pipe(path: str) -> None:
    if Path(path).is_fifo() or Path(path).is_char_device():
        raise UserError(f"{path} is read twice, so it cannot be a pipe. Save it to a file.")


def read_entries(
    path: str, names: Collection[str], remark: Callable[[str], None]
) -> Iterator[Entry]:
    """`names` are the fields that are looked for: they tell a table's header from its title.

    `remark` is told, in words that follow the file's name, of anything assumed or passed over.
    """
    refuse_pipe(path)
    suffix = format_suffix(path)
    try:
        if suffix == ".parquet" or is_parquet(path):
            yield from read_parquet(path)
            return
        with TextFile(path, remark) as file:
            opening = file.read(_OPENING_SIZE).lstrip("\ufeff \t\n")
            file.rewind()
            first, second = opening[:1], opening[1:].lstrip()[:1]
            is_json = suffix in _JSON_SUFFIXES or first in ("{", "[", "")
            if suffix in (".csv", ".tsv") or not is_json:
                yield from read_delimited(file, names, remark, tabs_first=suffix != ".csv")
            elif first == "[" and second in ("{", "]", ""):
                yield from read_json_array(file)
            else:
                yield from read_json_lines(file)
    except UnreadableError as error:
        raise UserError(f"{path}, {error}") from None
