"""What stays in the KV cache for each task: its deep prompt, and its first input.

Later inputs reuse as many of the first one's tokens as they share. That covers the prompt and the
template's start without parsing either.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.batching.kv_cache import KVCache
from megatron_ptune.data.rows import EXTERNAL, TokenIds
from megatron_ptune.kernels.attention.plan import Indices
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.specs.prompt import layer_name
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.utils.prefixes import common_length


@dataclass(frozen=True)
class _Prefix:
    ids: TokenIds
    keys: Indices
    slots: Indices
    """Those of `keys` that are not the deep prompt's."""


class PrefixCache:
    def __init__(self, cache: KVCache, stage: Stage) -> None:
        self._cache, self._stage = cache, stage
        self._prefixes: dict[str | None, _Prefix] = {}
        self.deep_prompts: dict[str | None, Indices] = {}

    def __contains__(self, task: str | None) -> bool:
        return task in self._prefixes

    def hold_deep_prompt(self, task: TaskSpec, parts: Mapping[str, Tensor]) -> None:
        if task.name in self.deep_prompts:
            return
        stage, runtime = self._stage, self._stage.runtime
        slots = self._cache.allocate(task.template.virtual_tokens)
        on_device = to_device(slots, runtime.world.device)
        for layer in stage.layer_numbers:
            if layer >= stage.architecture.encoder_layers:
                self._cache.write(layer, on_device, parts[layer_name(layer)].to(runtime.dtype))
        self.deep_prompts[task.name] = slots

    def insert(self, task: str | None, ids: TokenIds, keys: Indices, slots: Indices) -> None:
        """It takes over the `slots`. Attachments all have one id, so sharing ends at the first."""
        shareable = int(np.cumprod(ids != EXTERNAL).sum())
        self._prefixes[task] = _Prefix(ids[:shareable], keys, slots)

    def match(self, task: str | None, ids: TokenIds) -> Indices:
        """The keys of what the ids start with, less their last token, whose state is needed."""
        prefix = self._prefixes[task]
        return prefix.keys[: common_length([prefix.ids, ids[:-1]])]

    def evict_prefix(self, task: str | None) -> None:
        if task in self._prefixes:
            self._cache.free(self._prefixes.pop(task).slots)

    def evict_task(self, task: str) -> None:
        self.evict_prefix(task)
        if task in self.deep_prompts:
            self._cache.free(self.deep_prompts.pop(task))
