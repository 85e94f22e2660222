"""What an import or export format decides, and the registry of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import FIRST_MARKER
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.storage.archive import StoredEncoder, StoredTask
from megatron_ptune.formats.storage.matching import check_backbone, record_backbone
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.registry import Registry

if TYPE_CHECKING:
    from megatron_ptune.model.loading.whole_weights import WholeWeights

Content = bytes | Iterable[bytes | memoryview]
"""A file's content: whole, or a piece at a time."""

READS_IDS = "the backbone's layers look up token ids, which its prompt lacks. Use ptune, or a LoRA"
INPUTS_ONLY = "it takes input vectors, and a deep prompt is keys and values. Use prompt-tuning"


@dataclass(frozen=True, kw_only=True)
class Export:
    """The tasks to export, with the backbone and the tokenizer that they run on."""

    tasks: Sequence[StoredTask]
    backbone: Backbone
    tokenizer: Tokenizer
    provenance: Mapping[str, Any]
    tuned_on: BackboneRecord
    weight_format: WeightFormat = field(default_factory=WeightFormat)
    allow_other_backbone: bool = False
    has_other_tokenizer: bool = False
    """Whether `model.tokenizer` named one."""

    def checked_weights(self) -> "WholeWeights":
        """Returns the weights that the prompts run on, for a format that holds them too."""
        from megatron_ptune.model.loading.whole_weights import WholeWeights  # it needs torch

        if self.weight_format.fp8 or self.weight_format.integer_products:
            key = "fp8" if self.weight_format.fp8 else "integer_products"
            raise UserError(
                f"The prompts were tuned through {self.weight_format}, which this format cannot "
                f"compute. To export them without, set model.{key}=false, and evaluate them so."
            )
        weights = WholeWeights(self.backbone, self.weight_format.quantization)
        found = record_backbone(self.backbone, weights.fingerprint())
        check_backbone(self.tuned_on, found, insist=self.allow_other_backbone)
        for task in self.tasks:  # one with an adapter is exported alone
            weights.merge(task.prompt)
        return weights


@dataclass(frozen=True, kw_only=True)
class ForeignPrompts:
    """What another tool's files say, before the user's overrides and the backbone are looked at."""

    origin: Path
    settings: dict[str, Any]
    """Keys of the config's `model`, with a task template for each prompt."""
    revision: str | None = None
    """The revision of the backbone that `settings` names."""
    method: str
    is_for_t5: bool | None
    """Whether the backbone has an encoder, or None if the files do not say."""
    prompts: Callable[[Backbone], Sequence[Prompt]]
    encoder: StoredEncoder | None = None
    check_backbone: Callable[[Backbone, Tokenizer], None] | None = None
    """Refuses one that lacks something which the prompts were tuned with."""
    may_chat: bool = False
    """Whether its one task came without a template, and is a chat if there is a chat template."""
    chat_template: str | None = None
    """The chat template that came with it, which takes the place of the backbone's."""


class Format(ABC):
    """Another tool's file format, which prompts are exported to and perhaps imported from."""

    listed_at: ClassVar[int] = 1
    """Lists of formats go by this, and then by name."""
    loads_in_place: ClassVar[bool] = False
    """Whether its files can stand wherever an archive can, without `ptune import`."""
    generates: ClassVar[bool] = True
    """Whether it is for tasks that write text, or for BERT's."""
    holds_backbone: ClassVar[bool] = True
    """Whether its files have the backbone's weights too, or its user loads them."""
    holds_adapters: ClassVar[bool] = False
    """Whether it takes a task's adapter: as it is, or merged into the backbone that it holds."""
    leaves_out_tasks: ClassVar[bool] = False
    """Whether it takes those tasks that it can hold, when the user has chosen none."""
    occasional_files: ClassVar[tuple[str, ...]] = ()
    """Those of its folder that only some tasks have. An earlier export's must not stay."""
    single_task_file: ClassVar[str | None] = None
    """What messages call its file, such as "A graph", if that holds only one task."""

    @abstractmethod
    def unsupported_reason(self, task: TaskSpec, architecture: Architecture) -> str | None:
        """Returns why a task cannot be exported and what would let it, or else None."""

    @abstractmethod
    def files(self, export: Export, output: Path) -> Mapping[Path, Content]:
        """Returns the files to write for `--output`."""

    def recognises(self, path: Path) -> bool:
        """Returns whether `read` takes the path. A format that can be imported overrides both."""
        return False

    def read(self, path: Path) -> ForeignPrompts:
        raise NotImplementedError


FORMATS: Registry[Format] = Registry("megatron_ptune.formats.converters")


def format_names() -> list[str]:
    """Returns the names of all formats, in the order in which messages list them."""
    return sorted(FORMATS, key=lambda name: FORMATS[name].listed_at)


def plain_settings(length: Any) -> dict[str, Any]:
    """Returns the keys of `model` for a lone task that came with none but its prompt's length."""
    data = {"bos_after_prompt": True} if length != 0 else {"tokenization_version": 2}
    return {"task_templates": [plain_template("adapter", length)], "data": data}


def plain_template(name: str, length: Any) -> dict[str, Any]:
    """Returns the task template of a prompt that came without one."""
    return {
        "taskname": name,
        "prompt_template": ("" if length == 0 else FIRST_MARKER) + "{input} {output}",
        "total_virtual_tokens": length,
        "answer_field": "output",
        "answer_only_loss": True,
    }
