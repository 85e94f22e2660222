"""transformers' own class for a causal model, built without weights."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from megatron_ptune.pretrained.protocol import Weights
from megatron_ptune.utils.errors import UserError

ATTENTION = "ptune"
"""The implementation that calls the function of `attending_with`. transformers gives it no mask."""

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_EXPERTS_KEY = re.compile(r".*\.(\d+)\.\w+\.weight")

_attend: ContextVar[Callable[..., Any]] = ContextVar("attend")


def register_attention(name: str) -> None:
    """Makes `name` an implementation that calls the function of `attending_with`."""
    AttentionInterface.register(name, lambda *args, **options: _attend.get()(*args, **options))


register_attention(ATTENTION)


@contextmanager
def attending_with(function: Callable[..., Any]) -> Iterator[None]:
    """Has this thread's layers attend through a function of transformers' attention interface."""
    token = _attend.set(function)
    try:
        yield
    finally:
        _attend.reset(token)


def config_of(settings: str) -> Any:
    """Returns transformers' config for settings in JSON."""
    values = PreTrainedConfig._decode_special_floats(json.loads(settings))
    return AutoConfig.for_model(**values)


def empty_model(settings: str, device: torch.device) -> Any:
    """Returns the model of a config in JSON, with all that a checkpoint holds as meta parameters.

    The buffers that it computes itself, such as rotary frequencies, are on `device`.
    """
    config = config_of(settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
        )
    computed = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    with torch.device("cpu"):
        for name, buffer in computed.items():
            # If one were left unset, zeros would be alike on both sides of a proof.
            unset = torch.nan if buffer.is_floating_point() else 0
            set_attribute(model, name, torch.full_like(buffer, unset, device="cpu"))
        for module in model.modules():
            module._is_hf_initialized = False
        model.initialize_weights()
    for name, buffer in dict(model.named_buffers(remove_duplicate=False)).items():
        held = buffer.to(device) if name in computed else nn.Parameter(buffer, requires_grad=False)
        set_attribute(model, name, held)
    for name, scalar in [(name, x) for name, x in model.named_parameters() if not x.ndim]:
        set_attribute(model, name, nn.Parameter(scalar[None], requires_grad=False))
    return model.requires_grad_(False).eval()


def set_attribute(model: nn.Module, path: str, value: object) -> None:
    """Puts a module or a tensor at a dotted path."""
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether a module is of transformers' experts interface."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def stored_keys(settings: str, weights: Weights) -> dict[str, str]:
    """Returns the checkpoint's keys, by the names that the model has for them.

    An expert's own tensors get the names of `StackedExperts`. What transformers skips is left out.
    """
    model = empty_model(settings, torch.device("cpu"))
    state, by_kind = model.state_dict(), defaultdict(list)
    for transform in get_model_conversion_mapping(model):
        by_kind[isinstance(transform, WeightRenaming)].append(transform)
    renamings, converters = by_kind[True], by_kind[False]
    skipped = [*model._keys_to_ignore_on_load_unexpected, *_draft_layers(json.loads(settings))]
    computed, found = dict(model.named_buffers()), {}
    for key in weights:
        new, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if new not in state and key in state:  # a name that is the model's own already
            new, pattern = key, None
        if new not in state and (new in computed or any(re.search(x, new) for x in skipped)):
            continue
        if pattern is not None:
            converter = next(x for x in converters if pattern in x.source_patterns)
            new = _experts_key(key, new, pattern, converter, weights.name)
        found[new] = key
    return found


def _draft_layers(settings: dict[str, Any]) -> list[str]:
    """Returns patterns for the layers of multi-token prediction, which follow the model's own."""
    first, count = (settings.get(x) or 0 for x in ("num_hidden_layers", "num_nextn_predict_layers"))
    return [rf"\blayers\.{first + number}\." for number in range(count)]


def _experts_key(key: str, target: str, pattern: str, converter: WeightConverter, name: str) -> str:
    expert = _EXPERTS_KEY.fullmatch(key)
    if expert is None or [type(x).__name__ for x in converter.operations] not in _STACKING:
        raise UserError(
            f"{name}: transformers rearranges {key} as it loads, which is not implemented. Load "
            "the model there, and save it with save_pretrained(save_original_format=False)."
        )
    module, _, projection = target.rpartition(".")
    if projection == "gate_up_proj" and len(converter.source_patterns) > 1:
        projection = ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
    return f"{module}.{expert[1]}.{projection}.weight"
