"""PEFT's prompt tuning, p-tuning and prefix tuning."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import EMBEDDINGS, Prompt, layer_name
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.tokenization.chat_template import may_start_with_bos
from megatron_ptune.formats.converters.peft.folder import WEIGHTS, AdapterFolder
from megatron_ptune.formats.format import READS_IDS
from megatron_ptune.utils.errors import UserError

KEY = "prompt_embeddings"


def why_no_prompt(task: TaskSpec, architecture: Architecture) -> str | None:
    """Returns why PEFT could not run a task's prompt as it was tuned, or else None."""
    template, row_format = task.template, task.row_format
    if task.depth == "layers" and architecture.has_encoder:
        return "PEFT's prefixes reach only T5's decoder, and this one is in the encoder too"
    if reason := _why_they_differ(architecture, is_prefix=task.depth != "input"):
        return reason
    window = min(architecture.windows, default=row_format.max_seq_length)
    if task.global_keys and window < row_format.max_seq_length:
        return (
            "PEFT's prefixes leave a sliding window, and this one stays visible. Both give the "
            f"same on shorter rows: if yours are, set model.data.max_seq_length={window}"
        )
    if not template.starts_with_its_only_marker:
        return "PEFT puts virtual tokens only at the very start. Keep one marker, there"
    if task.depth != "input":
        return None
    has_opening = not (template.chat_format or "{before_system}").startswith("{before_system}")
    if has_opening or may_start_with_bos(template.chat_template or ""):
        return "PEFT puts virtual tokens before the chat's BOS. Use deep-prompt-tuning"
    if row_format.add_bos and not (row_format.bos_after_prompt or template.is_chat):
        return "PEFT puts virtual tokens before BOS. Tune with model.data.bos_after_prompt=true"
    return None


def read_prompt(folder: AdapterFolder, architecture: Architecture) -> Prompt:
    """Returns the prompt that a folder holds."""
    if KEY not in folder.tensors:
        raise UserError(f"{folder.path} has no {WEIGHTS} with {KEY}. Copy it again.")
    table, length = folder.tensors[KEY].float().numpy(), folder.settings.get("num_virtual_tokens")
    is_prefix = folder.settings["peft_type"] == "PREFIX_TUNING"
    if reason := _why_they_differ(architecture, is_prefix=is_prefix):
        raise UserError(f"{folder.path} cannot be imported: {reason}.")
    if is_prefix:
        return _prefix(folder, table, architecture)
    # For T5 it may hold twice as many rows, of which PEFT generates with the first half.
    is_doubled = architecture.has_encoder and table.shape[:1] == (2 * (length or 0),)
    return {EMBEDDINGS: table[:length] if is_doubled else table}


def _why_they_differ(architecture: Architecture, *, is_prefix: bool) -> str | None:
    """Returns why PEFT's prompts or prefixes and ours differ on a backbone, or else None."""
    if architecture.layers_read_ids:
        return READS_IDS
    if not is_prefix:
        return None
    if architecture.first_attention.centers_keys:
        return "our keys for GPT-NeoX lack a bias that PEFT's prefixes have. Use prompt-tuning"
    if architecture.recurrences:
        return "PEFT's prefixes have no state for recurrent layers. Use prompt-tuning"
    if architecture.generic and not architecture.generic.caches_keys:
        return "PEFT holds this backbone's keys in another form than we do. Use a LoRA"
    return None


def _prefix(
    folder: AdapterFolder, table: NDArray[np.float32], architecture: Architecture
) -> Prompt:
    count = (
        folder.settings.get("num_layers") or architecture.encoder_layers or architecture.num_layers
    )
    shape = (count, 2, architecture.key_heads, architecture.head_size)
    if table.shape[1:] != (np.prod(shape),) or count < architecture.decoder_layers:
        raise UserError(
            f"{folder.path} is for a backbone with other layers or heads. Give the one that "
            "it was tuned on with --backbone PATH."
        )
    layers, stride = table.reshape(len(table), *shape), _stride(architecture)
    submodules = folder.settings.get("num_transformer_submodules")
    if submodules not in (None, stride):
        raise UserError(
            f"{folder.path} has num_transformer_submodules: {submodules}, and a prefix "
            f"for this backbone is implemented only with {stride}. Check --backbone."
        )
    return {
        layer_name(architecture.encoder_layers + n): layers[:, stride * n % count]
        for n in range(architecture.decoder_layers)
    }


def _stride(architecture: Architecture) -> int:
    """Returns how many of PEFT's prefix layers there are for each layer of the decoder.

    For T5, PEFT deals a prefix's layers to self- and cross-attention in turn, going round twice,
    and then drops those of cross-attention.
    """
    return 2 if architecture.has_encoder else 1


def written_prompt(
    prompt: Prompt, architecture: Architecture
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Returns the settings and the tensors of PEFT's adapter for a prompt."""
    settings: dict[str, object] = {
        "peft_type": "PROMPT_TUNING",
        "num_transformer_submodules": 1,
        "token_dim": architecture.hidden_size,
    }
    if EMBEDDINGS in prompt:
        table = prompt[EMBEDDINGS]
    else:
        layers = range(architecture.encoder_layers, architecture.num_layers)
        table = np.stack([prompt[layer_name(layer)] for layer in layers], axis=1)
        stride = _stride(architecture)
        table = table.repeat(stride, axis=1).reshape(len(table), -1)
        settings = {
            "peft_type": "PREFIX_TUNING",
            "token_dim": architecture.key_heads * architecture.head_size,
            "num_attention_heads": architecture.key_heads,
            "num_layers": stride * len(layers),
            "num_transformer_submodules": stride,
        }
    return settings | {"num_virtual_tokens": len(table)}, {KEY: table}
