"""Continuous batching over a key/value cache, through the blocks that training uses.

Every rank of a replica runs the same schedule on the same requests, so that all it has to be told
is what the last stage drew. A step packs whole new questions with one token of each running answer.
"""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.batching.kv_cache import KVCache
from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.packing import Packer, Placed, common_length
from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.data.rows import FRAME, TokenIds
from megatron_ptune.inference.requests import Generation, Request
from megatron_ptune.inference.sampling import next_tokens
from megatron_ptune.inference.sequences import DecodeSequence, ScoreSequence, Sequence
from megatron_ptune.kernels.loss import score_tokens
from megatron_ptune.kernels.padded_attention import Indices
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.prompts.parts import Parts
from megatron_ptune.prompts.prompted_stage import PromptedStage
from megatron_ptune.specs.prompt import layer_name
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import PtuneError
from megatron_ptune.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_TOKENS_PER_STEP = 4096
_BATCHES_HELD_BACK = 64  # finished rows wait for a slow one before them, but not without limit


@dataclass(frozen=True)
class _Work:
    writing: list[DecodeSequence]
    choosing: list[ScoreSequence]
    packed: Microbatch


@dataclass(frozen=True)
class _Outcome:
    tokens: list[int]
    logprobs: list[float]
    """Of the drawn tokens, and then of the choices' tokens."""


