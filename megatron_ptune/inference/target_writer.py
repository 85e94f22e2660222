"""The interface for targets that take a pass of the backbone, with another prompt or none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.prompts.prompted_stage import PromptedStage


@dataclass(frozen=True)
class LoadedBackbone:
    """The backbone of a run or an evaluation, on which targets are written."""

    model: PromptedStage
    backbone: Backbone
    fingerprint: str | None
    tokenizer: Tokenizer
    cache_folder: Path
    kv_cache_tokens: int | None
    parents: Mapping[str, StoredTask] = field(default_factory=dict)
    """The stored task that each of a run's tasks starts from, if any."""


class TargetWriter(Protocol):
    """Gives one task's rows their targets, once the weights are loaded. All ranks call it alike."""

    def prepare(self, split: str, rows: Examples, scored_in: BatchSizes | None) -> None:
        """Work out the rows' targets, and with a batch size to score in, their baselines too."""

    def complete(self, example: Example) -> Example:
        """Return the example with what was prepared for it, if anything."""

    def written_rows(self, rows: Examples) -> Iterator[dict[str, Any]]:
        """Yield the answers that it wrote for these rows, for people to read."""
