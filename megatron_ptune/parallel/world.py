"""This process's place among the ranks. A single process is a world of one."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ptune.config.trainer_section import Accelerator
from megatron_ptune.parallel.environment import launched_ranks, local_ranks, usable_cores
from megatron_ptune.parallel.megatron_core import MegatronState, parallel_state
from megatron_ptune.specs.execution import Placement
from megatron_ptune.specs.layout import Layout
from megatron_ptune.utils.errors import UserError

T = TypeVar("T")


class Group:
    """Ranks that work together. In a group of one, every exchange is free."""

    def __init__(self, handle: dist.ProcessGroup) -> None:
        self.handle = handle
        self.rank = handle.rank()
        self.size = handle.size()

    @staticmethod
    def alone() -> "Group":
        return Group(dist.ProcessGroup(dist.HashStore(), 0, 1))

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Join the equal slices that the ranks hold."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        slices = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(slices, tensor, group=self.handle)
        return torch.cat(slices, dim)

    def shard(self, whole: Tensor, dim: int | None) -> Tensor:
        """This rank's equal slice along `dim`; all of it when the tensor is not split."""
        return whole if dim is None else whole.chunk(self.size, dim)[self.rank]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.handle, group_dst=0)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """One rank's value, by default the first's."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.handle, group_src=source)
        return values[0]

    def wait_for_first(self) -> None:
        """Return once the first rank has come here."""
        self.broadcast_object(None)


@dataclass(frozen=True)
class World:
    layout: Layout
    device: torch.device
    everyone: Group
    tensor: Group
    pipeline: Group
    data: Group
    megatron: MegatronState

    def activate(self) -> None:
        """Have megatron-core compute on this world's groups."""
        self.megatron.activate()

    @property
    def is_leader(self) -> bool:
        """The rank that writes the run's files. It is on the first stage."""
        return self.everyone.rank == 0

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    @property
    def holds_results(self) -> bool:
        """The one rank of each replica whose outputs are counted."""
        return self.is_last_stage and self.tensor.rank == 0


def choose_device(accelerator: Accelerator) -> torch.device:
    gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
    if not gpus and accelerator != "gpu":
        return torch.device("cpu")
    if gpus < local_ranks():
        raise UserError(
            f"Each rank needs a GPU of its own: this node has {gpus} for {local_ranks()}. "
            "Start fewer ranks, or set trainer.accelerator=cpu. Under Slurm, ask for "
            "--gpus-per-node, not --gpus-per-task."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def join_world(placement: Placement) -> World:
    """All ranks call it together. Worlds that were joined before go on working."""
    device = choose_device(placement.accelerator)
    world = _form_world(placement.layout, device, timedelta(seconds=placement.timeout_seconds))
    world.activate()
    return world


@cache  # forming groups is slow, and they last as long as the process
def _form_world(layout: Layout, device: torch.device, timeout: timedelta) -> World:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _connect(device, timeout)
    megatron = MegatronState(layout, device, timeout)
    assert dist.group.WORLD is not None
    return World(
        layout,
        device,
        everyone=Group(dist.group.WORLD),
        tensor=Group(parallel_state.get_tensor_model_parallel_group()),
        pipeline=Group(parallel_state.get_pipeline_model_parallel_group()),
        data=Group(parallel_state.get_data_parallel_group()),
        megatron=megatron,
    )


def _connect(device: torch.device, timeout: timedelta) -> None:
    if launched_ranks() is None:
        # A program may use the GPU for one model and the CPU for the next.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, timeout=timeout, device_id=gpu)
    atexit.register(_disconnect)
    # torchrun sets OMP_NUM_THREADS=1 of its own accord; any other value is the user's choice.
    if local_ranks() > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        torch.set_num_threads(max(1, usable_cores() // local_ranks()))


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