class Engine:
    def __init__(self, model: PromptedStage, tokenizer: Tokenizer, prompts: Parts) -> None:
        self._model, self._stage, self._world = model, model.stage, model.world
        self._tokenizer, self._prompts, self._places = tokenizer, prompts, model.places
        self._forget()

    def run(
        self, requests: Iterable[Request | Generation], options: InferenceConfig, entropy: int
    ) -> Iterator[Generation]:
        """Results in input order; a ready one passes through. `entropy` stands in for a seed."""
        if options.enable_flash_decode and not self._stage.runtime.flash:
            logger.warning(
                "enable_flash_decode has no effect: FlashAttention is off, or cannot run here."
            )
        numbered = enumerate(requests)
        unsent: deque[Sequence | Generation] = deque()
        running: list[Sequence] = []
        try:
            while True:
                while self._has_room(running, unsent, options) and (item := next(numbered, None)):
                    number, request = item
                    if isinstance(request, Generation):
                        unsent.append(request)
                    else:
                        running.append(self._admit(request, options, (entropy, number)))
                        unsent.append(running[-1])
                if not unsent:
                    return
                running = self._step(running, options) if running else []
                while unsent and (result := _result(unsent[0])):
                    unsent.popleft()
                    yield result
        except BaseException:
            self._forget()  # a step that was cut off leaves slots taken, and half written
            raise

    def _forget(self) -> None:
        self.pool = KVCache()
        slots = torch.tensor(self.pool.allocate(self._places.deep_rows), device=self._world.device)
        for layer in self._stage.layer_numbers if len(slots) else ():
            parts = [x[layer_name(layer)] for x in self._prompts.values() if layer_name(layer) in x]
            self.pool.write(layer, slots, torch.cat(parts).to(self._stage.runtime.dtype))
        self.source_pool = KVCache() if self._stage.architecture.has_encoder else None
        self._first_questions: dict[str | None, tuple[TokenIds, Indices]] = {}

    @staticmethod
    def _has_room(
        running: list[Sequence], unsent: deque[Sequence | Generation], options: InferenceConfig
    ) -> bool:
        return (
            len(running) < options.max_batch_size
            and len(unsent) < _BATCHES_HELD_BACK * options.max_batch_size
            and sum(sequence.tokens_to_compute for sequence in running) < _TOKENS_PER_STEP
        )

    def _admit(
        self, request: Request, options: InferenceConfig, unique: tuple[int, int]
    ) -> Sequence:
        question = request.question
        if question.choices:
            return ScoreSequence(request, options)
        generator = None
        if options.samples:
            source = b"" if question.source is None else question.source.tobytes()
            content = (source + question.text.tobytes()).hex()
            seed = (
                derive_seed(*unique) if options.seed is None else derive_seed(options.seed, content)
            )
            generator = torch.Generator(self._world.device).manual_seed(seed)
        return DecodeSequence(request, options, self._tokenizer, generator)

    def _step(self, running: list[Sequence], options: InferenceConfig) -> list[Sequence]:
        """Advance every sequence, and return those that go on."""
        works = [self._pack(part, options) for part in self._split(running, options)]
        outcomes = run_pipeline(
            self._world,
            works,
            lambda work, received: self._model(work.packed, received, self._prompts),
            lambda work, states: (states, self._decide(work, states, options)),
            backward=False,
        )
        outcomes = self._world.pipeline.broadcast_object(
            outcomes, source=self._world.pipeline.size - 1
        )
        for work, outcome in zip(works, outcomes, strict=True):
            if any(map(math.isnan, outcome.logprobs)):
                raise PtuneError(
                    f"The backbone's output is not finite in the batch of "
                    f"{running[0].request.origin}. Raise trainer.precision."
                )
            logprobs = iter(outcome.logprobs)
            for writing, token in zip(work.writing, outcome.tokens, strict=True):
                writing.accept(token, next(logprobs))
            for choosing in work.choosing:
                choosing.accept(list(islice(logprobs, len(choosing.labels()))))
        for sequence in running:
            if sequence.result is not None:
                self._release(sequence)
        return [sequence for sequence in running if sequence.result is None]

    def _split(self, running: list[Sequence], options: InferenceConfig) -> list[list[Sequence]]:
        """A large step goes through a pipeline in parts, so that the stages work at once."""
        stages, threshold = (
            self._world.pipeline.size,
            options.inference_batch_times_seqlen_threshold,
        )
        tokens = sum(sequence.tokens_to_compute for sequence in running)
        if stages == 1 or tokens < threshold:
            return [running]
        parts = min(len(running), max(stages, tokens // threshold))
        return [running[part::parts] for part in range(parts)]

    def _pack(self, sequences: list[Sequence], options: InferenceConfig) -> _Work:
        packer = Packer(self._world.device, self._places, self.pool, self.source_pool)
        for sequence in sequences:
            if sequence.placed is None:
                self._pack_question(sequence, packer)
        writing = [sequence for sequence in sequences if isinstance(sequence, DecodeSequence)]
        choosing = [sequence for sequence in sequences if isinstance(sequence, ScoreSequence)]
        for sequence in (*writing, *choosing):
            sequence.pack(packer)
        packed = replace(packer.finish(), may_flash=options.enable_flash_decode is not False)
        return _Work(writing, choosing, packed)

    def _pack_question(self, sequence: Sequence, packer: Packer) -> None:
        task, question = sequence.request.task, sequence.request.question
        text, start = packer.begin(task, question.source, question.text, question.recordings)
        if task in self._first_questions:
            ids, slots = self._first_questions[task]
            start = Placed.cached(slots[: common_length([ids, text[:-1]])])
        elif self._model.shares_prefix and question.source is None:
            # A task's first question stays in the cache. Later ones reuse as much as they share.
            sequence.placed = packer.add_text(text[len(start) :], start)
            before_speech = np.cumprod(question.text != FRAME).sum()
            self._first_questions[task] = text[:before_speech], sequence.placed.keys
            return
        sequence.placed = sequence.extend(packer, text[len(start) :], start)

    def _decide(self, work: _Work, states: Tensor, options: InferenceConfig) -> _Outcome:
        head, count = self._stage.vocabulary, len(work.writing)
        outcome = _Outcome([], [])
        if work.writing:
            logits = head.whole_logits(states[:count])
            logprobs = logits.log_softmax(dim=1)
            tokens = next_tokens(logits, [writing.draw() for writing in work.writing], options)
            outcome.tokens.extend(tokens.tolist())
            outcome.logprobs.extend(logprobs.gather(1, tokens[:, None])[:, 0].tolist())
        if work.choosing:
            labels = np.concatenate([choosing.labels() for choosing in work.choosing])
            losses, _ = score_tokens(
                head, states[count:], states.new_tensor(labels, dtype=torch.long)
            )
            outcome.logprobs.extend((-losses).tolist())
        return outcome

    def _release(self, sequence: Sequence) -> None:
        assert sequence.placed is not None
        self.pool.free(sequence.own_slots)
        if self.source_pool is not None and sequence.placed.source is not None:
            self.source_pool.free(sequence.placed.source)


def _result(item: Sequence | Generation) -> Generation | None:
    return item if isinstance(item, Generation) else item.result
