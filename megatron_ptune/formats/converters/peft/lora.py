"""PEFT's LoRA, which vLLM and SGLang load too."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.formats.converters.peft.folder import CONFIG, AdapterFolder, text_key
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.projections import Projection, projections
from megatron_ptune.pretrained.text_model import text_config
from megatron_ptune.utils.errors import UserError, first_few

FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")

_MERGE = "Merge it into its backbone with PEFT's merge_and_unload, and use that as a backbone"
# What is read here, what the tensors show, and what acts only in training. Any other setting that
# is on may be a variant of LoRA which computes something else.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "runtime_config", "megatron_core"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "bias", "modules_to_save", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "qalora_group_size"),
}
# The others, such as PiSSA, change the backbone's own weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_DEFAULT_RANK_AND_ALPHA = 8


def check_settings(folder: AdapterFolder) -> None:
    """Refuse by name a setting under which PEFT computes anything but W + BA."""
    unknown = [key for key, value in folder.settings.items() if value and key not in _UNDERSTOOD]
    if folder.settings.get("init_lora_weights") not in _PLAIN_STARTS:
        unknown.insert(0, "init_lora_weights")
    if unknown:
        setting = f"{unknown[0]}: {folder.settings[unknown[0]]}"
        raise UserError(f"{folder.path} has {setting}, which an archive cannot hold. {_MERGE}.")


def read_lora(folder: AdapterFolder, architecture: Architecture) -> Prompt:
    """Returns the adapter that a folder holds, with its scale folded into B."""
    by_module: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for key, tensor in folder.tensors.items():
        if found := FACTOR.fullmatch(key):
            by_module[found[1]][found[2]] = tensor.float().numpy()
    known = {name: x for x in projections(architecture) for name in _module_names(x)}
    adapter, others = Prompt(), list[str]()
    for module, factors in by_module.items():
        if [x.ndim for x in factors.values()] != [2, 2]:
            raise UserError(f"{folder.path} lacks one of the factors of {module}. Copy it again.")
        a, b = factors["A"], factors["B"]
        projection = known.get(text_key(module))
        if projection is None:
            others += [module] if b.any() else []  # a tower for images has seen no text
            continue
        if (a.shape[1:], b.shape) != ((projection.inputs,), (projection.outputs, len(a))):
            raise UserError(
                f"{folder.path} is for a backbone whose {module} has another size. Give the one "
                "that it was tuned on with --backbone PATH."
            )
        scaled = np.float32(_scale(folder, module, len(a))) * b[_their_rows(projection)]
        adapter |= dict(zip(projection.array_names, (a, scaled), strict=True))
    if others:
        raise UserError(
            f"{folder.path} adapts {first_few(others)}. Adapters change only the linears of the "
            f"backbone's attention and MLPs, and no embedding, head or expert. {_MERGE}."
        )
    if not adapter:
        raise UserError(f"{folder.path} holds no LoRA of a layer. Save it again.")
    _check_targets(folder, architecture, adapter)
    return adapter


def written_lora(
    adapter: Prompt, backbone: Backbone
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Returns PEFT's settings and tensors. Ranks are padded to one, since vLLM reads no pattern."""
    adapted = [x for x in projections(backbone.architecture) if x.array_names[0] in adapter]
    rank = max(len(adapter[x.array_names[0]]) for x in adapted)
    is_nested = text_config(backbone.folder.settings("config.json")) is not None
    modules, tensors = [], {}
    for projection in adapted:
        module = _module_name(projection)
        modules.append(module.replace("model.", "model.language_model.") if is_nested else module)
        a, b = (adapter[name] for name in projection.array_names)
        spare, in_their_order = (0, rank - len(a)), b[_their_rows(projection).argsort()]
        key = f"base_model.model.{modules[-1]}"
        tensors[f"{key}.lora_A.weight"] = np.pad(a, (spare, (0, 0)))
        tensors[f"{key}.lora_B.weight"] = np.pad(in_their_order, ((0, 0), spare))
    settings = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": adapted[0].parts[0].source.transposed,
        "target_modules": modules if is_nested else _targets(modules, backbone.architecture),
    }
    return settings, tensors


def _check_targets(folder: AdapterFolder, architecture: Architecture, adapter: Prompt) -> None:
    """Refuse factors for other modules than a list of targets selects, as on a deeper backbone."""
    settings, targets = folder.settings, folder.settings.get("target_modules")
    if not isinstance(targets, list) or settings.get("exclude_modules"):
        return
    endings = tuple(f".{text_key(str(target))}" for target in targets)
    for projection in projections(architecture):
        is_target = any(f".{name}".endswith(endings) for name in _module_names(projection))
        is_adapted = projection.array_names[0] in adapter
        is_missing = is_target and not is_adapted and settings.get("layers_to_transform") is None
        if is_missing or (is_adapted and not is_target):
            raise UserError(
                f"{folder.path}: its target_modules and its tensors disagree on "
                f"{_module_name(projection)}. Give the backbone that it was tuned on with "
                f"--backbone PATH, and the {CONFIG} that came with it."
            )


def _module_names(projection: Projection) -> list[str]:
    return [key.removesuffix(".weight") for key in projection.parts[0].source.keys]


def _module_name(projection: Projection) -> str:
    """Returns its name in the transformers class that has the head."""
    return projection.parts[0].source.transformers_key.removesuffix(".weight")


def _targets(modules: Collection[str], architecture: Architecture) -> list[str]:
    """Returns the modules' last names, as is usual, unless those would select others too."""
    short = dict.fromkeys(module.rpartition(".")[2] for module in modules)
    selected = [x for x in projections(architecture) if _module_name(x).rpartition(".")[2] in short]
    has_experts_too = architecture.experts and any(x.is_among("mlp") for x in selected)
    selects_more = len(selected) > len(modules) or has_experts_too or any(map(str.isdigit, short))
    return list(modules if selects_more else short)


def _their_rows(projection: Projection) -> NDArray[np.int64]:
    """Returns the module's row for each of ours, which has a part's heads together."""
    rows, turns = np.arange(projection.outputs), projection.parts[0].source.interleaved
    if turns is None:
        return rows
    return rows.reshape(-1, turns.parts, turns.head_size).transpose(1, 0, 2).flatten()


def _scale(folder: AdapterFolder, module: str, rank: int) -> float:
    settings = folder.settings

    def setting(key: str, patterns_key: str) -> Any:
        patterns = (settings.get(patterns_key) or {}).items()
        own = (x for pattern, x in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, settings.get(key, _DEFAULT_RANK_AND_ALPHA))

    try:
        if (stated := setting("r", "rank_pattern")) != rank:
            raise ValueError(f"its rank is {stated!r}, and that of its tensors {rank}")
        alpha = float(setting("lora_alpha", "alpha_pattern"))
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
        raise UserError(
            f"{folder.path / CONFIG} gives {module} no usable scale: {error}. Copy it again."
        ) from None
