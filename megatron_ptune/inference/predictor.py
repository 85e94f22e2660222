"""A loaded backbone with finished prompts: it answers and scores rows over all replicas."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, tee
from typing import TypeVar

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.rows import Row
from megatron_ptune.inference.engine import Engine
from megatron_ptune.inference.pooling_runner import Reader
from megatron_ptune.inference.requests import Generation, Request
from megatron_ptune.objectives.base import RowScore
from megatron_ptune.objectives.choice import objective_for
from megatron_ptune.objectives.reading import ReadingObjective
from megatron_ptune.prompts.parts import local_parts
from megatron_ptune.specs.prompt import Prompt, depths_of
from megatron_ptune.tokenization.tokenizer import Tokenizer

Item = TypeVar("Item")

# Replicas exchange their results after this many batches each, which keeps memory flat.
_BATCHES_PER_EXCHANGE = 16


class Predictor:
    """Every rank calls each method with the same arguments, and gets the same results."""

    def __init__(
        self, model: ModelConfig, stage: Stage, tokenizer: Tokenizer, prompts: Mapping[str, Prompt]
    ) -> None:
        self.world = stage.runtime.world
        self._prompts = {task: local_parts(prompt, stage) for task, prompt in prompts.items()}
        self._objective = objective = objective_for(stage, model, depths_of(prompts))
        self.engine: Engine | Reader
        if isinstance(objective, ReadingObjective):
            self.engine = Reader(objective, self._prompts)
        else:
            self.engine = Engine(objective.model, tokenizer, self._prompts)

    def score(self, rows: Sequence[Row], micro_rows: int) -> list[RowScore]:
        return self._objective.score(rows, self._prompts, micro_rows)

    def answer(
        self,
        items: Iterable[Item],
        request_for: Callable[[Item], Request | Generation],
        options: InferenceConfig,
    ) -> Iterator[tuple[Item, Generation]]:
        """Each item with its answer, in order. Items are read only as they are needed."""
        world, replicas = self.world, self.world.data
        if replicas.size == 1:
            entropy = world.everyone.broadcast_object(secrets.randbits(63))
            asked, told = tee(items)
            answers = self.engine.run(map(request_for, asked), options, entropy)
            yield from ((item, answer) for answer, item in zip(answers, told, strict=True))
            return
        remaining, size = (
            iter(items),
            _BATCHES_PER_EXCHANGE * options.max_batch_size * replicas.size,
        )
        while window := list(islice(remaining, size)):
            entropy = world.everyone.broadcast_object(secrets.randbits(63)) + replicas.rank
            own = map(request_for, window[replicas.rank :: replicas.size])
            by_replica = replicas.all_gather_object(list(self.engine.run(own, options, entropy)))
            for number, item in enumerate(window):
                yield item, by_replica[number % replicas.size][number // replicas.size]
