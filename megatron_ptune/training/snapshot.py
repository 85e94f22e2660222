"""A tuner's tensors: out to the shards of a checkpoint, and back in on any layout."""

import numpy as np
import torch

from megatron_ptune.parallel.world import World
from megatron_ptune.storage.shards import Arrays, Sharding, Shards, without_prefix
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.errors import PtuneError


def check_finite(arrays: Arrays) -> Arrays:
    """The only way from the run to a file, so that nothing but finite values is ever stored."""
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise PtuneError(
                f"{name} has overflowed, and was not saved. Lower model.optim.lr, or set "
                "trainer.gradient_clip_val."
            )
    return arrays


def gather_shards(tuner: TrainStep, world: World) -> Shards | None:
    """The first replica's shards, on the leader, which alone writes. None on the other ranks."""
    arrays: Arrays = {}
    split_dims: dict[str, int] = {}
    held = tuner.table.stored_tensors() if world.data.rank == 0 else {}
    for name, parameter in held.items():
        assert tuner.optimizer is not None
        state = tuner.optimizer.state.get(parameter, {})
        own = {f"optimizer/{name}/{key}": value for key, value in state.items()}
        own[f"parameters/{name}"] = parameter
        arrays |= {key: x.detach().cpu().numpy() for key, x in own.items()}
        if (dim := tuner.table.split_dim(name)) is not None:
            split_dims |= {key: dim for key, x in own.items() if x.shape == parameter.shape}
    place = world.pipeline.rank, world.tensor.rank
    ranks = world.everyone.gather_object((world.data.rank, place, check_finite(arrays), split_dims))
    if not world.is_leader:
        return None
    first_replica = sorted((rank for rank in ranks if rank[0] == 0), key=lambda rank: rank[1])
    sharding = Sharding(
        tensor=world.tensor.size,
        pipeline=world.pipeline.size,
        split_dims={name: dim for *_, own_dims in first_replica for name, dim in own_dims.items()},
    )
    return Shards(sharding, [arrays for _, _, arrays, _ in first_replica])


def load_shards(tuner: TrainStep, shards: Shards, world: World) -> None:
    if tuner.optimizer is None:
        return
    whole = shards.joined()
    tuner.table.load_whole(without_prefix("parameters/", whole))
    state = {}
    names = {parameter: name for name, parameter in tuner.table.named_parameters()}
    in_order = (names[own] for group in tuner.optimizer.param_groups for own in group["params"])
    for index, name in enumerate(in_order):
        shape, dim = whole[f"parameters/{name}"].shape, tuner.table.split_dim(name)
        state[index] = {
            key: world.tensor.shard(torch.tensor(x), dim if x.shape == shape else None).clone()
            for key, x in without_prefix(f"optimizer/{name}/", whole).items()
        }
    tuner.optimizer.load_state_dict(tuner.optimizer.state_dict() | {"state": state})
