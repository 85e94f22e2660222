"""A tokenizer learned from a job's own rows, to estimate lengths where a backbone has none."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import read_records
from megatron_ptune.data.records import Problems
from megatron_ptune.training.plan.job import Job
from megatron_ptune.utils.errors import UserError

_ROWS_PER_FILE = 2000
_MAX_VOCABULARY = 32_000


def write_stand_in_tokenizer(job: Job, vocab_size: int, folder: Path) -> Path:
    """Writes a byte-level BPE tokenizer into the folder, and returns its file."""
    tokenizer, path = ByteLevelBPETokenizer(), folder / "tokenizer.json"
    tokenizer.train_from_iterator(
        _texts(job),
        vocab_size=min(vocab_size, _MAX_VOCABULARY),
        special_tokens=["<pad>", "</s>", "<s>"],
        show_progress=False,
    )
    tokenizer.save(str(path))
    return path


def _texts(job: Job) -> Iterator[str]:
    for task in job.new_tasks:  # twice, since a word that occurs once gets no token
        yield from 2 * [task.template.summary]
    for path in job.inputs:
        with suppress(UserError):  # it has no rows, or a fault that planning will name
            records = read_records(FileSource(str(path)), (), Problems(), quietly=True)
            for record in islice(records, _ROWS_PER_FILE):
                yield from (f" {value}" for value in record.fields.values())
