"""One task's teacher on the loaded backbone. It goes over each row once, and keeps what it made."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from megatron_ptune.config.inference import CONSTRAINTS, SAME_ANSWERS
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.generation_result import with_calls
from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.config.specs.sampling_params import SamplingParams
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.question_rows import QUOTATION
from megatron_ptune.data.records import BadRowError, to_json
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.row_storage import CUT_TEXT, NO_PROMPT, Example, TeacherFacts
from megatron_ptune.data.rows import Row, TokenizedInput
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.inference.target_writer import LoadedBackbone
from megatron_ptune.inference.teacher.trace_files import StoredTrace, find_traces, store_traces
from megatron_ptune.inference.teacher.traces import TraceRequest, run_traces
from megatron_ptune.tasks.distillation.teacher_inputs import TeacherInputs
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.utils.cache import cache_key, entry_path
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.progress_bar import RowProgress

logger = get_logger(__name__)

_ROWS_PER_BLOCK = 256


class Teacher:
    """The `TargetWriter` of distillation. Every rank makes the same calls."""

    def __init__(self, task: TaskSpec, shared: LoadedBackbone) -> None:
        self._task, self._shared = task, shared
        self._inputs = TeacherInputs(task, shared.tokenizer, shared.backbone.architecture)
        seeded = task.decoding.with_values({"seed": task.decoding.seed or 0})
        teacher = replace(
            self._inputs.task, decoding=seeded, tokens_to_generate=task.tokens_to_generate
        )
        self._builder = RequestBuilder(teacher, {}, shared.backbone, shared.tokenizer)
        self._traces: dict[str, StoredTrace] = {}
        self._facts: dict[str, TeacherFacts] = {}

    def prepare(self, split: str, rows: Examples, scored_in: BatchSizes | None) -> None:
        """Read the answers that rows have, write the others, and give the KV cache back."""
        count = counted(len(rows), f"{split} row")
        logger.info(f"the teacher of {self._task.name} goes over {count}")
        with RowProgress(len(rows)) as progress:
            for block in _blocks(rows):
                self._trace_block(block)
                progress.advance(len(block))
        if scored_in is not None:
            self._measure(rows, scored_in)
        vars(self).pop("_predictor", None)
        written = list(filter(None, map(self._written_answer, rows)))
        if cut := sum(answer.is_cut for answer in written):
            logger.warning(
                f"{cut:,} of the teacher's {counted(len(written), 'answer')} were cut at the "
                "length limit, and have no end token. To let them finish, raise the task's "
                "tokens_to_generate, or set model.inference.end_strings."
            )

    def complete(self, example: Example) -> Example:
        """Return the example with its targets and the teacher's states, if it was prepared."""
        key = _key(example)
        if key not in self._traces:
            return example
        return replace(example, row=self._taught(example.row, key), teacher=self._facts.get(key))

    def written_rows(self, rows: Examples) -> Iterator[dict[str, Any]]:
        for example in rows:
            if answer := self._written_answer(example):
                yield {
                    "written_by": self._shared.backbone.folder.name,
                    "taskname": self._task.name,
                    "row": example.row.origin,
                    "input": dict(example.record.fields),
                    "answer": answer.text,
                    "cut": answer.is_cut,
                }

    def _measure(self, examples: Sequence[Example], batch: BatchSizes) -> None:
        """Get the teacher's own answers and the baselines' scores, for rows that are traced."""
        for block in _blocks(examples):
            self._trace_block([replace(example, answers=()) for example in block])
        bare_answers = self._bare_answers(examples)
        for start in range(0, len(examples), batch.global_size):
            members = list(examples[start : start + batch.global_size])
            baselines = self._score_baselines(members, batch.micro_size)
            for example, scores in zip(members, baselines, strict=True):
                key = _key(example)
                self._facts[key] = self._facts_of(example, scores, bare_answers.get(key))

    def _bare_answers(self, examples: Sequence[Example]) -> dict[str, str]:
        """Return what the backbone writes without the text, beside each whole answer."""
        shared, requests = self._shared, {}
        task = replace(self._task.untuned(), decoding=self._builder.options)
        builder = RequestBuilder(task, {}, shared.backbone, shared.tokenizer)
        for example in examples:
            own = self._traces[_key(replace(example, answers=()))]
            if own.text.strip() and not (own.is_cut or example.record.has(QUOTATION)):
                with suppress(BadRowError):  # without any prompt, a row may be empty
                    requests[_key(example)] = builder.for_row(example.record)
        answers = self._predictor.answer(
            requests, requests.__getitem__, EngineLimits.of(task.decoding)
        )
        return {key: with_calls(x.text, x.tool_calls or ()) for key, x in answers}

    def _written_answer(self, example: Example) -> StoredTrace | None:
        trace = None if example.answers else self._traces.get(_key(example))
        room = self._task.row_format.max_seq_length - len(example.row.decoder_ids)
        is_too_long = trace is not None and trace.stop - trace.start > room
        return replace(trace, is_cut=True) if trace and is_too_long else trace

    def _taught(self, row: Row, key: str, max_length: int | None = None) -> Row:
        task = self._task
        if not (row.has_answer or task.choices) and task.decoding.changed(*CONSTRAINTS):
            # As at inference, a grammar's answer comes after any empty block of reasoning.
            text = np.append(
                row.decoder_ids, np.array(self._builder.encoder.answer_head_ids, np.int32)
            )
            row = replace(row, decoder_ids=text, answer_start=len(text))
        return self._traces[key].read().teach(row, max_length or task.row_format.max_seq_length)

    def _trace_block(self, examples: list[Example]) -> None:
        # Rows with the same text go together, so that the prefix cache has it.
        examples = sorted(examples, key=lambda x: self._inputs.text_for(x.record))
        by_key = {_key(example): example for example in examples}
        if by_key.keys() <= self._traces.keys():
            return
        name = cache_key(self._identity, list(by_key))
        path = entry_path(self._shared.cache_folder, "teacher", name)
        stored = find_traces(path)
        # Nodes may have caches of their own.
        if not all(self._shared.model.world.everyone.all_gather_object(stored is not None)):
            requests = list(map(self._request, by_key.values()))
            limits = EngineLimits.of(self._task.decoding)
            stored = store_traces(path, run_traces(self._predictor, requests, limits))
        for key, trace in zip(by_key, stored or (), strict=True):
            self._traces.setdefault(key, trace)

    def _request(self, example: Example) -> TraceRequest:
        row = self._inputs.encode(example)
        if example.answers:
            return _reading(row)
        request = self._builder.for_row(self._inputs.record(example, is_answered=False), room=1)
        if example.record.has(QUOTATION):
            request = replace(request, input=self._quoting(request, example.record.text(QUOTATION)))
        return TraceRequest(replace(request, params=replace(request.params, final_states=True)))

    def _quoting(self, request: Request, text: str) -> TokenizedInput:
        """Return the request's input with the text as its only choice, and no end token."""
        given, encoder = request.input, self._builder.encoder
        follows_text = given.encoder_ids is None and not self._task.template.is_chat
        is_head_open = encoder.answer_head and request.params.grammar is None
        head = encoder.answer_head_ids if is_head_open else []
        ids = [*head, *self._shared.tokenizer.encode(" " * follows_text + text)]
        return replace(
            given, choices={text: np.array(ids[: self._builder.room_after(given)], np.int32)}
        )

    def _score_baselines(
        self, examples: list[Example], micro_rows: int
    ) -> list[dict[str, tuple[float, int, int]]]:
        results: list[dict[str, tuple[float, int, int]]] = [{} for _ in examples]
        # An adapter alone has no length to cut the text to.
        for name in (NO_PROMPT, CUT_TEXT) if self._task.virtual_tokens else (NO_PROMPT,):
            rows = {}
            for number, example in enumerate(examples):
                with suppress(BadRowError):  # without any prompt, a row may be empty
                    rows[number] = self._baseline_row(name, example)
            scores = self._predictor.score(list(rows.values()), micro_rows) if rows else []
            for number, score in zip(rows, scores, strict=True):
                results[number][name] = score.loss, score.agreed or 0, score.targets
        return results

    def _baseline_row(self, name: str, example: Example) -> Row:
        is_answered = bool(example.answers)
        if name == CUT_TEXT:
            encoder = self._inputs.encoder
            record = self._inputs.record(example, is_answered=is_answered, text=self._cut_text)
        else:
            encoder, field = self._bare_encoder, self._task.template.answer_field
            record = example.with_answer(field) if is_answered else example.record
        limit = encoder.task.row_format.max_seq_length
        return self._taught(encoder.encode(record), _key(example), limit)

    def _facts_of(
        self, example: Example, baselines: dict[str, tuple[float, int, int]], bare: str | None
    ) -> TeacherFacts:
        own, row = self._traces[_key(replace(example, answers=()))], example.row
        saved = (
            own.input_tokens
            - row.answer_start
            - (0 if row.encoder_ids is None else len(row.encoder_ids))
        )
        # The prompt stands for the task's whole text, of which this row may have had a part.
        saved += self._inputs.own_tokens - self._inputs.text_tokens(example.record)
        architecture = self._shared.backbone.architecture
        cached = (x for n, x in architecture.key_owners.items() if n >= architecture.encoder_layers)
        numbers = sum(math.prod(spec.slot_shape) for spec in cached)
        token_bytes = numbers * self._shared.model.stage.runtime.dtype.itemsize
        return TeacherFacts(own.text, saved, saved * token_bytes, baselines, bare)

    @cached_property
    def _predictor(self) -> Predictor:
        shared, tasks = self._shared, [self._inputs.task]
        return Predictor(shared.model, shared.tokenizer, tasks, {}, shared.kv_cache_tokens)

    @cached_property
    def _bare_encoder(self) -> RowEncoder:
        task, shared = self._task.untuned(), self._shared
        return row_encoder_for(task, shared.tokenizer, shared.backbone.architecture)

    @cached_property
    def _cut_text(self) -> str:
        _, ends = self._shared.tokenizer.encode_with_ends(self._inputs.text)
        return self._inputs.text[: ends[: self._task.virtual_tokens][-1]]

    @cached_property
    def _identity(self) -> str:
        """A digest of all but the rows that decides a trace, and so not of the student's prompt."""
        shared, task, runtime = self._shared, self._task, self._shared.model.stage.runtime
        weights = shared.fingerprint, shared.backbone.architecture, shared.backbone.token_rules
        arithmetic = runtime.dtype, *astuple(runtime.weight_format)
        template = replace(task.template, virtual_token_splits=())
        inputs = self._builder.encoder.signature, template, self._inputs.text
        decoding = (
            task.decoding.model_dump(exclude=SAME_ANSWERS),
            task.choices,
            task.decoder_seq_length,
            sorted(shared.backbone.end_tokens),
        )
        return cache_key(weights, arithmetic, inputs, decoding)


def _blocks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    remaining = iter(examples)
    while block := list(islice(remaining, _ROWS_PER_BLOCK)):
        yield block


def _key(example: Example) -> str:
    return cache_key(to_json(example.record.fields), example.answer)


def _reading(row: Row) -> TraceRequest:
    positions = row.target_positions
    first = int(positions[0])
    params = SamplingParams(
        max_tokens=0, prompt_logprobs=True, first_scored=first, final_states=True
    )
    given = TokenizedInput(encoder_ids=row.encoder_ids, decoder_ids=row.decoder_ids)
    return TraceRequest(Request(row.task, row.origin, given, params), (positions - first).tolist())
