"""Hugging Face PEFT's adapters: prompt tuning, p-tuning, prefix tuning and LoRA."""

from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.tokenization.chat_template import for_transformers, read_chat_template
from megatron_ptune.formats.converters.peft import lora, prompts
from megatron_ptune.formats.converters.peft.folder import CONFIG, WEIGHTS, AdapterFolder
from megatron_ptune.formats.format import FORMATS, Export, ForeignPrompts, Format, plain_settings
from megatron_ptune.formats.usage import USAGE, describe_usage, json_file, stored_usage
from megatron_ptune.model.families import is_transformers
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.utils.errors import UserError

_CHAT_TEMPLATE = "chat_template.jinja"
_METHODS = {
    "PROMPT_TUNING": "prompt-tuning",
    "P_TUNING": "p-tuning",
    "PREFIX_TUNING": "prefix-tuning",
    "LORA": "lora",
}


class PeftFormat(Format):
    """`--format peft`: the folder of one prompt, or of one LoRA."""

    listed_at = 0
    holds_backbone = False
    holds_adapters = True
    occasional_files = (_CHAT_TEMPLATE,)
    single_task_file = "A PEFT adapter"

    def unsupported_reason(self, task: TaskSpec, architecture: Architecture) -> str | None:
        if not is_transformers(architecture):
            return "PEFT cannot load a NeMo or Megatron backbone"
        if task.depth is None:
            return None
        if task.has_adapter:
            return "a PEFT adapter is a prompt or a LoRA, and this task has both. Tune one alone"
        return prompts.why_no_prompt(task, architecture)

    def files(self, export: Export, output: Path) -> dict[Path, bytes]:
        (task,), backbone = export.tasks, export.backbone
        if task.spec.has_adapter:
            settings, tensors = lora.written_lora(task.prompt, backbone)
        else:
            settings, tensors = prompts.written_prompt(task.prompt, backbone.architecture)
        settings |= {
            "task_type": "SEQ_2_SEQ_LM" if backbone.architecture.has_encoder else "CAUSAL_LM",
            "base_model_name_or_path": backbone.folder.lasting_name,
            "revision": backbone.folder.revision,
            "inference_mode": True,
        }
        tensors = {key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
        files = {
            output / CONFIG: json_file(settings),
            output / WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}),
            output / USAGE: describe_usage(export),
        }
        # The adapter may have been tuned with another template than the backbone's.
        if task.spec.depth is None and (source := task.spec.template.chat_template):
            files[output / _CHAT_TEMPLATE] = for_transformers(source).encode()
        return files

    def recognises(self, path: Path) -> bool:
        return (_folder_of(path) / CONFIG).is_file()

    def read(self, path: Path) -> ForeignPrompts:
        folder = AdapterFolder(_folder_of(path))
        kind, task = folder.settings.get("peft_type"), folder.settings.get("task_type")
        if kind not in list(_METHODS) or task not in ("CAUSAL_LM", "SEQ_2_SEQ_LM", None):
            raise UserError(
                f"{folder.path} is a {kind} adapter for {task}. Only {', '.join(_METHODS)} for "
                "CAUSAL_LM or SEQ_2_SEQ_LM can be imported."
            )
        is_lora, usage = kind == "LORA", stored_usage(folder.path / USAGE)
        if is_lora:
            lora.check_settings(folder)
        read = lora.read_lora if is_lora else prompts.read_prompt
        is_tuned = lora.FACTOR.fullmatch if is_lora else prompts.KEY.__eq__
        length = 0 if is_lora else folder.settings.get("num_virtual_tokens")
        backbone = folder.settings.get("base_model_name_or_path") or ""
        return ForeignPrompts(
            origin=folder.path,
            settings=(usage or plain_settings(length)) | {"language_model_path": backbone},
            revision=folder.settings.get("revision"),
            method=f"{_METHODS[str(kind)]} (from PEFT)",
            is_for_t5=None if task is None else task == "SEQ_2_SEQ_LM",
            prompts=lambda backbone: [read(folder, backbone.architecture)],
            check_backbone=partial(folder.check_backbone, is_tuned),
            may_chat=is_lora and usage is None,
            chat_template=read_chat_template(ModelFolder(str(folder.path))) if is_lora else None,
        )


def _folder_of(path: Path) -> Path:
    return path.parent if path.name.startswith("adapter_") and path.is_file() else path


FORMATS.register("peft", PeftFormat())
