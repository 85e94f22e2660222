"""A row and its answer as a line of text, of JSON Lines, or of a table."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.data.records import Fields, Record, to_json

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ALWAYS_ADDED = {"prediction", "finish_reason"}
_ADDED_IF_ANY = ("probabilities", "embedding", "entities", "reasoning", "tool_calls")
ADDED = ALWAYS_ADDED | {*_ADDED_IF_ANY, "tokens", "logprobs", "truncated"}

_UNICODE_LINE_ENDS = re.compile("[\x85\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")


def added_fields(generation: Generation) -> Fields:
    """Returns the fields that `predict` adds to a row."""
    added: Fields = {"prediction": generation.text, "finish_reason": generation.finish_reason}
    for name in _ADDED_IF_ANY:
        if getattr(generation, name) is not None:
            added[name] = getattr(generation, name)
    if generation.logprobs is not None:
        added |= {"tokens": generation.tokens, "logprobs": generation.logprobs}
    return added | ({"truncated": True} if generation.truncated else {})


def own_fields(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the fields of a row, less those that an earlier `predict` has added to it."""
    if not row.keys() >= ALWAYS_ADDED:
        return row
    names = list(row)
    earlier = ALWAYS_ADDED | ADDED.intersection(names[names.index("prediction") :])
    return {name: value for name, value in row.items() if name not in earlier}


def new_names(own: Collection[str], added: Iterable[str]) -> dict[str, str]:
    """Returns free names for those of the rows' own fields that are named as added ones."""
    names = {}
    for name in filter(own.__contains__, added):
        names[name] = name
        while names[name] in own:
            names[name] = f"input_{names[name]}"
    return names


def text_line(_: Record, generation: Generation) -> bytes:
    """Returns the answer alone, as a line of text."""
    return generation.one_line().encode() + b"\n"


def json_line(record: Record, generation: Generation) -> bytes:
    """Returns the row with its answer, as a line of JSON Lines."""
    text = to_json({**record.fields, **added_fields(generation)})
    line = _UNICODE_LINE_ENDS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return line.encode(errors="backslashreplace") + b"\n"


def table_line(
    columns: Sequence[str], delimiter: str, record: Record, generation: Generation
) -> bytes:
    """Returns the row with its answer, as a line of a table with these columns."""
    row = {**record.fields, **added_fields(generation)}
    return cells_line(map(row.get, columns), delimiter)


def cells_line(values: Iterable[Any], delimiter: str) -> bytes:
    """Returns the values as a line of CSV or TSV."""
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(map(_cell, values))
    return line.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    """Returns a cell's text. After an apostrophe, a spreadsheet takes a formula for text."""
    text = "" if value is None else value if isinstance(value, str) else to_json(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
