"""Rows for a task that has only a document: questions that the backbone asks about its passages."""

import json
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron_ptune.config.inference import CONSTRAINTS, InferenceConfig
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template_syntax import field_names, present_parts
from megatron_ptune.data.question_rows import QUOTATION, TEACHER_PROMPT
from megatron_ptune.data.records import BadRowError, Record
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.inference.teacher.passages import sentence_ends, split_passages
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.tasks.distillation.teacher_inputs import TeacherInputs
from megatron_ptune.utils.cache import cache_key
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.prefixes import common_length
from megatron_ptune.utils.progress_bar import RowProgress
from megatron_ptune.utils.seeds import derive_seed
from megatron_ptune.utils.spreading import spread

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.predictor import Predictor

logger = get_logger(__name__)

_PASSAGE_TOKENS = 256
_MIN_QUESTIONS, _MAX_QUESTIONS = 200, 20_000
_QUESTIONS_PER_QUOTE, _CUE_WORDS, _QUOTED_WORDS = 3, 5, 24
_QUESTION_TOKENS, _MIN_WORDS = 40, 3
_STEM = re.compile(r"\b\w{4,5}")  # shorter words are mostly of no subject, and endings vary
_LEAST_SHARE_IN_PASSAGE = 0.5
_ATTEMPTS, _FEW_USABLE = 3, 0.25
_SAMPLING = InferenceConfig(temperature=0.8, top_p=0.95, end_strings=("?", "\n"))


_FACTS = "fact", ("What", "Who", "When", "Where", "Which", "How many", "In what")
_KINDS = (
    _FACTS,
    ("reason", ("Why", "How")),
    _FACTS,
    ("meaning", ("What is", "What does")),
    _FACTS,
    ("check", ("Is", "Does", "Was")),
    _FACTS,
    ("summary", ("Can you summarize", "Can you describe")),
)
"""The kinds of question, each with the words that its questions start with."""
_T5_INSTRUCTION = "Write a question about the last sentence."


class _Seed(NamedTuple):
    number: int
    passage: str
    length: int
    """How much of the passage is in view. A model asks about what it has read last."""
    kind: str
    opening: str
    attempt: int = 0


def is_usable(question: str, opening: str, passage: str) -> bool:
    """Returns whether a question is finished, and takes enough of its subject from the passage."""
    if not question.endswith("?") or len(question.split()) < _MIN_WORDS:
        return False
    stems = _STEM.findall(question.removeprefix(opening).casefold())
    folded = passage.casefold()
    found = sum(stem in folded for stem in stems)
    return found > 0 and found >= _LEAST_SHARE_IN_PASSAGE * len(stems)


