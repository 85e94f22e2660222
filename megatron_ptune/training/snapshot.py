"""What trains and its optimiser's state: out to shards, and back in on any layout."""

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.formats.storage.shards import Arrays, Shards, without_prefix
from megatron_ptune.formats.storage.stored_schema import Sharding
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.errors import PtuneError


def check_finite(arrays: Arrays, error: type[PtuneError] = PtuneError) -> Arrays:
    """Returns the arrays if all are finite. Everything that a run stores passes through here."""
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise error(
                f"{name} has overflowed, and was not saved. Lower model.optim.lr, or set "
                "trainer.gradient_clip_val."
            )
    return arrays


def gather_shards(train_step: TrainStep) -> Shards | None:
    """The first replica's shards, on the leader, which alone writes. None on the other ranks."""
    world = train_step.world
    place = world.pipeline.rank, world.tensor.rank
    shard = (place, *_local_shard(train_step)) if world.data.rank == 0 else None
    gathered = world.everyone.gather_object(shard)
    if not world.is_leader:
        return None
    ranks, split_dims = [], dict[str, int]()
    for _, arrays, dims in sorted(filter(None, gathered), key=lambda shard: shard[0]):
        ranks.append(arrays)
        split_dims |= dims
    sharding = Sharding(
        tensor=world.tensor.size, pipeline=world.pipeline.size, split_dims=split_dims
    )
    return Shards(sharding, ranks)


def load_shards(train_step: TrainStep, shards: Shards) -> None:
    """Sets this rank's parameters and optimiser state from the shards of any layout."""
    table, optimizer = train_step.table, train_step.optimizer
    if optimizer is None:
        return
    whole = shards.joined()
    table.load_whole(without_prefix("parameters/", whole))
    names = {parameter: name for name, parameter in table.named_parameters()}
    in_order = [names[x] for group in optimizer.param_groups for x in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for index, name in enumerate(in_order):
        state[index] = {}
        for key, array in without_prefix(f"optimizer/{name}/", whole).items():
            # State of another shape than its parameter, such as a count, is whole on each rank.
            is_alike = array.shape == whole[f"parameters/{name}"].shape
            dim = table.split_dim(name) if is_alike else None
            state[index][key] = train_step.world.tensor.shard(torch.tensor(array), dim).clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _local_shard(train_step: TrainStep) -> tuple[Arrays, dict[str, int]]:
    """This rank's arrays, and the dimension along which any of them is split.

    Only the first TP rank stores an adapter, since all have the whole of it.
    """
    arrays: Arrays = {}
    split_dims: dict[str, int] = {}
    for name, parameter in train_step.table.stored_tensors().items():
        if train_step.world.tensor.rank and train_step.table.rate_group(name) == "adapter":
            continue
        assert train_step.optimizer is not None
        state = train_step.optimizer.state.get(parameter, {})
        tensors = {f"optimizer/{name}/{key}": value for key, value in state.items()}
        tensors[f"parameters/{name}"] = parameter
        dim = train_step.table.split_dim(name)
        for key, tensor in tensors.items():
            arrays[key] = tensor.detach().cpu().numpy()
            if dim is not None and tensor.shape == parameter.shape:
                split_dims[key] = dim
    return check_finite(arrays), split_dims
