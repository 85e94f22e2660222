"""From a record and a call's options to what the engine is asked."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from megatron_ptune.config.inference import BEAM_OPTIONS, CONSTRAINTS, InferenceConfig
from megatron_ptune.config.specs.sampling_params import SamplingParams
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.yaml_io import check_settings
from megatron_ptune.data.boundary_tokens import boundary_tokens
from megatron_ptune.data.prompt_reach import PromptReach
from megatron_ptune.data.records import BadRowError, Record
from megatron_ptune.data.replies.forms import ReplyForm
from megatron_ptune.data.rows import TokenizedInput
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.grammars import framed, grammar_for
from megatron_ptune.inference.engine.reply_grammar import ToolChoice, reply_frame
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.tasks.objective import OBJECTIVES, row_encoder_for
from megatron_ptune.utils.seeds import derive_seed

_TOKENS_TO_GENERATE = 30
_ANY_CALLS = ToolChoice()


@dataclass(frozen=True)
class Request:
    """One input for the engine to answer, with its task and how to decode it."""

    task: str | None
    """The task's name, or None for a plain prompt."""
    origin: str
    input: TokenizedInput
    params: SamplingParams
    tail: str = ""
    """Text that the template puts after the answer. The model writes it, and we take it off."""
    head: str = ""
    """The same before the answer."""
    streams: bool = False

    def samples(self, count: int) -> list["Request"]:
        """Returns itself, and then copies that each have a seed of their own if it has one."""
        seed = self.params.seed
        seeds = [None if seed is None else derive_seed(seed, n) for n in range(1, count)]
        return [self, *(replace(self, params=replace(self.params, seed=x)) for x in seeds)]


class RequestDigest:
    """A digest of requests' tasks and tokens, by which ranks tell that they have the same."""

    def __init__(self, requests: Iterable[Request] = ()) -> None:
        self._hash, self._count = hashlib.sha256(), 0
        for request in requests:
            self.add(request)

    def add(self, request: Request) -> None:
        self._count += 1
        self._hash.update(repr(request.task).encode())
        for ids in (request.input.encoder_ids, request.input.decoder_ids):
            self._hash.update(b"" if ids is None else ids.tobytes())

    def __str__(self) -> str:
        return f"{self._count:,} rows, {self._hash.hexdigest()[:16]}"


