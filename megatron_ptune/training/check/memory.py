"""An estimate of what each pipeline stage's ranks hold, from the shapes alone."""

import math
from dataclasses import dataclass

from megatron_ptune.config.specs.prompt import LORA_A
from megatron_ptune.kernels.budgets import DIRECTIONS, FLOAT32, NF4_BLOCK
from megatron_ptune.pretrained.quantization_config import is_mxfp4, published_bytes
from megatron_ptune.training.check.activation_memory import ActivationMemory
from megatron_ptune.training.check.peak_microbatch import peak_microbatch
from megatron_ptune.training.plan.run_plan import RunPlan

# Copies of what trains: its gradients and the optimiser's state, and more within an update.
_COPIES_IN_A_PASS = 4
_COPIES_IN_AN_UPDATE = 10
_WITH_HOLES = 1.5  # which temporary tensors leave in a CPU's heap


@dataclass(frozen=True)
class StageMemory:
    """The bytes that one rank of a pipeline stage holds."""

    weights: int
    activations: int
    """All else that training holds at its peak."""


def estimate_memory(plan: RunPlan, matmul_bytes: int, *, on_gpu: bool) -> list[StageMemory]:
    """Returns each stage's memory. `matmul_bytes` is the size of a number in its matmuls."""
    memory = ActivationMemory(plan, peak_microbatch(plan), matmul_bytes, on_gpu)
    return [
        StageMemory(_weights(plan, stage, matmul_bytes), _peak(plan, stage, memory))
        for stage in range(len(plan.placement.stages))
    ]


def _weights(plan: RunPlan, stage: int, matmul_bytes: int) -> int:
    ranks, layers = plan.placement.layout.tensor, plan.placement.stages[stage]
    architecture = plan.backbone.architecture.per_rank(ranks)
    embeds = 0 in layers or architecture.encoder_layers in layers
    is_last = layers.stop == architecture.num_layers and architecture.generates
    has_own_head = architecture.centers_head and matmul_bytes < FLOAT32
    is_tied = architecture.tied_head and not has_own_head
    tables = max(embeds, is_last) if is_tied else embeds + is_last
    size = tables * architecture.vocab_size * architecture.hidden_size * matmul_bytes // ranks
    specs, hidden = [architecture.layers[layer] for layer in layers], architecture.hidden_size
    parameters = sum(spec.parameters(hidden) for spec in specs)
    if architecture.generic:
        for_a_layer = sum(x.tokens * x.layer_width for x in architecture.generic.layer_tables)
        outer = architecture.generic.outer_parameters + for_a_layer * len(layers) // ranks
        size += outer * matmul_bytes
    if plan.kernels.weight_format.integer_products:  # packed for each pass
        return size + 2 * parameters
    if (weight_bytes := _quantized_bytes(plan)) is not None:
        # With one matrix, or all of a layer's experts' first, expanded for its matmul.
        expanded = max(
            x.mlp.parameters(hidden) * (1 + x.mlp.gated) // (2 + x.mlp.gated) for x in specs
        )
        if not plan.kernels.weight_format.quantization and is_mxfp4(
            plan.backbone.pretrained.config
        ):
            dense = parameters - sum(spec.mlp.parameters(hidden) for spec in specs)
            size, parameters = size + dense * matmul_bytes, parameters - dense
        return size + round(parameters * weight_bytes) + expanded * matmul_bytes
    if plan.kernels.weight_format.fp8:
        crosses = filter(None, (spec.cross_attention for spec in specs))
        unquantized = sum(2 * x.key_heads * x.head_size * hidden for x in crosses)
        return size + parameters + unquantized * (matmul_bytes - 1)
    if plan.kernels.precision == "16":
        widened = sum(spec.mlp.size for spec in specs if spec.mlp.overflows_float16) * hidden
        size += widened * (FLOAT32 - matmul_bytes)
    return size + parameters * matmul_bytes


def _quantized_bytes(plan: RunPlan) -> float | None:
    """Returns the bytes of one weight, if the layers' are expanded only for a matmul."""
    kernels = plan.kernels
    if kind := kernels.weight_format.quantization:
        return 0.5 + FLOAT32 / NF4_BLOCK if kind == "nf4" else 1
    return published_bytes(plan.backbone.pretrained.config) if kernels.keeps_published else None


def _peak(plan: RunPlan, stage: int, memory: ActivationMemory) -> int:
    layers = plan.placement.stages[stage]
    trained = [FLOAT32 * size for size in _trained_tensors(plan, layers)]
    in_a_pass = _activations(plan, stage, memory) + _COPIES_IN_A_PASS * sum(trained)
    in_a_pass *= 1 if memory.on_gpu else _WITH_HOLES
    # An update's tensors are of one size, and so leave no holes in the heap.
    return round(max(in_a_pass, _COPIES_IN_AN_UPDATE * sum(trained))) + _whitening(plan, layers)


def _whitening(plan: RunPlan, layers: range) -> int:
    """Returns the bytes of the adapters' directions, which every TP rank holds whole."""
    specs = [x for each in plan.prompts.arrays.values() for x in each.values() if x.layer in layers]
    return FLOAT32 * DIRECTIONS * sum(x.shape[1] for x in specs if x.name.startswith(LORA_A))


def _activations(plan: RunPlan, stage: int, memory: ActivationMemory) -> float:
    """What the backward pass needs of every microbatch in flight, and its own temporaries."""
    architecture, layout = plan.backbone.architecture, plan.placement.layout
    layers, recompute = plan.placement.stages[stage], plan.kernels.recompute
    inputs = [memory.layer_input(layer) for layer in layers]
    whole = [memory.kept(layer, selective=False) for layer in layers]
    count = recompute.layers
    if recompute.granularity is None:
        kept, recomputed = sum(whole), 0.0
    elif recompute.granularity == "selective":
        by_layer = [memory.kept(layer, selective=True) for layer in layers]
        kept, recomputed = sum(by_layer), max(whole) - max(by_layer)
    elif recompute.method == "uniform":
        kept, recomputed = sum(inputs[::count]), sum(sorted(whole)[-count:])
    else:
        kept, recomputed = sum(inputs[:count]) + sum(whole[count:]), max(whole)
    microbatches = math.ceil(plan.loop.batch.global_size / (layout.data * memory.size.rows))
    in_flight = min(layout.pipeline - stage, microbatches)
    temporary = recomputed + max(map(memory.temporary, layers))
    if layers.stop == architecture.num_layers and architecture.generates:
        temporary = max(temporary, memory.loss())
    return in_flight * (kept + memory.masks(layers)) + temporary


def _trained_tensors(plan: RunPlan, layers: range) -> list[float]:
    """Returns how many numbers each of a rank's trained tensors has."""
    split = plan.backbone.architecture.head_split(plan.placement.layout.tensor)
    shares = 1 if split.copies > 1 else split.ranks  # ranks that repeat heads hold arrays whole
    tensors = [
        math.prod(spec.shape) / (1 if spec.split_dim is None else shares)
        for specs in plan.prompts.arrays.values()
        for spec in specs.values()
        if spec.layer in layers
    ]
    if (encoder := plan.prompts.encoder) is not None and 0 in layers:
        tensors.append(encoder.parameters(plan.backbone.architecture.hidden_size, split.ranks))
    return tensors
