"""Rows in and lines out, one for one, in flat memory."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.data.readers import read_records
from megatron_ptune.data.records import (
    BadRowError,
    Problems,
    Record,
    TooLongError,
    task_of,
    to_json,
)
from megatron_ptune.inference.requests import Generation, Request, RequestMaker
from megatron_ptune.utils.errors import UserError, counted

logger = logging.getLogger(__name__)

_TOO_LONG_SHOWN = 5
_UNICODE_LINE_ENDS = re.compile("[\x85\u2028\u2029]")


class PredictionJob:
    def __init__(
        self,
        files: Sequence[str],
        tasks: Sequence[str],
        task: str | None,
        requests: RequestMaker,
        shards: Sequence[str],
    ) -> None:
        """`task`, if given, is that of every row. With no `tasks`, rows are plain prompts."""
        self._files, self._tasks, self._task, self._requests = files, tasks, task, requests
        self._shards = shards

    def check(self, output_fields: Sequence[str]) -> int:
        """Read all rows once, so that a bad one stops the job before it starts. Counts them."""
        problems, counts = Problems(), Counter[str]()
        clashes: set[str] = set()
        for record in self.records(problems):
            counts["rows"] += 1
            clashes |= record.fields.keys() & output_fields
            try:
                counts["cut"] += self._request(record).question.truncated
            except TooLongError as problem:
                counts["too long"] += 1
                if counts["too long"] <= _TOO_LONG_SHOWN:
                    logger.warning(f"{record.origin}: {problem}")
            except BadRowError as problem:
                problems.add(record.origin, problem)
        problems.raise_if_any()
        if clashes:
            logger.warning(
                f"The output may replace these fields of the rows: {', '.join(sorted(clashes))}."
            )
        if counts["cut"]:
            logger.warning(
                f"Cut to fit model.data.max_seq_length: {counted(counts['cut'], 'row')}."
            )
        if counts["too long"]:
            logger.warning(
                f"Too long, with an empty prediction: {counted(counts['too long'], 'row')}."
            )
        return counts["rows"]

    def records(self, problems: Problems, *, quietly: bool = False) -> Iterator[Record]:
        for file in self._files:
            yield from read_records(
                file, self._requests.input_fields, problems, quietly=quietly, shards=self._shards
            )

    def request_for(self, record: Record) -> Request | Generation:
        try:
            return self._request(record)
        except TooLongError:
            return Generation("", [], "too_long")

    def _request(self, record: Record) -> Request:
        if not self._tasks:
            return self._requests.plain(record)
        return self._requests.for_task(record, task_of(record, self._tasks, self._task))


def check_output(output: Path, inputs: Sequence[str | Path]) -> None:
    if output.exists() and not output.is_file():
        raise UserError(f"The output {output} is not a plain file. Name a file to write.")
    if any(output.resolve().is_relative_to(Path(path).expanduser().resolve()) for path in inputs):
        raise UserError(f"The output {output} would replace an input. Name another file.")
    if output.suffix == ".ptune":
        raise UserError(f"The output {output} is named as an archive. End it in .txt or .jsonl.")


def text_line(_: Record, generation: Generation) -> bytes:
    return generation.one_line().encode() + b"\n"


def added_fields(options: InferenceConfig) -> list[str]:
    """Those that `json_line` may write."""
    scores = ["tokens", "logprobs"] if options.compute_logprob else []
    return ["prediction", "finish_reason", "probabilities", "embedding", "truncated", *scores]


def json_line(record: Record, generation: Generation) -> bytes:
    row = {
        **record.fields,
        "prediction": generation.text,
        "finish_reason": generation.finish_reason,
    }
    if generation.probabilities is not None:
        row["probabilities"] = generation.probabilities
    if generation.embedding is not None:
        row["embedding"] = generation.embedding
    if generation.logprobs is not None:
        row |= {"tokens": generation.tokens, "logprobs": generation.logprobs}
    if generation.truncated:
        row["truncated"] = True
    line = _UNICODE_LINE_ENDS.sub(lambda match: f"\\u{ord(match[0]):04x}", to_json(row))
    return line.encode(errors="backslashreplace") + b"\n"
