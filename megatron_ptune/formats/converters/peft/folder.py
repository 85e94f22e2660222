"""A PEFT adapter's folder, and what it may hold that an archive has no place for."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ptune.config.limits import read_json_settings
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.families import weight_map
from megatron_ptune.model.families.family import TensorSource
from megatron_ptune.pretrained.protocol import Weights
from megatron_ptune.utils.errors import UserError, first_few
from megatron_ptune.utils.text_files import read_json_object

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_OLD_WEIGHTS = "adapter_model.bin"


class AdapterFolder:
    """The settings and the tensors that PEFT has saved."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, read_json_settings(path / CONFIG)

    @cached_property
    def tensors(self) -> dict[str, "Tensor"]:
        from megatron_ptune.pretrained.weight_files import read_tensors  # it needs torch

        for name in (WEIGHTS, _OLD_WEIGHTS):
            if (self.path / name).is_file():
                return read_tensors(self.path / name)
        raise UserError(f"{self.path} has no {WEIGHTS}. Copy it again.")

    def check_backbone(
        self, is_tuned: Callable[[str], object], backbone: Backbone, tokenizer: Tokenizer
    ) -> None:
        """Refuse one that lacks the folder's added tokens, or its tensors that were not tuned."""
        extras = {key: tensor for key, tensor in self.tensors.items() if not is_tuned(key)}
        _check_extra_tensors(self.path, extras, backbone)
        _check_added_tokens(self.path, tokenizer)
        _check_end_token(self.path, tokenizer)


def text_key(name: str) -> str:
    """Returns a name as the text model has it alone. In a multimodal one it stands further in."""
    return name.replace("language_model.", "")


def _check_extra_tensors(folder: Path, extras: Mapping[str, "Tensor"], backbone: Backbone) -> None:
    """Refuse tensors that an adapter holds beside its own, unless the backbone has them.

    They come from `modules_to_save`, or from embeddings that were resized or saved on request.
    """
    if not extras:
        return
    weights = backbone.pretrained.weights(backbone.architecture)
    sources = [source for parts in weight_map(backbone.architecture).values() for source in parts]
    changed = [
        key for key, tensor in extras.items() if not _has_same(weights, sources, key, tensor)
    ]
    if changed:
        raise UserError(
            f"{folder} holds {first_few(changed)} besides its adapter, and {backbone.folder.name} "
            "does not have the same. They come from modules_to_save or resized embeddings. Save a "
            "copy of the backbone with these tensors and the adapter's tokenizer, and give it with "
            "--backbone."
        )


def _has_same(weights: Weights, sources: list[TensorSource], key: str, tensor: "Tensor") -> bool:
    # LoRA wraps the model once more than a prompt does.
    keys = [text_key(key).removeprefix(prefix) for prefix in ("base_model.", "base_model.model.")]
    # The backbone may have it under another prefix, or as the tensor that it is tied to.
    aliases = [alias for x in sources if set(keys) & set(x.candidates) for alias in x.candidates]
    found = next((name for name in (*keys, *aliases) if name in weights), None)
    if found is None:
        return False
    return tensor.equal(weights.read(found, (slice(None),)).to(tensor.dtype))


def _check_added_tokens(folder: Path, tokenizer: Tokenizer) -> None:
    """Refuse an adapter whose tokenizer adds tokens that the backbone's lacks.

    A backbone with spare embeddings takes new tokens without any change to its tensors.
    """
    added = _added_tokens(folder)
    if not added:
        return
    definition = json.loads(tokenizer.spec.definition)
    known = {token["content"]: token["id"] for token in definition["added_tokens"]}
    missing = [repr(token) for token, id_ in added.items() if known.get(token) != id_]
    if missing:
        raise UserError(
            f"The tokenizer in {folder} adds {first_few(missing)}, and the backbone's does not. "
            f"To use the adapter's, add model.tokenizer.type={folder}."
        )


def _check_end_token(folder: Path, tokenizer: Tokenizer) -> None:
    """Refuse an adapter that was tuned to end with another token, as TRL's `eos_token` does it."""
    path, eos = folder / "tokenizer_config.json", tokenizer.special.eos
    theirs = read_json_object(path).get("eos_token") if path.is_file() else None
    theirs = theirs.get("content") if isinstance(theirs, dict) else theirs
    ours = None if eos is None else tokenizer.spell([eos])
    if theirs not in (None, ours):
        raise UserError(
            f"The tokenizer in {folder} ends with {theirs!r}, and the backbone's with {ours!r}. "
            f"To use the adapter's, add model.tokenizer.type={folder}."
        )


def _added_tokens(folder: Path) -> dict[str, int]:
    whole, only_added = folder / "tokenizer.json", folder / "added_tokens.json"
    if whole.is_file():
        return {x["content"]: x["id"] for x in read_json_object(whole).get("added_tokens", [])}
    return read_json_object(only_added) if only_added.is_file() else {}
