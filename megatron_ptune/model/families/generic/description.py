"""The architecture of a model of the generic family, from its class and a trace."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megatron_ptune.config.specs.architecture import (
    Architecture,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
)
from megatron_ptune.config.specs.generic import (
    ExpertsForm,
    GenericSpec,
    LayerTable,
    LinearSpec,
    LinearSplit,
    Sublayer,
)
from megatron_ptune.model.families.generic.stand_ins import give_stand_ins
from megatron_ptune.model.families.generic.tracing import Trace, UnfitError
from megatron_ptune.model.families.rope import FULL, SLIDING
from megatron_ptune.model.families.settings import Settings
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.pretrained.transformers_model import config_of, empty_model, has_stacked_experts
from megatron_ptune.utils.errors import UserError, in_one_line

_SPLITS: dict[str | None, LinearSplit | None] = {
    "colwise": "column",
    "colwise_gather_output": "gathered",
    "rowwise": "row",
    "rowwise_split_input": "scattered",
    "mla_kv_a_proj": None,
    "replicated_with_grad_allreduce": None,
    None: None,
}
# An implementation's name may be that of a repository, whose code transformers would run.
_UNUSED_KEY = re.compile(r"_.*|.*_implementation.*|auto_map|quantization_config")
_ROUTER = re.compile(r"\b(\w*router|gate|\w+expert_gate)\b")
_EXPERT = re.compile(r"\bexperts\.")
_SIZE_KEY = re.compile(r"(num|n)_\w*(layers?|heads|experts)|\w+_size")


def describe(pretrained: Pretrained) -> Architecture:
    """Returns a decoder's architecture, or refuses it with the reason."""
    settings, model_type = Settings(pretrained), str(pretrained.model_type)
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = (
            f"transformers {transformers.__version__} has no such decoder, and a checkpoint's own "
            "code is never run. If a later release has it, upgrade transformers."
        )
        raise settings.unsupported("model_type", model_type, hint)
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    settings.require(configuration_files=None, transformers_weights=None)
    code = settings.get("auto_map")
    if code is not None and f".{class_name}" not in str(code):
        hint = f"A checkpoint's own code is never run. If it is a {class_name}, remove the key."
        raise settings.unsupported("auto_map", code, hint)
    for key, value in settings.values.items():
        if _SIZE_KEY.fullmatch(key) and type(value) is int and value > 0:
            settings.size(key)  # it has a limit
    try:
        return _architecture(json.dumps(_used(settings.values)))
    except Exception as error:  # transformers' code may raise anything
        raise refusal(pretrained.folder.name, model_type, error) from error


def refusal(backbone: str, model_type: str, error: Exception) -> UserError:
    """Returns the message for a model that the generic family cannot run."""
    reason, advice = str(error), "docs/backbones.md lists the types that do."
    if not isinstance(error, UnfitError):
        reason = f"a trial gave {in_one_line(error)}".rstrip(".")
        advice = "If docs/backbones.md lists the type, check its config.json."
    return UserError(
        f"{backbone} has model_type: {model_type!r}, which cannot run here: {reason}. {advice}"
    )


def _used(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _used(x) for key, x in value.items() if not _UNUSED_KEY.fullmatch(key)}


