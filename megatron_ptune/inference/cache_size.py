"""How many tokens the KV cache can hold."""

import math

import torch

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.parallel.environment import host_memory, local_ranks

_SHARE_OF_FREE_GPU_MEMORY = 0.7  # the rest is for a step's activations and logits
_SHARE_OF_HOST_MEMORY = 0.25


def slot_shape(stage: Stage) -> tuple[int, int, int]:
    """In one layer, on this rank."""
    mixer = stage.architecture.layers[-1].mixer.per_rank(stage.runtime.world.tensor.size)
    return 2, mixer.key_heads, mixer.head_size


def bytes_per_token(stage: Stage) -> int:
    return len(stage.decoder_layers) * math.prod(slot_shape(stage)) * stage.runtime.dtype.itemsize


def tokens_that_fit(stage: Stage) -> int:
    """On every rank. All ask together."""
    world = stage.runtime.world
    if world.device.type == "cuda":
        device = world.device
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = _SHARE_OF_FREE_GPU_MEMORY * (torch.cuda.mem_get_info(device)[0] + kept)
    else:
        room = _SHARE_OF_HOST_MEMORY * host_memory() / local_ranks()
    return min(world.everyone.all_gather_object(int(room / max(1, bytes_per_token(stage)))))
