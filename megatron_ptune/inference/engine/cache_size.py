"""How many tokens the KV cache can hold."""

import math

import torch

from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.environment import host_memory, local_ranks

_SHARE_OF_FREE_GPU_MEMORY = 0.7  # the rest is for a step's activations and logits
_SHARE_OF_HOST_MEMORY = 0.25
_MIN_STATES = 4


def slot_shape(stage: Stage, layer: int) -> tuple[int, int, int]:
    """Returns the shape of one token's keys and values in a layer, on this rank."""
    return stage.architecture.attentions[layer].per_rank(stage.runtime.world.tensor.size).slot_shape


def bytes_per_token(stage: Stage) -> int:
    """Returns the bytes that a token takes in this rank's KV cache."""
    numbers = sum(math.prod(slot_shape(stage, layer)) for layer in stage.cached_layers)
    return numbers * stage.runtime.dtype.itemsize


def tokens_that_fit(stage: Stage) -> int:
    """Returns the cache size that every rank has memory for. All ranks call it together."""
    world = stage.runtime.world
    if world.device.type == "cuda":
        # What stays reserved after this is mostly CUDA graphs', and no use to the cache.
        torch.cuda.empty_cache()
        room = _SHARE_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(world.device)[0]
    else:
        room = _SHARE_OF_HOST_MEMORY * host_memory() / local_ranks()
    local = stage.architecture.per_rank(world.tensor.size).recurrences
    numbers = sum(
        spec.state_numbers for layer, spec in local.items() if layer in stage.layer_numbers
    )
    size = bytes_per_token(stage) + torch.float32.itemsize * numbers / _tokens_per_state(stage)
    return min(world.everyone.all_gather_object(int(room / max(1, size))))


def states_beside(cache_tokens: int, stage: Stage) -> int:
    """Returns how many recurrent states take as much memory as a KV cache of that size."""
    return max(_MIN_STATES, cache_tokens // _tokens_per_state(stage))


def _tokens_per_state(stage: Stage) -> int:
    """Returns a state's size in tokens, over the whole backbone so that all ranks agree."""
    architecture = stage.architecture
    state = sum(spec.state_numbers for spec in architecture.recurrences.values())
    token = sum(math.prod(spec.slot_shape) for spec in architecture.key_owners.values())
    return max(1, torch.float32.itemsize * state // (stage.runtime.dtype.itemsize * token))
