"""A run's start: the stored task that it continues, or else the bare backbone."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.rows import Row, TokenIds
from megatron_ptune.formats.storage.archive import StoredTask


@dataclass(frozen=True)
class Start:
    """A task with the prompt and adapter that it had before its run, if any."""

    task: TaskSpec
    prompt: Prompt

    @classmethod
    def of(cls, task: TaskSpec, parent: StoredTask | None) -> Self:
        if parent is None:
            return cls(task.untuned(), {})
        before, splits = parent.spec, task.template.virtual_token_splits
        if before.virtual_tokens not in (0, task.virtual_tokens):
            splits = (before.virtual_tokens, *[0] * (len(splits) - 1))
        template = replace(task.template, virtual_token_splits=splits)
        spec = replace(task, template=template, depth=before.depth, has_adapter=before.has_adapter)
        return cls(spec, parent.prompt)

    @property
    def title(self) -> str:
        return "the parent" if self.prompt else "the untuned model"

    def row(self, row: Row) -> Row:
        """Returns a row with the same text, and with the start's virtual tokens."""
        start, answer = np.split(row.decoder_ids, [row.answer_start])
        start = self._with_own_prompt(start)
        source = None if row.encoder_ids is None else self._with_own_prompt(row.encoder_ids)
        bare = replace(row, encoder_ids=source, decoder_ids=start, answer_start=len(start))
        return replace(bare.answered_with(answer), continuations=row.continuations)

    def _with_own_prompt(self, ids: TokenIds) -> TokenIds:
        is_virtual, count = ids < 0, self.task.virtual_tokens
        if is_virtual.sum() in (0, count):
            return ids
        return np.insert(ids[~is_virtual], is_virtual.argmax(), ~np.arange(count))
