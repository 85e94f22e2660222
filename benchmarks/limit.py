"""The matrix work that a step cannot avoid, and the most that this machine can do in a second."""

import time
from collections.abc import Sequence

import torch

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.data.rows import Row
from megatron_ptune.kernels.linear.frozen import MATRICES, works
from megatron_ptune.utils.prefixes import common_length

# A product takes 2 operations a weight, forward and again backward. A query-key pair takes 4 a
# feature forward, and twice that backward.
_PER_WEIGHT, _PER_PAIR = 4, 12


def needed_flops(architecture: Architecture, rows: Sequence[Row], *, deep: bool = False) -> int:
    """For rows of one task, with the prefix shared and T5's cross-attention in its cheaper form.

    A decoder's `deep` prompt is only attended to.
    """
    hidden, heads = architecture.hidden_size, architecture.heads
    width = heads * architecture.head_size
    key_value = 2 * hidden * architecture.key_heads * architecture.head_size
    layer, layers = architecture.layer_parameters(0), architecture.decoder_layers
    targets = sum(len(row.target_positions) for row in rows)
    weights, pairs = architecture.vocab_size * hidden * targets, 0
    if not architecture.has_encoder:
        prefix = common_length([row.decoder_ids[:-1] for row in rows])
        given = int((rows[0].decoder_ids < 0).sum()) if deep else 0
        tokens = prefix - given + sum(len(row) - prefix for row in rows)
        weights += (
            (layers - 1) * layer * tokens + key_value * tokens + (layer - key_value) * targets
        )
        squares = prefix**2 - given**2 + sum(len(row) ** 2 - prefix**2 for row in rows)
        pairs += (layers - 1) * squares // 2
        pairs += sum(int(row.target_positions.sum()) for row in rows)
        return _PER_WEIGHT * weights + _PER_PAIR * width * pairs

    cross = 0
    for row in rows:
        text = len(row.decoder_ids) - 1
        source = len(row) - text
        weights += architecture.encoder_layers * layer * source
        weights += layers * (layer + 2 * hidden * width) * text
        pairs += architecture.encoder_layers * source**2 + layers * text**2 // 2
        cross += layers * min(
            _PER_WEIGHT * key_value * source + _PER_PAIR * width * source * text,
            _PER_WEIGHT * key_value * text + _PER_PAIR * heads * hidden * source * text,
        )
    return _PER_WEIGHT * weights + _PER_PAIR * width * pairs + cross


def peak_flops(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """The best of any routine on a large product."""
    # On a GPU, several products in a row hide the time that it takes to launch and to wait.
    size, repeats = (8192, 8) if device.type == "cuda" else (1536, 1)
    inputs, fastest = torch.randn(size, size, dtype=dtype, device=device), float("inf")
    for kind in MATRICES.values():
        if works(kind, device, dtype):
            matrix = kind(inputs.clone())
            for _ in range(5):
                started = time.perf_counter()
                for _ in range(repeats):
                    product = matrix(inputs)
                product[0, 0].item()  # reading a value waits for a GPU
                fastest = min(fastest, (time.perf_counter() - started) / repeats)
    return 2 * size**3 / fastest