class RequestBuilder:
    """Builds one task's requests. `options` are a call's, and override the task's own."""

    def __init__(
        self, task: TaskSpec, options: Mapping[str, Any], backbone: Backbone, tokenizer: Tokenizer
    ) -> None:
        self.options = merged_options(task, options)
        if self.options.add_BOS is not None:
            task = replace(task, row_format=replace(task.row_format, add_bos=self.options.add_BOS))
        self.task, self._tokenizer, self._architecture = task, tokenizer, backbone.architecture
        self.encoder = row_encoder_for(task, tokenizer, self._architecture)
        tokenizer = self.encoder.tokenizer
        self._tail = tokenizer.decode(tokenizer.encode(self.encoder.answer_tail))
        self._backbone, self._reach = backbone, PromptReach(task, self._architecture)
        self._params = self._sampling_params()

    @property
    def vocabulary_size(self) -> int:
        return self._architecture.vocab_size

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Returns a cheap copy with other options, which must decide no token of the input."""
        builder = copy(self)
        builder.options = merged_options(replace(self.task, decoding=self.options), options)
        builder._params = builder._sampling_params()
        return builder

    def for_row(
        self, record: Record, room: int | None = None, tools: ToolChoice = _ANY_CALLS
    ) -> Request:
        """Returns a row's request, cut if it can be to leave `room` or the longest answer's."""
        encoded = self.encoder.encode_input(record, room or self._params.max_tokens)
        self._reach.check(record.origin, encoded.decoder_ids)
        head, grammar, frame = self.encoder.answer_head, self._params.grammar, ""
        if encoded.reply is not None:
            form = _under_choice(encoded.reply, tools)
            # An answer's JSON could open as a call does, and a stop string could break one off.
            is_sure = (
                tools.mode == "required" or grammar is None
            ) and not self._params.stop_strings
            form = replace(form, binds_calls=tools.binds and is_sure)
            encoded, head = replace(encoded, reply=form), form.head
            frame = reply_frame(form, tools, self._tail, has_answer=grammar is not None)
        if frame:
            grammar = framed(grammar, frame, self._tail, self._tokenizer)
        elif grammar is not None:  # it binds the answer alone, so the head is given
            encoded, head = encoded.continued(self.encoder.answer_head_ids), ""
        params = self._limited(encoded)
        params = replace(params, grammar=grammar) if frame else params
        return Request(self.task.name, record.origin, encoded, params, self._tail, head)

    def for_plain_prompt(self, record: Record) -> Request:
        """Returns the request of a whole prompt. It is its own template, so special tokens work."""
        if not self._architecture.generates:
            raise BadRowError("is a plain prompt, but the backbone does not generate. Give a task.")
        tokenizer = self._tokenizer
        trusted = Record(record.origin, {"prompt": tokenizer.trust(record.text("prompt"))})
        encoded = self.encoder.encode_input(trusted, self._params.max_tokens)
        if record.has("decoder_prompt"):
            if encoded.encoder_ids is None:
                raise BadRowError("has a decoder_prompt, but the backbone has no encoder.")
            start = tokenizer.trust(record.text("decoder_prompt"))
            encoded = encoded.continued(tokenizer.encode(start))
        return Request(None, record.origin, encoded, self._limited(encoded))

    def for_plain_ids(self, origin: str, ids: Sequence[int]) -> Request:
        encoded = self.encoder.encode_ids(ids)
        return Request(None, origin, encoded, self._limited(encoded))

    def _sampling_params(self) -> SamplingParams:
        task, options, backbone = self.task, self.options, self._backbone
        usual = task.tokens_to_generate or task.decoder_seq_length or _TOKENS_TO_GENERATE
        stop_strings = options.end_strings
        boundaries = boundary_tokens(task.row_format, self._tokenizer, self._architecture)
        is_written = self._architecture.generates and not task.choices
        grammar = grammar_for(options, self._tail, self._tokenizer) if is_written else None
        learns_eos = boundaries.answer_closing and OBJECTIVES[task.objective].learns_answers
        if self._tail and not learns_eos and grammar is None:
            # Without an EOS to learn, the tail is the only sign that the answer is over.
            stop_strings = (self._tail, *stop_strings)
        return SamplingParams(
            max_tokens=options.tokens_to_generate or max(usual, options.min_tokens_to_generate),
            min_tokens=options.min_tokens_to_generate,
            temperature=(options.temperature or 1.0) if options.samples else 0.0,
            choice_temperature=task.choice_temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            repetition_penalty=options.repetition_penalty,
            seed=options.seed,
            beams=options.num_beams,
            length_penalty=options.length_penalty,
            early_stopping=options.early_stopping,
            max_draft_tokens=options.max_draft_tokens,
            stop_tokens=backbone.end_tokens | self.encoder.end_tokens,
            stop_strings=stop_strings,
            token_rules={} if task.choices else backbone.token_rules,
            grammar=grammar,
            logprobs=options.compute_logprob,
        )

    def room_after(self, encoded: TokenizedInput) -> int | None:
        """Returns how many tokens the answer may have, or None if T5's decoder has no limit."""
        if encoded.encoder_ids is not None:
            return self.task.decoder_seq_length
        return max(1, self.task.row_format.max_seq_length - len(encoded.decoder_ids))

    def _limited(self, encoded: TokenizedInput) -> SamplingParams:
        wanted = self._params.max_tokens
        room = self.room_after(encoded) or wanted
        return self._params if wanted <= room else replace(self._params, max_tokens=room)


def _under_choice(form: ReplyForm, tools: ToolChoice) -> ReplyForm:
    if tools.mode == "none":
        return replace(form, calls=None, keeps_calls_as_text=True)
    return form if tools.parallel else replace(form, has_one_call=True)


def merged_options(task: TaskSpec, options: Mapping[str, Any]) -> InferenceConfig:
    """Returns the task's options of decoding, with a call's `options` in their place."""
    if not options:
        return task.decoding
    defaults = task.decoding.model_dump()
    if options.keys() & CONSTRAINTS:  # it takes the place of the task's own, of either kind
        defaults |= dict.fromkeys(CONSTRAINTS)
    if task.decoding.num_beams > 1 or "num_beams" in options:  # the call's way of decoding wins
        given = check_settings(InferenceConfig, dict(options), "options")
        if given.samples or given.changed(*CONSTRAINTS):
            defaults = {key: x for key, x in defaults.items() if key not in BEAM_OPTIONS}
        elif given.num_beams > 1:
            defaults["greedy"] = True
    return check_settings(InferenceConfig, {**defaults, **options}, "options")
