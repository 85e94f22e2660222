"""An estimate of what each pipeline stage's ranks hold, from the shapes alone."""

import math
from dataclasses import dataclass

import numpy as np

from megatron_ptune.planning.run_plan import RunPlan

_FLOAT32 = 4
_LOGIT_BYTES = 3 * _FLOAT32 * 2**23  # one chunk of the loss, with its softmax and gradient
_LONG_ROW_PERCENTILE = 90


@dataclass(frozen=True)
class StageMemory:
    """Bytes on one rank."""

    weights: int
    activations: int


def estimate_memory(plan: RunPlan, matmul_bytes: int) -> list[StageMemory]:
    """`matmul_bytes` is the size of a number in the backbone's matmuls."""
    stages = range(len(plan.placement.stages))
    return [
        StageMemory(_weights(plan, n, matmul_bytes), _activations(plan, n, matmul_bytes))
        for n in stages
    ]


def _weights(plan: RunPlan, stage: int, matmul_bytes: int) -> int:
    architecture, layers = plan.backbone.architecture, plan.placement.stages[stage]
    embeds = 0 in layers or architecture.encoder_layers in layers
    is_last = layers.stop == architecture.num_layers and architecture.generates
    tables = max(embeds, is_last) if architecture.tied_head else embeds + is_last
    whole = sum(map(architecture.layer_parameters, layers))
    whole += tables * architecture.vocab_size * architecture.hidden_size
    size = whole * matmul_bytes
    if plan.kernels.precision == "16":
        mlps = [architecture.layers[layer].mlp for layer in layers]
        widened = sum(mlp.size for mlp in mlps if mlp.overflows_float16) * architecture.hidden_size
        size += widened * (_FLOAT32 - matmul_bytes)
    return size // plan.placement.layout.tensor


def _activations(plan: RunPlan, stage: int, matmul_bytes: int) -> int:
    """What the backward pass needs of every microbatch in flight, when its rows are long ones."""
    architecture, layout, batch = plan.backbone.architecture, plan.placement.layout, plan.loop.batch
    layers, recompute = plan.placement.stages[stage], plan.kernels.recompute
    replica_rows = batch.global_size / layout.data
    rows = min(batch.micro_size, math.ceil(replica_rows))
    inputs, whole = zip(*(_layer_bytes(plan, n, rows, matmul_bytes) for n in layers), strict=True)
    count = recompute.layers
    if recompute.granularity != "full":
        kept = sum(whole)
    elif recompute.method == "uniform":
        kept = sum(inputs[::count]) + max(whole) * min(count, len(whole))
    else:
        kept = sum(inputs[:count]) + sum(whole[count:])
    in_flight = min(layout.pipeline - stage, math.ceil(replica_rows / rows))
    has_head = layers.stop == architecture.num_layers and architecture.generates
    return round(in_flight * kept + 2 * max(whole) + (_LOGIT_BYTES if has_head else 0))


def _layer_bytes(plan: RunPlan, layer: int, rows: int, matmul_bytes: int) -> tuple[float, float]:
    """For a microbatch: the layer's input, and all that it keeps for the backward pass."""
    architecture, tensor = plan.backbone.architecture, plan.placement.layout.tensor
    examples = plan.data.training or plan.data.validation or plan.data.test
    source = rows * float(np.percentile(examples.column("source_tokens"), _LONG_ROW_PERCENTILE))
    text = rows * float(np.percentile(examples.column("text_tokens"), _LONG_ROW_PERCENTILE))
    reads_source = layer < architecture.encoder_layers or not architecture.generates
    tokens, spec = source if reads_source else text, architecture.layers[layer]

    state = _FLOAT32 * architecture.hidden_size / (tensor if plan.kernels.sequence_parallel else 1)
    head = matmul_bytes * architecture.head_size / tensor
    queries, keys = 2 * architecture.heads * head, 2 * architecture.key_heads * head
    inner = matmul_bytes * spec.mlp.size * (1 + spec.mlp.gated) / tensor
    kept = tokens * (2 * state + queries + keys + inner)
    if spec.cross_attention is not None:
        kept += text * (state + queries) + source * keys
    return tokens * state, kept
