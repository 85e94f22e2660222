"""An estimate of what each pipeline stage's ranks hold, from the shapes alone."""

import math
from dataclasses import dataclass

import numpy as np

from megatron_ptune.planning.run_plan import Plan

_FLOAT32 = 4
_LOGIT_BYTES = 3 * _FLOAT32 * 2**23  # one chunk of the loss, with its softmax and gradient
_LONG_ROW_PERCENTILE = 90


@dataclass(frozen=True)
class StageMemory:
    """Bytes on one rank."""

    weights: int
    activations: int


def estimate_memory(plan: Plan, product_bytes: int) -> list[StageMemory]:
    """`product_bytes` is the size of a number in the backbone's products."""
    stages = range(len(plan.backbone.stages))
    return [
        StageMemory(_weights(plan, n) * product_bytes, _activations(plan, n, product_bytes))
        for n in stages
    ]


def _weights(plan: Plan, stage: int) -> int:
    architecture, layers = plan.backbone.architecture, plan.backbone.stages[stage]
    embeds = 0 in layers or architecture.encoder_layers in layers
    is_last = layers.stop == architecture.num_layers and architecture.generates
    tables = max(embeds, is_last) if architecture.tied_head else embeds + is_last
    whole = sum(map(architecture.layer_parameters, layers))
    whole += tables * architecture.vocab_size * architecture.hidden_size
    return whole // plan.backbone.layout.tensor


def _activations(plan: Plan, stage: int, product_bytes: int) -> int:
    """What the backward pass needs of every microbatch in flight, when its rows are long ones."""
    model, layout = plan.config.model, plan.backbone.layout
    architecture, layers = plan.backbone.architecture, plan.backbone.stages[stage]
    examples = plan.training or plan.validation or plan.test
    assert model.micro_batch_size is not None
    rows = min(model.micro_batch_size, math.ceil(model.global_batch_size / layout.data))
    source, text = (
        rows * float(np.percentile(examples.column(name), _LONG_ROW_PERCENTILE))
        for name in ("source_tokens", "text_tokens")
    )
    text = text if architecture.generates else source
    state = _FLOAT32 * architecture.hidden_size / (layout.tensor if model.sequence_parallel else 1)
    head = product_bytes * architecture.head_size / layout.tensor
    queries, keys = 2 * architecture.heads * head, 2 * architecture.key_heads * head
    per_token = {}
    for n in layers:
        mlp = architecture.layers[n].mlp
        inner = product_bytes * mlp.size * (1 + mlp.gated) / layout.tensor
        per_token[n] = 2 * state + queries + keys + inner
    cross = text * (state + queries) + source * keys if architecture.has_encoder else 0

    inputs = [state * (source if n < architecture.encoder_layers else text) for n in layers]
    whole = [
        source * per_token[n] if n < architecture.encoder_layers else text * per_token[n] + cross
        for n in layers
    ]
    kept = sum(whole)
    if model.activations_checkpoint_granularity == "full":
        count = model.activations_checkpoint_num_layers
        if model.activations_checkpoint_method == "uniform":
            kept = sum(inputs[::count]) + max(whole) * min(count, len(whole))
        else:
            kept = sum(inputs[:count]) + sum(whole[count:])
    in_flight = min(
        layout.pipeline - stage, math.ceil(model.global_batch_size / layout.data / rows)
    )
    logits = (
        _LOGIT_BYTES if layers.stop == architecture.num_layers and architecture.generates else 0
    )
    return round(in_flight * kept + 2 * max(whole) + logits)
