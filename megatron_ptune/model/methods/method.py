"""What a method tells the rest of the code about the arrays that it trains."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import Depth, Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.utils.registry import Registry

RateGroup = Literal["prompt", "module", "adapter"]


@dataclass(frozen=True, kw_only=True)
class ArraySpec:
    """One trained array of a task: its shape, where it lives, and how it is updated."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole array, as it is stored."""
    layer: int
    """The pipeline stage that has this layer holds it."""
    split_dim: int | None = None
    """The dimension that is divided over TP, if any."""
    follows_key_heads: bool = False
    """Whether that is divided as the key/value heads are, which ranks may repeat, or evenly."""
    tp_reduction: Literal["mean", "sum"] = "mean"
    """Where each TP rank holds all of it: whether each gets the whole gradient, or a term of it."""
    rate_group: RateGroup = "prompt"
    """Its learning rate: the prompts', `model.optim.module_lr` or the adapters'."""
    per_token: bool = False
    """Whether its first dimension is the virtual tokens."""
    scaled_by_head: bool = False
    """Whether each head's values are trained in units of their initial size."""


ArraySpecs = dict[str, ArraySpec]


class NewTask(NamedTuple):
    """What decides the arrays of a task that is about to be trained."""

    spec: TaskSpec
    has_head: bool
    external_width: int | None
    """The width of the embeddings of its rows' attachments, if they have any."""
    lora_ranks: frozenset[tuple[str, int]] = frozenset()
    """The projections that its adapter changes, each with its rank."""


class Method(ABC):
    """One kind of trained arrays, with the sizes that one task gives them. A task may have several.

    Each is one module of this package, which adds its class to `METHODS`. It needs no torch.
    """

    stored_names: ClassVar[re.Pattern[str]]
    """Matches the names of its arrays on any backbone, since an archive is read without one."""

    @classmethod
    @abstractmethod
    def planned(cls, task: NewTask) -> Self | None:
        """The method as a new task trains it, or None if the task does not."""

    @classmethod
    @abstractmethod
    def stored(cls, prompt: Prompt) -> Self | None:
        """The method as a task's finished arrays have it, or None if they do not."""

    @abstractmethod
    def arrays(self, architecture: Architecture) -> Iterable[ArraySpec]:
        """The arrays that it trains on a backbone."""

    def placeholders(self, architecture: Architecture) -> Iterable[ArraySpec]:
        """The arrays that a stage needs as zeros, and that are neither trained nor stored."""
        return ()


@dataclass(frozen=True)
class PromptMethod(Method):
    """A method that gives a task virtual tokens. A task has at most one."""

    virtual_tokens: int
    depth: Depth


METHODS = Registry[type[Method]]("megatron_ptune.model.methods")
