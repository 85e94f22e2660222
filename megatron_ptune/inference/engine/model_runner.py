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
from megatron_ptune.inference.engine.cache_manager import CachedSequence, CacheManager
from megatron_ptune.inference.engine.cache_size import states_beside
from megatron_ptune.inference.engine.grammars import update_masks
from megatron_ptune.inference.engine.logprobs import read_tokens, score_labels, scored
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sampling import next_tokens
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

    def start(self, request_id: Hashable, request: Request, seed: int) -> SequenceState:
        """Returns a request's sequence, limited so that alone it fits the cache."""
        size = self.manager.cache.size
        room = size - len(request.input)
        if room < 0:
            raise UserError(
                f"{request.origin} needs {len(request.input):,} tokens of the KV cache, which "
                f"holds {size:,}. Raise model.kv_cache_tokens."
            )
        self._registry.acquire(request.task)
        sequence: CachedSequence
        if request.input.choices:
            sequence = ScoreSequence(request_id, request)
            self._max_slots[sequence] = len(request.input)
            return sequence
        if request.params.max_tokens > room + 1:  # the last token takes no slot
            request = replace(request, params=replace(request.params, max_tokens=room + 1))
        generator = _generator(request, seed)
        sequence = DecodeSequence(
            request_id, request, self._tokenizer, generator, self._world.device
        )
        self._max_slots[sequence] = len(request.input) + request.params.max_tokens
        return sequence

    def reserve(self, sequence: SequenceState, budget: int) -> int:
        allocations = self.manager.allocations
        if sequence not in allocations:
            running = (x.request.task for x in allocations)
            if not self._registry.adapters.has_room(sequence.request.task, running):
                return 0
        return self.manager.reserve(_cached(sequence), budget)

    def free(self, sequence: SequenceState) -> None:
        self.manager.free(_cached(sequence))

    def release(self, sequence: SequenceState) -> None:
        self._registry.release(sequence.request.task)
        del self._max_slots[sequence]
        self.free(sequence)

    def recover(self, sequences: Sequence[SequenceState]) -> None:
        for task in dict.fromkeys(sequence.request.task for sequence in sequences):
            self.manager.evict_task(task)

    def shrink(self) -> None:
        if self.manager.allocations:
            return
        self.manager = self._new_manager(self.manager.cache.size)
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

    def forget(self, task: str) -> None:
        self.manager.evict_task(task)

    def execute(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> list[StepOutput]:
        if self._graphs is not None:
            self.manager.make_room(self._max_slots.values(), limits.max_sequences)
        packer = StepPacker(self._model, self._registry, self.manager)
        bank, pipeline = self._registry.adapters, self._world.pipeline
        # Each adapter that ran singly would need CUDA graphs of its own.
        singly = self._graphs is None or len(bank) == 1
        adapters = bank.hold([x.request.task for x in sequences], singly=singly)
        works = packer.pack(list(map(_cached, sequences)), limits, adapters)

        def finish(work: Work, states: Tensor) -> tuple[Tensor, list[ScoredToken]]:
            # Masks are worked out while the GPU runs the layers, by the rank whose draws count.
            if work is works[0] and self._world.holds_results:
                matchers = [x.matcher for each in works for x in each.drawing if x.matcher]
                update_masks(matchers, self._tokenizer)
            return states, self._tokens(work, states)

        tokens = run_pipeline(self._world, works, self._forward, finish, backward=False)
        tokens = pipeline.broadcast_object(tokens, source=pipeline.size - 1)
        return [x for pair in zip(works, tokens, strict=True) for x in _outputs(*pair)]

    def _new_manager(self, size: int) -> CacheManager:
        return CacheManager(self._model, self._registry, size, self._max_states)

    def _forward(self, work: Work, received: Tensor | None) -> Tensor:
        if self._graphs is None:
            return self._model(work.microbatch(), received, work.prompts, work.adapters)
        prefill, drawn = work.prefill, len(work.drawing)
        prompts = {} if prefill is None else self._model.stacked(prefill, work.prompts)
        states, *logits = self._graphs(
            work.decode, prefill, drawn, received, prompts, work.adapters
        )
        work.logits = logits[0][:drawn] if logits else None
        return states

    def _tokens(self, work: Work, states: Tensor) -> list[ScoredToken]:
        tokens = self._with_objections(work, self._draw(work, states)) + self._score(work, states)
        if not any(x.request.params.final_states for x in (*work.drawing, *work.scoring)):
            return tokens
        raw = states[: len(tokens)].cpu().contiguous().view(torch.uint8).numpy()
        return [token._replace(state=state) for token, state in zip(tokens, raw, strict=True)]

    def _draw(self, work: Work, states: Tensor) -> list[ScoredToken]:
        """Returns the next tokens. One from logits that are not finite has a NaN logprob."""
        if not work.drawing:
            return []
        params = [sequence.request.params for sequence in work.drawing]
        logits = work.logits
        if logits is None:
            logits = self._model.stage.vocabulary.whole_logits(states[: len(params)])
        work.logits = None  # a pipeline's other microbatches need the memory
        unpenalised = logits.log_softmax(dim=1) if any(x.logprobs for x in params) else None
        zero_or_nan = 0 * logits.amax(dim=1)
        sampling = [sequence.sampling_state() for sequence in work.drawing]
        chosen = next_tokens(logits, sampling, self._model.stage.runtime.kernels.race_times)
        self._world.tensor.broadcast_(chosen)  # a GPU's sums vary, and ranks must not part
        if unpenalised is None:
            return read_tokens(chosen, zero_or_nan)
        return scored(unpenalised, chosen, max(x.top_logprobs for x in params))

    def _with_objections(self, work: Work, tokens: list[ScoredToken]) -> list[ScoredToken]:
        """Returns the tokens with their grammars' objections.

        One rank judges for all, since a grammar's limit on time could part them.
        """
        matchers = [sequence.matcher for sequence in work.drawing]
        if not any(matchers):
            return tokens
        if self._world.holds_results:
            tokens = [
                token
                if matcher is None
                else token._replace(objection=matcher.objection_to(token.id))
                for matcher, token in zip(matchers, tokens, strict=True)
            ]
        return self._world.tensor.broadcast_object(tokens)

    def _score(self, work: Work, states: Tensor) -> list[ScoredToken]:
        if not work.scoring:
            return []
        labels = np.concatenate(list(work.scoring.values()), dtype=np.int64)
        top = max(sequence.request.params.top_logprobs for sequence in work.scoring)
        head, states = self._model.stage.vocabulary, states[len(work.drawing) :][: len(labels)]
        return score_labels(head, states, to_device(labels, states.device), top)


def _generator(request: Request, seed: int) -> torch.Generator | None:
    if request.params.is_greedy:
        return None
    if request.params.seed is not None:
        source, text = request.input.encoder_ids, request.input.decoder_ids
        content = (b"" if source is None else source.tobytes()) + text.tobytes()
        seed = derive_seed(request.params.seed, content.hex())
    return torch.Generator().manual_seed(seed)


def _outputs(work: Work, tokens: list[ScoredToken]) -> Iterator[StepOutput]:
    remaining = iter(tokens)
    drawn: dict[CachedSequence, list[ScoredToken]] = {x: [next(remaining)] for x in work.drawing}
    scores = {x: list(islice(remaining, len(labels))) for x, labels in work.scoring.items()}
    for sequence in drawn | scores:
        if any(math.isnan(x.logprob) for x in drawn.get(sequence, []) + scores.get(sequence, [])):
            origin = sequence.request.origin
            problem = f"The backbone's output is not finite for {origin}. Raise trainer.precision."
            yield StepOutput(sequence.request_id, error=PtuneError(problem))
        elif isinstance(sequence, ScoreSequence):
            yield sequence.accept_scores(scores[sequence])
        else:
            sequence.accept_scores(scores.get(sequence, ()))
            yield from map(sequence.accept, drawn.get(sequence, ()))


def _cached(sequence: SequenceState) -> CachedSequence:
    assert isinstance(sequence, DecodeSequence | ScoreSequence)
    return sequence
