"""Which published forms of quantised weights can be read."""

from typing import Any

from megatron_ptune.pretrained.model_folder import ModelFolder

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_STRATEGIES = ("tensor", "channel", "group", "block")
_SCALE_BYTES = 4
_BITSANDBYTES_BLOCK = 64
_MXFP4_BLOCK = 32
_PACKINGS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}


def quantization_of(config: dict[str, Any], folder: ModelFolder) -> dict[str, Any] | None:
    """Returns a model's `quantization_config`, or refuses by name a method that is not read."""
    settings = config.get("quantization_config")
    if settings is None:
        return None
    if not isinstance(settings, dict):
        raise folder.error("its quantization_config is no mapping. Restore its config.json")
    if settings.get("load_in_4bit"):
        return settings | {"quant_method": "bitsandbytes"}
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        problem = _problem_of_compressed_tensors(settings)
    elif method in ("gptq", "awq"):
        problem = _problem_of_integers(settings)
    else:
        problem = None if method in ("fp8", "mxfp4") else f"quant_method: {method!r}"
        problem = "load_in_8bit" if settings.get("load_in_8bit") else problem
    if problem is not None:
        raise folder.error(
            f"its quantization_config has {problem}, which is not implemented. Name the "
            "unquantised model, and set model.quantization"
        )
    return settings


def weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the schemes of weights in the settings of compressed-tensors."""
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def packing_of(settings: dict[str, Any]) -> str:
    """Returns the name of the way in which a GPTQ or AWQ checkpoint packs its codes."""
    named = (settings.get(key) for key in ("checkpoint_format", "format", "version"))
    default = _PACKINGS[settings["quant_method"]][0]
    return next((x.lower() for x in named if isinstance(x, str)), default)


def is_mxfp4(config: dict[str, Any]) -> bool:
    """Returns whether a model is in MXFP4, which quantises only its experts."""
    return bool((config.get("quantization_config") or {}).get("quant_method") == "mxfp4")


def published_bytes(config: dict[str, Any]) -> float | None:
    """Returns the bytes of a published quantised weight, with its scales; None for others."""
    settings = config.get("quantization_config")
    if settings is None:
        return None
    if settings.get("load_in_4bit"):
        return 0.5 + _SCALE_BYTES / _BITSANDBYTES_BLOCK
    if is_mxfp4(config):
        return 0.5 + _SCALE_BYTES / _MXFP4_BLOCK
    if settings["quant_method"] in _PACKINGS:
        group = settings.get("group_size") or 0
        return settings.get("bits", 4) / 8 + (2 * _SCALE_BYTES / group if group > 0 else 0)
    fp8 = {"num_bits": 8, "block_structure": settings.get("weight_block_size")}
    sizes = []
    for scheme in weight_schemes(settings) or [fp8]:
        group = scheme.get("group_size") or (scheme.get("block_structure") or [0])[-1]
        per_group = _SCALE_BYTES * (1 if scheme.get("symmetric", True) else 2)
        sizes.append(scheme["num_bits"] / 8 + (per_group / group if group > 0 else 0))
    return max(sizes)


def _problem_of_integers(settings: dict[str, Any]) -> str | None:
    method, packing = settings["quant_method"], packing_of(settings)
    if packing not in _PACKINGS[method]:
        return f"the format {packing!r}"
    if settings.get("bits", 4) not in ((4, 8) if method == "gptq" else (4,)):
        return f"bits: {settings['bits']!r}"
    if type(settings.get("group_size", 0)) is not int:
        return f"group_size: {settings['group_size']!r}"
    return next((key for key in ("rotation", "adapter") if settings.get(key)), None)


def _problem_of_compressed_tensors(settings: dict[str, Any]) -> str | None:
    if settings.get("format") not in _FORMATS:
        return f"format: {settings.get('format')!r}"
    if settings.get("quantization_status") not in ("compressed", "frozen"):
        return f"quantization_status: {settings.get('quantization_status')!r}"
    if settings.get("transform_config"):
        return "a transform_config"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "a sparsity_config"
    schemes = weight_schemes(settings)
    for scheme in schemes:
        if scheme.get("strategy") not in _STRATEGIES or scheme.get("num_bits") not in (4, 8):
            return f"strategy: {scheme.get('strategy')!r} with num_bits: {scheme.get('num_bits')}"
    if len({str(scheme.get("block_structure")) for scheme in schemes}) > 1:
        return "several block structures"
    return None
