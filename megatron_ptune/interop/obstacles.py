"""What each export format cannot express. It follows from the config, before any training."""

from typing import Literal

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.task import Depth, TaskConfig
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.template import Field, Text

Format = Literal["peft", "nemo", "npy"]
FORMATS: tuple[Format, ...] = ("peft", "nemo", "npy")

INPUTS_ONLY = "it takes input vectors, and a deep prompt is keys and values. Use prompt-tuning"


def obstacle(
    target: Format,
    task: TaskConfig,
    depth: Depth | None,
    data: DataConfig,
    backbone: Architecture,
    *,
    has_speech: bool,
) -> str | None:
    """Why the task cannot go there, and what would let it; None if it can."""
    if depth is None:
        return "the task has no prompt"
    if has_speech or task.objective != "generation":
        return f"it has no place for {'a projector' if has_speech else task.objective}. Use ptune"
    if target == "peft":
        return _for_peft(task, depth, data, backbone)
    if depth != "input":
        return INPUTS_ONLY
    return _for_nemo(task, data) if target == "nemo" else None


def _for_peft(
    task: TaskConfig, depth: Depth, data: DataConfig, backbone: Architecture
) -> str | None:
    if backbone.family == "megatron":
        return "PEFT cannot load a .nemo backbone"
    if depth == "layers" and backbone.has_encoder:
        return "PEFT's prefixes reach only T5's decoder, and this one is in the encoder too"
    if not task.starts_with_its_only_marker:
        return "PEFT puts virtual tokens only at the very start. Keep one marker, there"
    if depth != "input":
        return None
    if task.is_chat and not (task.chat_format or "").startswith("{before_system}"):
        return "PEFT puts virtual tokens before the chat's BOS. Use deep-prompt-tuning"
    if data.add_bos and not (data.bos_after_prompt or task.is_chat):
        return "PEFT puts virtual tokens before BOS. Tune with model.data.bos_after_prompt=true"
    return None


def _for_nemo(task: TaskConfig, data: DataConfig) -> str | None:
    if task.is_chat:
        return "NeMo has no chat templates. Write the turns out in a prompt_template"
    if data.add_bos and data.bos_after_prompt:
        return "NeMo puts BOS first. Tune without model.data.bos_after_prompt"
    if any(isinstance(part, Text) and set(part.text) & set("{}") for part in task.parts):
        return "NeMo's templates have no literal braces"
    if task.answer_field and task.parts[-1] != Field(task.answer_field):
        return "NeMo needs the answer to end the template"
    return None
