"""Hugging Face PEFT's prompt-tuning, p-tuning and prefix-tuning adapters."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.prompt import EMBEDDINGS, Prompt, layer_name
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import read_json_object

CONFIG = "adapter_config.json"

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_KEY = "prompt_embeddings"
_METHODS = {
    "PROMPT_TUNING": "prompt-tuning",
    "P_TUNING": "p-tuning",
    "PREFIX_TUNING": "prefix-tuning",
}


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._folder, settings = folder, read_json_object(folder / CONFIG)
        kind, task = settings.get("peft_type"), settings.get("task_type")
        if kind not in _METHODS or task not in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
            raise UserError(
                f"{folder} is a {kind} adapter for {task}. Only {', '.join(_METHODS)} for "
                "CAUSAL_LM or SEQ_2_SEQ_LM hold a prompt that can be imported."
            )
        self.method = _METHODS[kind]
        self.backbone: str = settings.get("base_model_name_or_path") or ""
        self.revision: str | None = settings.get("revision")
        self.is_for_t5 = task == "SEQ_2_SEQ_LM"
        self._layers: int = settings.get("num_layers") or 0
        self.length = settings.get("num_virtual_tokens")

    def prompt(self, architecture: Architecture) -> Prompt:
        from megatron_ptune.pretrained.weight_files import read_tensors

        path = next(filter(Path.is_file, (self._folder / name for name in _WEIGHTS)), None)
        if path is None or _KEY not in (tensors := read_tensors(path)):
            raise UserError(f"{self._folder} has no {_WEIGHTS[0]} with {_KEY}. Copy it again.")
        # For T5 it may hold twice as many rows, of which PEFT reads the first half.
        table = tensors[_KEY].float().numpy()[: self.length]
        if self.method != "prefix-tuning":
            return {EMBEDDINGS: table}
        shape = (self._layers, 2, architecture.key_heads, architecture.head_size)
        if table.shape[1:] != (np.prod(shape),) or self._layers < architecture.decoder_layers:
            raise UserError(
                f"{self._folder} is for a backbone with other layers or heads. Give the one that "
                "it was tuned on with --backbone PATH."
            )
        layers, stride = table.reshape(len(table), *shape), _stride(architecture)
        return {
            layer_name(architecture.encoder_layers + n): layers[:, stride * n % self._layers]
            for n in range(architecture.decoder_layers)
        }


def _stride(architecture: Architecture) -> int:
    """For T5, PEFT deals a prefix's layers to self- and cross-attention in turn, going round
    twice, and then drops those of cross-attention.
    """
    return 2 if architecture.has_encoder else 1


def adapter_files(
    prompt: Prompt, architecture: Architecture, backbone: str, revision: str | None
) -> dict[str, bytes]:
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
        table = table.repeat(stride := _stride(architecture), axis=1).reshape(len(table), -1)
        settings = {
            "peft_type": "PREFIX_TUNING",
            "token_dim": architecture.key_heads * architecture.head_size,
            "num_attention_heads": architecture.key_heads,
            "num_layers": stride * len(layers),
            "num_transformer_submodules": stride,
        }
    settings |= {
        "task_type": "SEQ_2_SEQ_LM" if architecture.has_encoder else "CAUSAL_LM",
        "base_model_name_or_path": backbone,
        "revision": revision,
        "num_virtual_tokens": len(table),
        "inference_mode": True,
    }
    weights = safetensors.numpy.save({_KEY: np.ascontiguousarray(table)}, {"format": "pt"})
    return {CONFIG: json.dumps(settings, indent=1).encode(), _WEIGHTS[0]: weights}