@dataclass(frozen=True)
class Document:
    """A teacher's text, about which the backbone writes a task's training questions."""

    task: TaskSpec
    tokenizer: Tokenizer
    backbone: Backbone
    seed: int

    def __post_init__(self) -> None:
        if len(self._fields) != 1:
            raise UserError(
                f"The task {self.task.name!r} has no training rows, so questions are written for "
                "it, and its template needs just one field for them. Keep one, or give it rows."
            )

    @property
    def key(self) -> str:
        """A digest of all that the user can set and that decides its questions.

        It names a stored file, so it is made of plain values, which no change of a class can alter.
        """
        task, config = self.task, self.backbone.folder.settings("config.json")
        made_of = [self._inputs.text, task.options["questions"], task.template.summary, self.seed]
        return cache_key(json.dumps([*made_of, config], sort_keys=True))

    def has_row(self, row: Mapping[str, Any]) -> bool:
        """Returns whether a row is a question for this task about one of the passages."""
        return self._fields[0] in row and str(row.get(TEACHER_PROMPT)).strip() in self._passages

    def stand_in_rows(self) -> list[dict[str, Any]]:
        """Return as many placeholder rows as will be written, for planning without weights."""
        questions = [
            self._row(x.kind, f"(question {x.number + 1})", x.passage) for x in self._seeds()
        ]
        return questions + self._quotes()

    def write_rows(self, predictor: "Predictor") -> list[dict[str, Any]]:
        """Return the distinct and usable questions as rows. Every rank asks together."""
        lacking, rows, tries = self._seeds(), dict[str, dict[str, Any]](), 0
        wanted = len(lacking)
        for attempt in range(_ATTEMPTS):
            seeds, lacking = [x._replace(attempt=attempt) for x in lacking], []
            for seed, question in self._questions(predictor, seeds):
                if question not in rows and is_usable(question, seed.opening, seed.passage):
                    rows[question] = self._row(seed.kind, question, seed.passage)
                else:
                    lacking.append(seed)
            tries += len(seeds)
            if not lacking:
                break
        quotes, name = self._quotes(), self.backbone.folder.name
        outcome = f"Of {name}'s {tries:,} questions for {self.task.name!r}, {len(rows):,} are"
        outcome += " finished, distinct and about the text. Take a larger backbone, or give rows."
        if len(rows) + len(quotes) < 2:
            raise UserError(outcome)
        if len(rows) < _FEW_USABLE * wanted:
            logger.warning(outcome)
        return [*rows.values(), *quotes]

    def _questions(self, predictor: "Predictor", seeds: list[_Seed]) -> Iterator[tuple[_Seed, str]]:
        answers = predictor.answer(seeds, self._request, EngineLimits.of(self.task.decoding))
        with RowProgress(len(seeds)) as progress:
            for seed, answer in answers:
                text = self.tokenizer.decode([*self.tokenizer.encode(seed.opening), *answer.tokens])
                yield seed, re.split(r"(?<=\?)|\n", text.strip())[0].strip()
                progress.advance(1)

    def _quotes(self) -> list[dict[str, Any]]:
        """Return requests to go on from a few words, which reach facts that no question does."""
        if self.task.choices or self.task.decoding.changed(*CONSTRAINTS):
            return []
        words = [passage.split() for passage in self._passages]
        places = [(n, at) for n, each in enumerate(words) for at in range(_CUE_WORDS, len(each))]
        count, rows = self._count // (1 + _QUESTIONS_PER_QUOTE), []
        for n, at in spread(places, count):
            cue = " ".join(words[n][at - _CUE_WORDS : at])
            row = self._row("quote", f'What follows "{cue}"?', self._passages[n])
            rows.append(row | {QUOTATION: " ".join(words[n][at : at + _QUOTED_WORDS])})
        return rows

    def _seeds(self) -> list[_Seed]:
        """Return the questions' seeds: each sentence in turn, with the kinds in rotation."""
        passages, draw = self._passages, random.Random(derive_seed(self.seed, "questions"))
        sentences = [(n, x) for n, passage in enumerate(passages) for x in sentence_ends(passage)]
        draw.shuffle(sentences)
        chosen = sorted(islice(cycle(sentences), self._count - len(self._quotes())))
        return [
            _Seed(number, passages[n], end, kind, draw.choice(openings))
            for number, ((n, end), (kind, openings)) in enumerate(zip(chosen, cycle(_KINDS)))
        ]

    def _request(self, seed: _Seed) -> Request:
        """Return a request for a question. A decoder writes it in its own place, as in Magpie."""
        if self.backbone.architecture.has_encoder:
            request = self._asking(seed, _T5_INSTRUCTION)
            given = request.input.continued(self.tokenizer.encode(seed.opening))
        else:
            request, other = (self._asking(seed, f"{seed.opening} {x}") for x in ("a", "the"))
            shared = common_length([request.input.decoder_ids, other.input.decoder_ids])
            given = replace(request.input, decoder_ids=request.input.decoder_ids[:shared])
        params = replace(request.params, seed=derive_seed(self.seed, seed.number, seed.attempt))
        return replace(request, input=given, params=params)

    def _asking(self, seed: _Seed, question: str) -> Request:
        record = Record(f"question {seed.number + 1}", {self._fields[0]: question})
        text = seed.passage[: seed.length] + self._ending
        try:
            return self._builder.for_row(self._inputs.instructed(record, text))
        except BadRowError as problem:
            raise UserError(f"The request for {record.origin} {problem}") from None

    def _row(self, kind: str, question: str, passage: str) -> dict[str, Any]:
        return {
            "written_by": self.backbone.folder.name,
            "question_kind": kind,
            self._fields[0]: question,
            TEACHER_PROMPT: passage + self._ending,
        }

    @property
    def _count(self) -> int:
        usual = min(_MAX_QUESTIONS, max(_MIN_QUESTIONS, self._inputs.own_tokens))
        return self.task.options["questions"] or usual

    @cached_property
    def _passages(self) -> list[str]:
        max_tokens = min(_PASSAGE_TOKENS, self.backbone.architecture.max_positions // 4)
        return split_passages(self._inputs.text, self.tokenizer, max_tokens)

    @property
    def _ending(self) -> str:
        """The white space that parts the whole text from the template, and so each passage."""
        return self._inputs.text[len(self._inputs.text.rstrip()) :]

    @cached_property
    def _fields(self) -> list[str]:
        template = self.task.template
        names = field_names(present_parts(template.parts, lambda _: False))
        return [name for name in names if name not in ("", template.answer_field)]

    @cached_property
    def _inputs(self) -> TeacherInputs:
        return TeacherInputs(self.task, self.tokenizer, self.backbone.architecture)

    @cached_property
    def _builder(self) -> RequestBuilder:
        task = replace(
            self._inputs.task, choices=(), decoding=_SAMPLING, tokens_to_generate=_QUESTION_TOKENS
        )
        return RequestBuilder(task, {}, self.backbone, self.tokenizer)
