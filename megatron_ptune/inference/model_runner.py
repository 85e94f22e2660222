"""One step of a backbone that writes: pack the sequences, run the stages, and draw the tokens."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.batching.kv_cache import KVCache
from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.packing import Caches, PackedSequence, Packer, PromptOffsets
from megatron_ptune.inference.prefix_cache import PrefixCache
from megatron_ptune.inference.requests import Request
from megatron_ptune.inference.sampling import next_tokens
from megatron_ptune.inference.sequences import DecodeSequence, ScoreSequence, SequenceState
from megatron_ptune.kernels.loss import score_tokens
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.prompts.parts import Parts
from megatron_ptune.prompts.prompt_registry import PromptRegistry
from megatron_ptune.prompts.prompted_stage import PromptedStage
from megatron_ptune.specs.engine_limits import EngineLimits
from megatron_ptune.specs.prompt import layer_name
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import PtuneError
from megatron_ptune.utils.seeds import derive_seed


@dataclass(frozen=True)
class _Work:
    """The sequences that go through the stages together."""

    decoding: list[DecodeSequence]
    scoring: list[ScoreSequence]
    microbatch: Microbatch
    prompts: Parts
    """Only of the tasks that it prefills, so a step's cost does not grow with those loaded."""


@dataclass(frozen=True)
class _Drawn:
    tokens: list[int]
    logprobs: list[float]
    """Of those tokens, and then of the choices' tokens."""