@lru_cache(maxsize=8)
def _architecture(settings: str) -> Architecture:
    _check_config(config_of(settings))
    model = empty_model(settings, torch.device("cpu"))
    paths = {module: path for path, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.shape != embedding.weight.shape:
        raise UnfitError("its head is no linear with the shape of its embedding")
    lists = (x for x in model.modules() if isinstance(x, nn.ModuleList))
    layers = max(lists, key=lambda x: sum(parameter.numel() for parameter in x.parameters()))
    if not any(type(module) is nn.Linear for module in layers.modules()):
        raise UnfitError("its layers have no plain linears")
    is_tied, max_positions = head.weight is embedding.weight, _max_positions(model.config)
    give_stand_ins(model, torch.device("cpu"))
    trace = Trace(model, layers, max_positions)
    specs = tuple(_layer(model, paths, layer, n, trace) for n, layer in enumerate(layers))
    return Architecture(
        family=model.config.model_type,
        kind="decoder",
        vocab_size=head.out_features,
        hidden_size=head.in_features,
        layers=specs,
        final_norm=None,
        max_positions=max_positions,
        positions=None,
        embedding_scale=trace.embedding_scale(),
        tied_head=is_tied,
        head_scale=trace.head_scale,
        logit_softcap=trace.logit_softcap,
        head_bias=head.bias is not None,
        generic=_generic_spec(settings, model, paths, paths[layers], trace),
    )


def _generic_spec(
    settings: str, model: Any, paths: dict[nn.Module, str], layers: str, trace: Trace
) -> GenericSpec:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    inner = layers, paths[embedding], paths[head]
    outer = [module for module, path in paths.items() if not _is_within(path, *inner)]
    count, embeddings = len(trace.attentions), (x for x in outer if isinstance(x, nn.Embedding))
    tables = [x for x in embeddings if x.embedding_dim != embedding.embedding_dim]
    by_layer = [x for x in tables if x.embedding_dim % count == 0]
    outer = [module for module in outer if module not in by_layer]
    linears = (path for x, path in paths.items() if type(x) is nn.Linear and x is not head)
    styles, experts = {_style(model, path) for path in linears}, _experts_form(paths)
    return GenericSpec(
        settings=settings,
        class_name=type(model).__name__,
        layers=layers,
        embedding=paths[embedding],
        head=paths[head],
        experts=experts,
        weights=tuple(name for name, _ in model.named_parameters()),
        outer_parameters=sum(x.numel() for module in outer for x in module.parameters(False)),
        layer_tables=tuple(
            LayerTable(paths[x], x.num_embeddings, x.embedding_dim // count) for x in by_layer
        ),
        layer_results=trace.layer_results,
        layers_read_inputs=bool(tables),
        caches_keys=_caches_keys(model.config, trace),
        has_tensor_plan=styles <= _SPLITS.keys() and bool(experts or any(styles)),
        has_pipeline_plan=bool(model.config.base_model_pp_plan),
    )


def _caches_keys(config: Any, trace: Trace) -> bool:
    """Latent attention caches less than it attends to, and some models repeat cached heads."""
    forms = {(spec.slot_shape, spec.keys_from) for spec in trace.attentions.values()}
    if len(forms) > 1 or trace.has_uneven_heads or getattr(config, "kv_lora_rank", None):
        return False
    return getattr(config, "num_key_value_heads", None) in (None, trace.attentions[0].key_heads)


def _check_config(config: Any) -> None:
    """Refuses what need not be built to be known. RWKV would fetch a kernel from the hub."""
    if not hasattr(config, "num_attention_heads"):
        raise UnfitError("it has no attention heads")
    # Sparse attention may differ from the plain kind only on rows that no proof reaches.
    if others := set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}:
        raise UnfitError(f"it has layers of the type {min(others)}, which is not implemented")
    if config.is_encoder_decoder or config.sub_configs:
        raise UnfitError("it is more than a decoder of text")


def _max_positions(config: Any) -> int:
    """LongRoPE rotates a batch by its longest row, so rows must stay within its first context."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = (x for x in (rope, *rope.values()) if isinstance(x, dict))
    firsts = [
        x["original_max_position_embeddings"] for x in kinds if x.get("rope_type") == "longrope"
    ]
    if not hasattr(config, "max_position_embeddings"):
        raise UnfitError("it has no max_position_embeddings")
    return min([config.max_position_embeddings, *firsts])


def _layer(
    model: Any, paths: dict[nn.Module, str], layer: nn.Module, number: int, trace: Trace
) -> LayerSpec:
    linears = tuple(_linears(model, paths, layer, trace.attention_modules[number], trace))
    hidden_size = model.get_input_embeddings().embedding_dim
    widths = [x.inputs for x in linears if x.sublayer == "mlp"] or [hidden_size]
    size = next((width for width in widths if width != hidden_size), hidden_size)
    is_gated = sum(sum(x.outputs) for x in linears if x.sublayer == "mlp") >= 2 * size + hidden_size
    mlp = MlpSpec(size=size, activation="silu", gated=is_gated)
    module: Any
    for module in filter(has_stacked_experts, layer.modules()):
        count, *shape = module.down_proj.shape
        if shape[module.is_transposed] != hidden_size or module.has_post_expert_norm:
            raise UnfitError("its experts have a width or a norm of their own")
        keys = ("num_experts_per_tok", "top_k_experts", "moe_k")  # it only serves estimates
        per_token = next(filter(None, (getattr(model.config, key, None) for key in keys)), 1)
        experts, size = ExpertsSpec(count, per_token, False), shape[not module.is_transposed]
        mlp = MlpSpec(size=size, activation="silu", gated=module.has_gate, experts=experts)
    norm = NormSpec("rms", 0)
    return LayerSpec(mixer=trace.attentions[number], mlp=mlp, norm=norm, linears=linears)


def _linears(
    model: Any, paths: dict[nn.Module, str], layer: nn.Module, attention: nn.Module, trace: Trace
) -> Iterator[LinearSpec]:
    """Yields a layer's linears. Routers and gates stay transformers' own, in float32."""
    mixer = next(paths[x] for x in layer.children() if attention in x.modules())
    has_experts = any("experts" in path for path, _ in layer.named_modules())
    own: dict[Any, str] = {
        module: path
        for path, module in layer.named_modules()
        if type(module) is nn.Linear and not (has_experts and _ROUTER.search(path))
    }
    seen = trace.inputs_by_linear()
    stacks: dict[Any, list[Any]] = defaultdict(list)
    for linear in dict.fromkeys([*filter(own.__contains__, seen), *own]):
        sublayer: Sublayer | None = None
        if linear in seen and not _EXPERT.search(own[linear]):
            sublayer = "attention" if _is_within(paths[linear], mixer) else "mlp"
        split = _SPLITS.get(_style(model, paths[linear]))
        stands_alone = sublayer is None or split in ("row", "scattered")
        stack = id(linear if stands_alone else seen[linear])
        stacks[stack, linear.bias is not None, split, sublayer].append(linear)
    for (_, has_bias, split, sublayer), linears in stacks.items():
        yield LinearSpec(
            paths=tuple(own[linear] for linear in linears),
            inputs=linears[0].in_features,
            outputs=tuple(linear.out_features for linear in linears),
            has_bias=has_bias,
            split=split,
            sublayer=sublayer,
        )


def _style(model: Any, path: str) -> str | None:
    """Returns how transformers' plan for TP divides a module."""
    inner = path.removeprefix(f"{model.base_model_prefix}.")
    return (model.config.base_model_tp_plan or {}).get(re.sub(r"\b\d+\b", "*", inner))


def _experts_form(paths: dict[nn.Module, str]) -> ExpertsForm | None:
    modules: list[Any] = list(filter(has_stacked_experts, paths))
    if not modules:
        return None
    first = "gate_up_proj" if modules[0].has_gate else "up_proj"
    has_two = modules[0].has_gate and modules[0].is_concatenated
    parts = ("gate_proj", "up_proj") if has_two else (first,)
    return ExpertsForm(tuple(paths[x] for x in modules), first, parts, modules[0].is_transposed)


def _is_within(path: str, *owners: str) -> bool:
    return any(f"{path}.".startswith(f"{owner}.") for owner in owners)
