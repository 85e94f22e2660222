"""Between whole prompts and the parts of them that one rank works with."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.sharding import HeadSplit
from megatron_ptune.model.methods import stored_methods
from megatron_ptune.model.methods.method import ArraySpec, ArraySpecs
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.world import World

Parts = Mapping[str, Mapping[str, Tensor]]
"""For each task, this rank's slices of the arrays that its stage reads."""


def local_parts(prompt: Prompt, stage: Stage) -> dict[str, Tensor]:
    """This rank's slices of those of a task's arrays that its stage holds, on its device."""
    world, parts = stage.runtime.world, {}
    for method in stored_methods(prompt):
        for spec in (*method.placeholders(stage.architecture), *method.arrays(stage.architecture)):
            if spec.layer not in stage.layer_numbers:
                continue
            array = prompt.get(spec.name)
            whole = torch.zeros(spec.shape) if array is None else torch.tensor(array)
            parts[spec.name] = own_slice(spec, whole, world).to(world.device)
    return parts


def own_slice(spec: ArraySpec, whole: Tensor, world: World) -> Tensor:
    """This TP rank's slice of a whole array."""
    if spec.split_dim is None or not spec.follows_key_heads:
        return world.tensor.shard(whole, spec.split_dim)
    heads = _key_heads(whole.shape[spec.split_dim], world).keys(world.tensor.rank).span
    return whole.narrow(spec.split_dim, heads.start, len(heads))


def joined_slices(spec: ArraySpec, part: Tensor, world: World) -> Tensor:
    """The whole array of which each TP rank has a slice. They must all ask together."""
    dim = spec.split_dim
    if dim is None:
        return part
    copies = _key_heads(spec.shape[dim], world).copies if spec.follows_key_heads else 1
    return torch.cat(
        world.tensor.all_gather(part, dim).chunk(world.tensor.size, dim)[::copies], dim
    )


def _key_heads(count: int, world: World) -> HeadSplit:
    return HeadSplit(count, count, world.tensor.size)


def whole_prompts(parts: Parts, specs: Mapping[str, ArraySpecs], world: World) -> dict[str, Prompt]:
    """A copy of every task's prompt, on every rank. All ranks must ask together."""

    def joined(task: str, name: str) -> NDArray[np.float32]:
        whole = joined_slices(specs[task][name], parts[task][name].detach(), world)
        return whole.cpu().numpy().copy()

    here = {task: {name: joined(task, name) for name in parts[task]} for task in parts}
    prompts: dict[str, Prompt] = {task: {} for task in parts}
    for stage in world.pipeline.all_gather_object(here):
        for task, arrays in stage.items():
            prompts[task] |= arrays
    return prompts