class ModelRunner:
    """It owns the KV cache, which outlives any one engine."""

    def __init__(
        self, model: PromptedStage, registry: PromptRegistry, tokenizer: Tokenizer
    ) -> None:
        self._model, self._world = model, model.world
        self._registry, self._tokenizer = registry, tokenizer
        self._running: set[SequenceState] = set()
        self._empty_caches()

    def start(self, request_id: Hashable, request: Request, seed: int) -> SequenceState:
        self._registry.acquire(request.task)
        if request.input.choices:
            return ScoreSequence(request_id, request)
        generator = self._generator(request, seed)
        return DecodeSequence(request_id, request, self._tokenizer, generator, self._world.device)

    def release(self, sequence: SequenceState) -> None:
        self._registry.release(sequence.request.task)
        self._free_slots(sequence)

    def forget(self, task: str) -> None:
        self._prefixes.evict_task(task)

    def execute(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> None:
        new_prefixes = {x.request.task for x in sequences if x.request.task not in self._prefixes}
        self._running.update(sequences)
        try:
            works = [self._pack(part, limits) for part in self._split(sequences, limits)]
            drawn = self._run(works)
        except BaseException:
            for sequence in sequences:
                self._free_slots(sequence)
            for task in new_prefixes:  # their slots may be half written
                self._prefixes.evict_prefix(task)
            if not self._running:  # after running out of memory, a smaller batch can then fit
                self._empty_caches()
            raise
        for work, outcome in zip(works, drawn, strict=True):
            logprobs = iter(outcome.logprobs)
            for decoding, token in zip(work.decoding, outcome.tokens, strict=True):
                decoding.accept(token, next(logprobs))
            for scoring in work.scoring:
                scoring.accept(list(islice(logprobs, len(scoring.labels))))

    def _empty_caches(self) -> None:
        stage = self._model.stage
        self.kv_cache = KVCache()
        self.source_cache = KVCache() if stage.architecture.has_encoder else None
        self._prefixes = PrefixCache(self.kv_cache, stage)

    def _free_slots(self, sequence: SequenceState) -> None:
        if sequence not in self._running:
            return
        self._running.remove(sequence)
        self.kv_cache.free(sequence.slots)
        source = None if sequence.packed is None else sequence.packed.source
        if self.source_cache is not None and source is not None:
            self.source_cache.free(source)

    def _generator(self, request: Request, seed: int) -> torch.Generator | None:
        if request.params.is_greedy:
            return None
        if request.params.seed is not None:
            source, text = request.input.source, request.input.text
            content = (b"" if source is None else source.tobytes()) + text.tobytes()
            seed = derive_seed(request.params.seed, content.hex())
        return torch.Generator(self._world.device).manual_seed(seed)

    def _split(
        self, sequences: Sequence[SequenceState], limits: EngineLimits
    ) -> list[Sequence[SequenceState]]:
        stages, threshold = self._world.pipeline.size, limits.pipeline_split_tokens
        tokens = sum(sequence.tokens_to_compute for sequence in sequences)
        if stages == 1 or tokens < threshold:
            return [sequences]
        parts = min(len(sequences), max(stages, tokens // threshold))
        return [sequences[part::parts] for part in range(parts)]

    def _pack(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> _Work:
        joining = [sequence for sequence in sequences if sequence.packed is None]
        tasks, parts = self._registry.select(x.request.task for x in joining if x.request.task)
        prompts = {name: self._uncached_parts(tasks[name], parts[name]) for name in parts}
        caches = Caches(self.kv_cache, self.source_cache, self._prefixes.deep_prompts)
        packer = Packer(self._world.device, PromptOffsets(tasks.values()), caches)
        for sequence in joining:
            self._prefill(sequence, packer)
        decoding = [sequence for sequence in sequences if isinstance(sequence, DecodeSequence)]
        scoring = [sequence for sequence in sequences if isinstance(sequence, ScoreSequence)]
        for active in decoding + scoring:
            active.pack(packer)
        microbatch = replace(packer.finish(), may_flash=limits.flash_decode is not False)
        return _Work(decoding, scoring, microbatch, prompts)

    def _uncached_parts(self, task: TaskSpec, parts: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The decoder reads a deep prompt from the KV cache, where this puts it."""
        if task.depth == "input":
            return parts
        self._prefixes.hold_deep_prompt(task, parts)
        architecture = self._model.stage.architecture
        cached = set(map(layer_name, range(architecture.encoder_layers, architecture.num_layers)))
        return {name: part for name, part in parts.items() if name not in cached}

    def _prefill(self, sequence: SequenceState, packer: Packer) -> None:
        task, given = sequence.request.task, sequence.request.input
        ids, start = packer.begin(task, given.source, given.text, given.attachments)
        if self._model.can_share_prefix and task not in self._prefixes:
            # The task's first input: its slots are the prefix cache's, and outlive the sequence.
            sequence.packed = whole = packer.add_text(ids[len(start) :], start)
            self._prefixes.insert(task, given.text, whole.keys, whole.keys[len(start) :])
            return
        if task in self._prefixes:
            start = PackedSequence.cached(self._prefixes.match(task, given.text))
        sequence.packed = sequence.extend(packer, ids[len(start) :], start)

    def _run(self, works: list[_Work]) -> list[_Drawn]:
        pipeline = self._world.pipeline
        drawn = run_pipeline(
            self._world,
            works,
            lambda x, received: self._model(x.microbatch, received, x.prompts),
            lambda x, states: (states, self._draw(x, states)),
            backward=False,
        )
        drawn = pipeline.broadcast_object(drawn, source=pipeline.size - 1)
        for work, outcome in zip(works, drawn, strict=True):
            if any(map(math.isnan, outcome.logprobs)):
                first = (work.decoding or work.scoring)[0]
                raise PtuneError(
                    f"The backbone's output is not finite in the batch of {first.request.origin}. "
                    "Raise trainer.precision."
                )
        return drawn

    def _draw(self, work: _Work, states: Tensor) -> _Drawn:
        head, count = self._model.stage.vocabulary, len(work.decoding)
        tokens: list[int] = []
        logprobs: list[float] = []
        if work.decoding:
            logits = head.whole_logits(states[:count])
            unpenalised = logits.log_softmax(dim=1)
            chosen = next_tokens(logits, [x.sampling_state() for x in work.decoding])
            self._world.tensor.broadcast_(chosen)  # a GPU's sums vary, and ranks must not part
            tokens += chosen.tolist()
            logprobs += unpenalised.gather(1, chosen[:, None])[:, 0].tolist()
        if work.scoring:
            labels = np.concatenate([x.labels for x in work.scoring], dtype=np.int64)
            losses, _ = score_tokens(head, states[count:], to_device(labels, states.device))
            logprobs += (-losses).tolist()
        return _Drawn(tokens, logprobs)
