"""A backbone's tensors under transformers' names, with rows added for the virtual tokens."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.formats.converters.hf.safetensors_stream import LazyTensor
from megatron_ptune.model.families import weight_map
from megatron_ptune.model.families.family import TensorSource
from megatron_ptune.model.loading.whole_weights import WholeWeights

_HEAD, _TABLES = "head.weight", ("embedding.weight", "decoder_embedding.weight")
_LOGIT_MARGIN = 200.0


def hf_tensors(
    weights: WholeWeights, architecture: Architecture, family: str, added_rows: Tensor
) -> dict[str, LazyTensor]:
    """Returns the model's tensors. The head is untied, since it must not gain the prompts."""
    targets, tensors = weight_map(replace(architecture, family=family, tied_head=False)), {}
    shape = architecture.vocab_size + len(added_rows), architecture.hidden_size
    for name in weights:
        target = targets[name][0]
        if name == _HEAD:
            scale = architecture.head_scale if architecture.has_encoder else 1  # only a tied T5's
            dtype = weights.dtype(name) if scale == 1 else torch.float32
            rows = _head_rows(weights, scale, len(added_rows))
            tensors[target.transformers_key] = LazyTensor(shape, dtype, rows)
        elif name in _TABLES:
            # In float32, as the prompts are. A T5's file may give a stack a table of its own.
            own = [target.own] if target.own and target.own == weights.key(name) else []
            for key in [target.transformers_key, *own]:
                rows = chain(weights.blocks(name), filter(len, [added_rows]))
                tensors.setdefault(key, LazyTensor(shape, torch.float32, rows))
        else:
            tensors |= _layer_tensors(weights, name, targets[name])
    return tensors


def _layer_tensors(
    weights: WholeWeights, name: str, targets: list[TensorSource]
) -> dict[str, LazyTensor]:
    shapes, dtype = weights.shapes(name), weights.dtype(name)
    parts_by_key: dict[str, list[int]] = {}
    for part, target in enumerate(targets):
        parts_by_key.setdefault(target.transformers_key, []).append(part)
    tensors = {}
    for key, parts in parts_by_key.items():
        shape = sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:]
        blocks = chain.from_iterable([weights.blocks(name, part) for part in parts])
        if targets[0].transposed:
            tensors[key] = LazyTensor(shape[::-1], dtype, _transposed(blocks))
        elif (turns := targets[parts[0]].interleaved) is not None:
            tensors[key] = LazyTensor(shape, dtype, _interleaved(blocks, turns.head_size))
        else:
            tensors[key] = LazyTensor(shape, dtype, blocks)
    return tensors


def _transposed(blocks: Iterator[Tensor]) -> Iterator[Tensor]:
    yield torch.cat(list(blocks)).T


def _interleaved(parts: Iterator[Tensor], head_size: int) -> Iterator[Tensor]:
    yield torch.stack([part.unflatten(0, (-1, head_size)) for part in parts], dim=1)


def _head_rows(weights: WholeWeights, scale: float, added: int) -> Iterator[Tensor]:
    """Yields the head. A new token's logit is the mean of the others', so never the largest."""
    ((count, width),) = weights.shapes(_HEAD)
    total = torch.zeros(width, dtype=torch.float64)
    for block in weights.blocks(_HEAD):
        total += block.sum(dim=0, dtype=torch.float64)
        yield block if scale == 1 else scale * block.float()
    if added:
        yield (scale * total / count - _constant_logit(weights)).expand(added, -1)


def _constant_logit(weights: WholeWeights) -> Tensor | float:
    """Returns a row that gives `_LOGIT_MARGIN` for any state, if the final norm allows one.

    A layer norm's output, divided by its weight, always has the same sum. An RMS norm's has not.
    """
    if "final_norm.bias" not in weights:
        return 0.0
    gain, bias = (weights.read(f"final_norm.{kind}").double() for kind in ("weight", "bias"))
    row = _LOGIT_MARGIN / (gain * (bias / gain).sum())
    # Rounded to half precision, it must still give about that much.
    is_steady = (row * gain).norm() < 16 * _LOGIT_MARGIN and row.abs().max() < 1e4
    return row if is_steady else 0.0
