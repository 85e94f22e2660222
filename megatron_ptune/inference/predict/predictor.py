"""A loaded backbone with finished prompts: it answers and scores rows over all replicas."""

import secrets
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, tee
from typing import TypeVar

from torch import Tensor

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.rows import Row
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.cache_size import tokens_that_fit
from megatron_ptune.inference.engine.engine import Engine
from megatron_ptune.inference.engine.model_runner import ModelRunner
from megatron_ptune.inference.engine.pooling_runner import PoolingRunner
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.model.prompts.prompt_registry import PromptRegistry
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.tasks.objective import RowScore

_Item = TypeVar("_Item")

# Replicas exchange their results after this many batches each, which keeps memory flat.
_BATCHES_PER_EXCHANGE = 16
# Finished rows wait for a slow one before them, but not without limit.
_BATCHES_HELD_BACK = 64


class Predictor:
    """A loaded backbone with its tasks, which answers and scores rows.

    Every rank calls each method with the same arguments, and gets the same results.
    """

    def __init__(
        self,
        model: PromptedStage,
        tokenizer: Tokenizer,
        tasks: Iterable[TaskSpec],
        prompts: Mapping[str, Prompt],
        cache_tokens: int | None = None,
    ) -> None:
        self.model, self.world = model, model.world
        self._registry = PromptRegistry(model.stage)
        self._cache_tokens = cache_tokens
        self.runner: ModelRunner | PoolingRunner
        if model.stage.architecture.generates:
            cache_tokens = cache_tokens or tokens_that_fit(model.stage)
            self.runner = ModelRunner(model, self._registry, tokenizer, cache_tokens)
        else:
            self.runner = PoolingRunner(model, self._registry)
        for task in tasks:
            self.add_task(task, prompts.get(task.name))

    def add_task(self, task: TaskSpec, prompt: Prompt | None) -> None:
        self._registry.add(task, prompt)

    def update_task(self, task: TaskSpec, parts: Mapping[str, Tensor] | None) -> None:
        """Replace a task and its prompt, and evict the prefixes and states of the old one.

        `parts` are this rank's, on its device. They must not change until the next update.
        """
        self._registry.update(task, parts)
        self.runner.forget(task.name)

    def remove_task(self, name: str) -> None:
        self._registry.remove(name)
        self.runner.forget(name)

    def is_in_use(self, task: str) -> bool:
        return self._registry.is_in_use(task)

    def fit_cache(self) -> None:
        """Empty the KV cache, and limit it by the memory that is free now, unless it has a size."""
        if isinstance(self.runner, ModelRunner):
            self.runner.reset_cache(self._cache_tokens or tokens_that_fit(self.model.stage))

    def free_cache(self) -> None:
        """Give back the memory of the KV cache, of recurrent states and of decoding's graphs."""
        if isinstance(self.runner, ModelRunner):
            self.runner.reset_cache(self.runner.manager.cache.size)

    def new_engine(self, limits: EngineLimits) -> Engine:
        """Returns an empty engine for this replica."""
        entropy = self.world.everyone.broadcast_object(secrets.randbits(63))
        return Engine(self.runner, limits, entropy + self.world.data.rank)

    def score(self, rows: Sequence[Row], micro_rows: int) -> list[RowScore]:
        bank, scores = self._registry.adapters, list[RowScore]()
        for turn in bank.turns([row.task for row in rows]):
            tasks, prompts = self._registry.select(row.task for row in rows[turn])
            runner = BatchRunner(self.model, tasks, micro_rows, bank.hold(tasks))
            scores += runner.score(rows[turn], prompts)
        return scores

    def answer(
        self,
        items: Iterable[_Item],
        request_for: Callable[[_Item], Request | Generation],
        limits: EngineLimits,
    ) -> Iterator[tuple[_Item, Generation]]:
        """Yields each item with its answer, in order. Items are read only as they are needed."""
        engine, replicas = self.new_engine(limits), self.world.data
        if replicas.size == 1:
            asked, told = tee(items)
            for answer, item in zip(
                answer_in_order(engine, map(request_for, asked)), told, strict=True
            ):
                yield item, answer
            return
        remaining = iter(items)
        window_size = _BATCHES_PER_EXCHANGE * limits.max_sequences * replicas.size
        while window := list(islice(remaining, window_size)):
            requests = map(request_for, window[replicas.rank :: replicas.size])
            by_replica = replicas.all_gather_object(list(answer_in_order(engine, requests)))
            for number, item in enumerate(window):
                yield item, by_replica[number % replicas.size][number // replicas.size]


def answer_in_order(
    engine: Engine, requests: Iterable[Request | Generation]
) -> Iterator[Generation]:
    """Yields the engine's answers in order. One given in place of a request passes through."""
    batch_size, numbered = engine.limits.max_sequences, enumerate(requests)
    unsent: deque[int] = deque()
    results: dict[Hashable, Generation] = {}
    try:
        while True:
            room = min(
                batch_size - engine.num_unfinished, _BATCHES_HELD_BACK * batch_size - len(unsent)
            )
            for number, request in islice(numbered, room):
                unsent.append(number)
                if isinstance(request, Generation):
                    results[number] = request
                else:
                    engine.add_request(number, request)
            if not unsent:
                return
            for output in engine.step():
                if output.error is not None:
                    raise output.error
                if output.result is not None:
                    results[output.request_id] = output.result
            while unsent and unsent[0] in results:
                yield results.pop(unsent.popleft())
    finally:
        for number in unsent:
            engine.abort(number)
