"""What an import or export format decides, and the registry of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.prompt import Prompt
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.specs.template import FIRST_MARKER
from megatron_ptune.storage.archive import StoredEncoder, StoredTask
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.registry import Registry

INPUTS_ONLY = "it takes input vectors, and a deep prompt is keys and values. Use prompt-tuning"


@dataclass(frozen=True, kw_only=True)
class Export:
    """Some tasks that a format has agreed to hold."""

    tasks: Sequence[StoredTask]
    backbone: Backbone
    tokenizer: Tokenizer
    provenance: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ForeignPrompts:
    """What another tool's files say, before the user's overrides and the backbone are looked at."""

    origin: Path
    settings: dict[str, Any]
    """Keys of the config's `model`, with a task template for each prompt."""
    revision: str | None = None
    """Of the backbone that `settings` names."""
    method: str
    is_for_t5: bool | None
    """None if the files do not say."""
    prompts: Callable[[Architecture], Sequence[Prompt]]
    encoder: StoredEncoder | None = None
    check_backbone: Callable[[Backbone, Tokenizer], None] | None = None
    """Refuses one that lacks something which the prompts were tuned with."""


class Format(ABC):
    listed_at: ClassVar[int] = 1
    """Lists of formats go by this, and then by name."""
    loads_in_place: ClassVar[bool] = False
    """Whether its files can stand wherever an archive can, without `ptune import`."""

    @abstractmethod
    def unsupported_reason(self, task: TaskSpec, architecture: Architecture) -> str | None:
        """Why a task that generates text cannot be exported, and what would let it."""

    def why_not_together(self, tasks: Sequence[TaskSpec]) -> str | None:
        """The message, if one export cannot hold all of these."""
        return None

    @abstractmethod
    def files(self, export: Export, output: Path) -> dict[Path, bytes]:
        """What to write for `--output`."""

    def recognises(self, path: Path) -> bool:
        """A format that can be imported overrides this and `read`."""
        return False

    def read(self, path: Path) -> ForeignPrompts:
        raise NotImplementedError


FORMATS: Registry[Format] = Registry("megatron_ptune.interop.formats")


def format_names() -> list[str]:
    return sorted(FORMATS, key=lambda name: FORMATS[name].listed_at)


def plain_template(name: str, length: Any) -> dict[str, Any]:
    """For a prompt that came without one."""
    return {
        "taskname": name,
        "prompt_template": f"{FIRST_MARKER}{{input}} {{output}}",
        "total_virtual_tokens": length,
        "answer_field": "output",
        "answer_only_loss": True,
    }
