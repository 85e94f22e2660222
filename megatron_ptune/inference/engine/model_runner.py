"""One step of a backbone that writes: run the stages, draw the tokens and score the labels."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.beam_search import BeamSequence
from megatron_ptune.inference.engine.cache_manager import CachedSequence, CacheManager
from megatron_ptune.inference.engine.cache_size import states_beside
from megatron_ptune.inference.engine.drafts import Drafter
from megatron_ptune.inference.engine.drawing import TokenDrawer
from megatron_ptune.inference.engine.logprobs import score_labels
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sequences import DecodeSequence, ScoreSequence, SequenceState
from megatron_ptune.inference.engine.step_output import ScoredToken, StepOutput
from megatron_ptune.inference.engine.step_packing import StepPacker, Work
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.graphs.step_graphs import StepGraphs
from megatron_ptune.model.prompts.prompt_registry import PromptRegistry
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.utils.errors import PtuneError, UserError
from megatron_ptune.utils.seeds import derive_seed

_Tokens = tuple[list[list[ScoredToken]], list[ScoredToken]]
"""A microbatch's tokens: those that each of its sequences has drawn, and all that were scored."""


class ModelRunner:
    """The engine's runner for a backbone that generates. Its KV cache outlives any one engine."""

    def __init__(
        self,
        model: PromptedStage,
        registry: PromptRegistry,
        tokenizer: Tokenizer,
        cache_tokens: int,
    ) -> None:
        self._model, self._world = model, model.world
        self._registry, self._tokenizer = registry, tokenizer
        self._max_slots: dict[Hashable, int] = {}
        """The slots that each unfinished sequence may come to need."""
        self.reset_cache(cache_tokens)

    def reset_cache(self, cache_tokens: int) -> None:
        """Start an empty KV cache of that size, and drop the old one's memory and graphs."""
        if self._max_slots:
            raise ValueError("the KV cache has unfinished requests")
        recorder = self._model.recorder
        self._graphs = None if recorder is None else StepGraphs(recorder)
        self._max_states = states_beside(cache_tokens, self._model.stage)
        self.manager = self._new_manager(cache_tokens)
        self._drafter = Drafter(self._world.device.type)

    def start(self, request_id: Hashable, request: Request, seed: int) -> SequenceState:
        """Returns a request's sequence, limited so that alone it fits the cache."""
        size = self.manager.cache.size
        room = size - len(request.input)
        if room < 0:
            raise UserError(
                f"{request.origin} needs {len(request.input):,} tokens of the KV cache, which "
                f"holds {size:,}. Raise model.kv_cache_tokens."
            )
        sequence: CachedSequence
        device, params = self._world.device, request.params
        if request.input.choices:
            sequence, written = ScoreSequence(request_id, request), 0
        elif params.beams > 1:
            self._check_beams(request)
            sequence = BeamSequence(request_id, request, self._tokenizer, device)
            written = params.beams * params.max_tokens
        else:
            written = min(params.max_tokens, room + 1)  # the last token takes no slot
            request = replace(request, params=replace(params, max_tokens=written))
            generator = _generator(request, seed)
            sequence = DecodeSequence(request_id, request, self._tokenizer, generator, device)
        self._registry.acquire(request.task)
        self._max_slots[sequence] = len(request.input) + written
        return sequence

    def reserve(self, sequence: SequenceState, budget: int) -> int:
        allocations = self.manager.allocations
        if sequence not in allocations:
            running = (x.request.task for x in allocations)
            if not self._registry.adapters.has_room(sequence.request.task, running):
                return 0
        # A draft changes the last digits of log-probabilities, which a repeated call should not.
        if isinstance(sequence, DecodeSequence) and not sequence.request.params.logprobs:
            params, room = sequence.request.params, self.manager.room_for_draft(sequence)
            left = params.max_tokens - len(sequence.tokens)
            most = min(params.max_draft_tokens, room, left - 1, budget - 1)
            sequence.draft = self._drafter.propose(sequence, most, len(allocations))
        return self.manager.reserve(_cached(sequence), budget)

    def free(self, sequence: SequenceState) -> None:
        self.manager.free(_cached(sequence))

    def release(self, sequence: SequenceState) -> None:
        self._registry.release(sequence.request.task)
        del self._max_slots[sequence]
        if isinstance(sequence, DecodeSequence):
            self._drafter.release(sequence)
        self.free(sequence)

    def recover(self, sequences: Sequence[SequenceState]) -> None:
        for task in dict.fromkeys(sequence.request.task for sequence in sequences):
            self.manager.evict_task(task)

    def shrink(self) -> None:
        if self.manager.allocations:
            return
        self.manager = self._new_manager(self.manager.cache.size)
        self._drafter = Drafter(self._world.device.type)
        if self._graphs is not None:
            self._graphs.clear()

    def preallocate(self, max_tokens: int, sequences: int, longest: int) -> None:
        """Take the KV cache's memory for good, before any request.

        The slot table takes its own too, for that many `sequences` of at most `longest` tokens.
        """
        self.manager = self._new_manager(min(self.manager.cache.size, max_tokens))
        self.manager.take_all_memory()
        if self._graphs is not None:
            self.manager.make_room([min(longest, self.manager.cache.size)] * sequences, sequences)

    def forget(self, task: str | None) -> None:
        self.manager.evict_task(task)
        self._drafter.forget(task)

    def execute(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> list[StepOutput]:
        if self._graphs is not None:
            self.manager.make_room(self._max_slots.values(), limits.max_sequences)
        packer = StepPacker(self._model, self._registry, self.manager)
        bank, pipeline = self._registry.adapters, self._world.pipeline
        # Each adapter that ran singly would need CUDA graphs of its own.
        singly = self._graphs is None or len(bank) == 1
        adapters = bank.hold([x.request.task for x in sequences], singly=singly)
        works = packer.pack(list(map(_cached, sequences)), limits, adapters)

        matchers = [x.matcher for work in works for x in work.drawing if x.matcher]
        drawer = TokenDrawer(self._model.stage.runtime, self._tokenizer, matchers)

        def finish(work: Work, states: Tensor) -> tuple[Tensor, _Tokens]:
            return states, self._tokens(work, states, drawer)

        tokens = run_pipeline(self._world, works, self._forward, finish, backward=False)
        tokens = pipeline.broadcast_object(tokens, source=pipeline.size - 1)
        return [x for pair in zip(works, tokens, strict=True) for x in self._outputs(*pair)]

    def _outputs(self, work: Work, tokens: _Tokens) -> Iterator[StepOutput]:
        drawn: dict[CachedSequence, list[ScoredToken]] = dict(
            zip(work.drawing, tokens[0], strict=True)
        )
        remaining = iter(tokens[1])
        scores = {x: list(islice(remaining, len(labels))) for x, labels in work.scoring.items()}
        for sequence in drawn | scores:
            new, scored = drawn.get(sequence, []), scores.get(sequence, [])
            if any(math.isnan(token.logprob) for token in new + scored):
                origin = sequence.request.origin
                problem = (
                    f"The backbone's output is not finite for {origin}. Raise trainer.precision."
                )
                yield StepOutput(sequence.request_id, error=PtuneError(problem))
            elif isinstance(sequence, ScoreSequence):
                yield sequence.accept_scores(scored)
            else:
                sequence.accept_scores(scored)
                yield from self._advance(sequence, new) if new else ()

    def _advance(self, sequence: DecodeSequence, drawn: list[ScoredToken]) -> Iterator[StepOutput]:
        if sequence.draft:
            self.manager.truncate(sequence, 1 + len(sequence.draft) - len(drawn))
        self._drafter.observe(sequence, [token.id for token in drawn])
        return sequence.advance(drawn)

    def _check_beams(self, request: Request) -> None:
        params, given, states = request.params, len(request.input), self.manager.states
        needed, size = given + params.beams * (params.max_tokens - 1), self.manager.cache.size
        if needed > size or (states is not None and params.beams > states.max_branches):
            raise UserError(
                f"{request.origin}: the KV cache has no room for {params.beams} beams of "
                f"{params.max_tokens:,} tokens. Lower either, or raise model.kv_cache_tokens."
            )
        threshold = self._model.stage.architecture.longrope_threshold
        if threshold is not None and given <= threshold < given + params.max_tokens - 1:
            raise UserError(
                f"{request.origin}: beams cannot pass position {threshold:,}, where this backbone "
                f"changes its rotations. Lower tokens_to_generate to {threshold - given + 1:,}."
            )

    def _new_manager(self, size: int) -> CacheManager:
        return CacheManager(self._model, self._registry, size, self._max_states)

    def _forward(self, work: Work, received: Tensor | None) -> Tensor:
        # A prefill's recurrences take other launches for each tree of tokens.
        if self._graphs is None or (work.prefill and work.prefill.recurrent_runs):
            return self._model(work.microbatch(), received, work.prompts, work.adapters)
        prefill, drawn = work.prefill, work.drawn_rows
        prompts = {} if prefill is None else self._model.stacked(prefill, work.prompts)
        states, *logits = self._graphs(
            work.decode, prefill, drawn, received, prompts, work.adapters
        )
        work.logits = logits[0][:drawn] if logits else None
        return states

    def _tokens(self, work: Work, states: Tensor, drawer: TokenDrawer) -> _Tokens:
        drawn, scores = self._draw(work, states, drawer), self._score(work, states)
        if not any(x.request.params.final_states for x in (*work.drawing, *work.scoring)):
            return drawn, scores
        rows = states[: work.drawn_rows + len(scores)]
        raw = rows.cpu().contiguous().view(torch.uint8).numpy()
        drawn = [[token._replace(state=raw[token.row]) for token in tokens] for tokens in drawn]
        pairs = zip(scores, raw[work.drawn_rows :], strict=True)
        return drawn, [token._replace(state=state) for token, state in pairs]

    def _draw(self, work: Work, states: Tensor, drawer: TokenDrawer) -> list[list[ScoredToken]]:
        if not work.drawing:
            return []
        logits, work.logits = work.logits, None  # a pipeline's other microbatches need the memory
        if logits is None:
            logits = self._model.stage.vocabulary.whole_logits(states[: work.drawn_rows])
        return drawer.draw(work.drawing, logits)

    def _score(self, work: Work, states: Tensor) -> list[ScoredToken]:
        if not work.scoring:
            return []
        labels = np.concatenate(list(work.scoring.values()), dtype=np.int64)
        top = max(sequence.request.params.top_logprobs for sequence in work.scoring)
        head, states = self._model.stage.vocabulary, states[work.drawn_rows :][: len(labels)]
        return score_labels(head, states, to_device(labels, states.device), top)


def _generator(request: Request, seed: int) -> torch.Generator | None:
    if request.params.is_greedy:
        return None
    if request.params.seed is not None:
        source, text = request.input.encoder_ids, request.input.decoder_ids
        content = (b"" if source is None else source.tobytes()) + text.tobytes()
        seed = derive_seed(request.params.seed, content.hex())
    return torch.Generator().manual_seed(seed)


def _cached(sequence: SequenceState) -> CachedSequence:
    assert isinstance(sequence, DecodeSequence | ScoreSequence)
    return sequence
