"""An ordinary Hugging Face model folder, in which the virtual tokens are added tokens."""

from pathlib import Path
from typing import Any

import numpy as np

from megatron_ptune.config.inference import BEAM_OPTIONS
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import EMBEDDINGS
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.formats.added_tokens import AddedTokens
from megatron_ptune.formats.converters.hf.config import CLASSES, equivalent_config
from megatron_ptune.formats.converters.hf.task_chat_template import chat_template
from megatron_ptune.formats.format import FORMATS, INPUTS_ONLY, READS_IDS, Content, Export, Format
from megatron_ptune.formats.prompt_text import as_template, placed_parts
from megatron_ptune.formats.usage import USAGE, json_file, usage_of
from megatron_ptune.model.families import is_transformers
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_LOADED_PATTERNS = ("model*.safetensors*", "pytorch_model*", "*.model")


class HuggingFaceFormat(Format):
    """`--format hf`: the backbone, with prompts among its embeddings and any adapter merged."""

    listed_at = -1
    holds_adapters = True
    leaves_out_tasks = True

    def unsupported_reason(self, task: TaskSpec, architecture: Architecture) -> str | None:
        if task.depth not in (None, "input"):
            return INPUTS_ONLY
        if task.depth and architecture.layers_read_ids:
            return READS_IDS
        if task.depth and architecture.head_bias and architecture.generic:
            return "the backbone's head has a bias, which added tokens lack. Export it as peft"
        if task.tokenizer is not None:
            return "it was tuned with another tokenizer than its archive's. Export its own archive"
        if not (is_transformers(architecture) or equivalent_config(architecture)):
            return "transformers has no model that computes what this backbone does. Use ptune"
        return None

    def files(self, export: Export, output: Path) -> dict[Path, Content]:
        backbone, specs = export.backbone, [task.spec for task in export.tasks]
        tokens = AddedTokens(export.tokenizer, backbone.architecture.vocab_size, specs)
        encoders = [row_encoder_for(x, export.tokenizer, backbone.architecture) for x in specs]
        placed = {
            encoder.task.name: placed_parts(encoder, tokens, whole=True)
            for encoder in encoders
            if encoder.task.template.chat_template is None
        }
        for name in (name for name, parts in placed.items() if parts is None):
            logger.warning(
                f"No text gives the tokens that {name!r} was tuned with, since the tokenizer adds "
                "a space at a marker. Send token ids, or tune with a space beside each marker."
            )
        usage: dict[str, Any] = usage_of(export) | {
            "virtual_tokens": tokens.spellings,
            "prompts": {name: parts and as_template(parts) for name, parts in placed.items()},
        }
        token_ids = _token_ids(export, usage)
        config = _config(export, tokens.ids.stop) | token_ids
        files: dict[str, Content] = {
            "config.json": json_file(config),
            "generation_config.json": json_file(_generation(export, usage, tokens) | token_ids),
            "chat_template.jinja": chat_template(encoders, tokens, placed).encode(),
            USAGE: json_file(usage),
            **tokens.files(model_max_length=usage["data"]["max_seq_length"]),
            **_weight_files(export, tokens, config["model_type"]),
        }
        # llama.cpp's converter reads this, and not tokenizer.json.
        if not export.has_other_tokenizer and (path := backbone.pretrained.sentencepiece_file()):
            name = "spiece.model" if backbone.architecture.has_encoder else "tokenizer.model"
            files[name] = path.read_bytes()
        for path in (path for pattern in _LOADED_PATTERNS for path in output.glob(pattern)):
            if path.name not in files:
                raise UserError(f"{path} would be loaded too. Remove it, or name another --output.")
        return {output / name: content for name, content in files.items()}


def _config(export: Export, vocab_size: int) -> dict[str, Any]:
    architecture = export.backbone.architecture
    own = export.backbone.pretrained.config
    config = dict(own if is_transformers(architecture) else equivalent_config(architecture) or {})
    config |= {"vocab_size": vocab_size, "tie_word_embeddings": False}
    config = {key: x for key, x in config.items() if key not in ("auto_map", "quantization_config")}
    generic = architecture.generic
    config["architectures"] = [generic.class_name if generic else CLASSES[config["model_type"]]]
    if architecture.has_encoder:
        config["scale_decoder_outputs"] = False  # the head's weights have the scale
    return config


def _token_ids(export: Export, usage: dict[str, Any]) -> dict[str, Any]:
    special, stops = export.tokenizer.special, usage["stop_token_ids"]
    ids = {
        "bos_token_id": special.bos,
        "eos_token_id": stops[0] if len(stops) == 1 else stops,
        "pad_token_id": special.eos if special.pad is None else special.pad,
    }
    opening = usage["decoder_opening_ids"]
    return ids | ({"decoder_start_token_id": opening[0]} if opening else {})


def _generation(export: Export, usage: dict[str, Any], tokens: AddedTokens) -> dict[str, Any]:
    """Returns the generation config, with the first task's decoding."""
    task, rules = export.tasks[0].spec, dict(export.backbone.token_rules)
    decoding, added = task.decoding, range(export.backbone.architecture.vocab_size, tokens.ids.stop)
    rules["suppress_tokens"] = [*rules.get("suppress_tokens", ()), *added]
    if len(opening := usage["decoder_opening_ids"]) > 1:
        rules["forced_bos_token_id"] = opening[1]
    rules |= {"do_sample": decoding.samples, "repetition_penalty": decoding.repetition_penalty}
    if longest := decoding.tokens_to_generate or task.tokens_to_generate:
        rules["max_new_tokens"] = longest
    if decoding.min_tokens_to_generate:
        rules["min_new_tokens"] = decoding.min_tokens_to_generate
    if decoding.num_beams > 1:
        rules |= decoding.model_dump(include=set(BEAM_OPTIONS))
    if decoding.samples:
        rules |= {"temperature": decoding.temperature or 1.0, "top_k": decoding.top_k}
        rules["top_p"] = decoding.top_p or 1.0
    return rules


def _weight_files(export: Export, tokens: AddedTokens, family: str) -> dict[str, Content]:
    import torch

    from megatron_ptune.formats.converters.hf.safetensors_stream import safetensors_files
    from megatron_ptune.formats.converters.hf.weights import hf_tensors

    architecture = export.backbone.architecture
    none = np.empty((0, architecture.hidden_size), np.float32)
    prompts = np.concatenate([task.prompt.get(EMBEDDINGS, none) for task in export.tasks])
    prompts = prompts / architecture.embedding_scale
    # A tokenizer may have more tokens than its backbone has rows.
    rows = np.pad(prompts, ((tokens.first_id - architecture.vocab_size, 0), (0, 0)))
    weights = export.checked_weights()
    weights.keeps_centering = is_transformers(architecture)
    tensors = hf_tensors(weights, architecture, family, torch.tensor(rows))
    if architecture.generic:
        from megatron_ptune.formats.converters.hf.generic_weights import as_published

        tensors = as_published(tensors, export.backbone)
    return safetensors_files(tensors)


FORMATS.register("hf", HuggingFaceFormat())
