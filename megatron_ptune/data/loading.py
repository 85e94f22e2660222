"""Reading labelled files into examples, before any weights are loaded."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from megatron_ptune.data.examples import Examples
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.preprocessing import Preprocessor
from megatron_ptune.data.readers import read_entries
from megatron_ptune.data.readers.entries import Reading
from megatron_ptune.data.readers.file_names import shown_name
from megatron_ptune.data.records import BadRowError, Problems, Record
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.token_cache import TokenCache
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def load_examples(
    sources: Sequence[FileSource],
    encoders: Mapping[str, RowEncoder],
    wanted: Collection[str],
    cache: TokenCache,
    *,
    skip_bad_rows: bool = False,
    keep_fields: bool = False,
) -> Examples:
    """Returns the files' rows, tokenised. Those of tasks not `wanted` are counted and left out."""
    files, problems, left_out = [], Problems(), Counter[str]()
    known = {name: encoder.task.template.former_name for name, encoder in encoders.items()}
    for source in sources:
        tasks = sorted(task for task in wanted if source.task in (None, task))
        in_use = {task: encoders[task] for task in tasks}
        for path in source.paths():
            preprocessor = Preprocessor(
                in_use,
                known,
                source.task,
                source.finder(path),
                source.columns,
                source.encoding,
                keep_fields,
            )
            files.append(cache.open(path, preprocessor))
            path, summary = files[-1].path, files[-1].summary
            for remark in summary.remarks:
                logger.warning(f"{path} {remark}")
            problems.extend((f"{path}, {x}" for x in summary.first_problems), summary.bad_rows)
            left_out.update(summary.left_out)
            if not (summary.rows or summary.left_out or summary.bad_rows):
                raise UserError(f"{path}: has no rows. Fill it, or leave it out.")
    # A file with no good row at all is the wrong file, or the template is wrong.
    all_have_rows = all(file.summary.rows or file.summary.left_out for file in files)
    if not (skip_bad_rows and all_have_rows):
        problems.raise_if_any()
    if problems.count:
        logger.warning(f"Skipped {counted(problems.count, 'bad row')}:\n{problems}")
    for task, count in left_out.items():
        logger.warning(f"Left out {counted(count, 'row')} of {task!r}, which is not a new task.")
    return Examples(files)


def read_records(
    source: FileSource, names: Collection[str], problems: Problems, *, quietly: bool = False
) -> Iterator[Record]:
    """Yields rows as their files have them. `names` are the fields that are looked for."""

    def remark(path: str, text: str) -> None:
        if not quietly:
            logger.warning(f"{path} {text}")

    for path in source.paths():
        finder, shown = source.finder(path), shown_name(path)
        reading = Reading(names, source.columns, partial(remark, shown), source.encoding)
        for place, content in read_entries(path, reading):
            if isinstance(content, BadRowError):
                problems.add(f"{shown}, {place}", content)
            else:
                yield Record(f"{shown}, {place}", content, finder)
                finder.consulted.clear()
