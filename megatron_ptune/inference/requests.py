"""What the engine is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import NEGATIVES, Depth, TaskConfig
from megatron_ptune.data.answers import check_choices
from megatron_ptune.data.encoders import row_encoders
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.framing import frame_rows
from megatron_ptune.data.records import BadRowError, Problems, Record
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import TokenizedInput
from megatron_ptune.tokenization.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "length", "choice", "embedding", "too_long"]

_TOKENS_TO_GENERATE = 30
_PLAIN = TaskConfig(taskname="plain", prompt_template="{prompt}", answer_only_loss=False)


@dataclass(frozen=True)
class Generation:
    """The answer to one input."""

    text: str
    tokens: list[int]
    """The generated ids, the end token included."""
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    """With `compute_logprob`, each token's log-probability before penalties and temperature."""
    probabilities: dict[str, float] | None = None
    """For a task with choices, the probability of each. They add up to one."""
    truncated: bool = False
    """Whether the input was cut to fit."""
    embedding: list[float] | None = None
    """For a retrieval task, the query's or the document's. Its length is one."""

    def one_line(self) -> str:
        """The text, or the embedding's numbers, for a file that has a line for each input."""
        return " ".join(
            map("{:.7g}".format, self.embedding) if self.embedding else self.text.splitlines()
        )


@dataclass(frozen=True)
class Request:
    task: str | None
    """None for a plain prompt."""
    origin: str
    question: TokenizedInput
    max_tokens: int
    end_tokens: frozenset[int]
    end_strings: list[str] = field(default_factory=list)
    tail: str = ""
    """Text that the template puts after the answer. The model writes it, and we take it off."""


class RequestMaker:
    """`depths` has the tasks that have a prompt; the others' markers are left out."""

    def __init__(
        self,
        model: ModelConfig,
        options: InferenceConfig,
        backbone: Backbone,
        tokenizer: Tokenizer,
        depths: Mapping[str, Depth],
    ) -> None:
        self._model, self._options, self._tokenizer = model, options, tokenizer
        data = model.data
        if options.add_BOS is not None:
            data = data.model_copy(update={"add_bos": options.add_BOS})
        self._generates = backbone.architecture.generates
        self._framing = framing = frame_rows(data, tokenizer, backbone.architecture)
        self._templates = {task.taskname: task for task in model.task_templates}
        framed = model.model_copy(update={"data": data})
        self._encoders = row_encoders(framed, tokenizer, backbone.architecture, depths)
        self._plain = RowEncoder(_PLAIN, tokenizer, framing, None)
        self._end_tokens = backbone.end_tokens | self._plain.end_tokens

    @property
    def input_fields(self) -> list[str]:
        encoders = self._encoders.values() or [self._plain]
        return list(dict.fromkeys(name for encoder in encoders for name in encoder.input_fields))

    def for_task(self, record: Record, task: str) -> Request:
        template, encoder = self._templates[task], self._encoders[task]
        wanted = self._wanted_tokens(template)
        question = encoder.encode_question(record, wanted, template.choice_list)
        ends = self._end_tokens | encoder.end_tokens
        tail_text = self._tokenizer.decode(self._tokenizer.encode(encoder.answer_tail))
        # Without an EOS to learn, the tail is the only sign that the answer is over.
        end_strings = [tail_text] if tail_text and not self._framing.answer_closing else []
        end_strings += self._options.end_strings
        limit = self._limit(question, wanted)
        return Request(task, record.origin, question, limit, ends, end_strings, tail_text)

    def check(self, examples: Examples) -> None:
        """That they can be scored. One that fits with its answer may not with a longer choice."""
        problems = Problems()
        for task in (name for name, x in self._templates.items() if x.objective == "retrieval"):
            for example in examples.of(task):
                if not example.record.fields[NEGATIVES]:
                    fix = "Give some to every validation and test row."
                    problems.add(example.row.origin, BadRowError(f"has no {NEGATIVES}. {fix}"))
        for task in (name for name, template in self._templates.items() if template.choices):
            if self._templates[task].has_head:
                check_choices(self._templates[task], examples.of(task))
                continue
            for example in examples.of(task):
                try:
                    self.for_task(example.record, task)
                except BadRowError as problem:
                    problems.add(example.row.origin, problem)
        problems.raise_if_any()

    def plain(self, record: Record) -> Request:
        """A plain prompt is its author's template, so the special tokens in it work."""
        if not self._generates:
            raise BadRowError("is a plain prompt, but the backbone does not generate. Give a task.")
        trusted = Record(record.origin, {"prompt": self._tokenizer.trust(record.text("prompt"))})
        wanted = self._wanted_tokens(_PLAIN)
        question = self._plain.encode_question(trusted, wanted, [])
        if record.has("decoder_prompt"):
            if question.source is None:
                raise BadRowError("has a decoder_prompt, but the backbone has no encoder.")
            start = self._tokenizer.trust(record.text("decoder_prompt"))
            question = question.continued(self._tokenizer.encode(start))
        limit = self._limit(question, wanted)
        return Request(
            None, record.origin, question, limit, self._end_tokens, self._options.end_strings
        )

    def _wanted_tokens(self, template: TaskConfig) -> int:
        options = self._options
        usual = template.tokens_to_generate or self._model.decoder_seq_length or _TOKENS_TO_GENERATE
        return options.tokens_to_generate or max(usual, options.min_tokens_to_generate)

    def _limit(self, question: TokenizedInput, wanted: int) -> int:
        if question.source is None:
            return min(wanted, self._framing.max_length - len(question.text))
        return min(wanted, self._model.decoder_seq_length or wanted)
