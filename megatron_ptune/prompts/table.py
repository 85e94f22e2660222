"""The trainable prompts of a run's tasks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.parallel.world import World
from megatron_ptune.prompts.encoders import build_encoder
from megatron_ptune.seeds import derive_seed


def prompt_offsets(lengths: Mapping[str, int]) -> dict[str, int]:
    """Where each task's vectors start when the prompts are stacked in this order."""
    return dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))


class PromptTable(nn.Module):
    """Each task has its own inputs; under p-tuning they pass through one shared encoder.

    On a stage with nothing to train, the table has no tasks.
    """

    def __init__(self, model: ModelConfig, inputs: Mapping[str, Tensor], world: World) -> None:
        super().__init__()
        self.tasks = list(inputs)
        self._seed, self._device, self._tensor_group = model.seed, world.device, world.tensor
        self.inputs = nn.ParameterList([vectors.clone() for vectors in inputs.values()])
        self.encoder: nn.Module = nn.Identity()
        if self.tasks and model.virtual_prompt_style == "p-tuning":
            with self._seeded("encoder"):
                self.encoder = build_encoder(model.p_tuning, self.inputs[0].shape[1], world.tensor)
        self.to(world.device)

    def split_dim(self, name: str) -> int | None:
        """The dimension of a parameter that is divided over TP, if any."""
        return getattr(self.encoder, "split_dims", {}).get(name.removeprefix("encoder."))

    @torch.no_grad()
    def load_whole(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Set parameters from their whole values, taking this rank's slice of each."""
        for name, whole in arrays.items():
            own = self._tensor_group.own_slice(torch.tensor(whole), self.split_dim(name))
            self.get_parameter(name).copy_(own)

    def forward(self, step: int) -> Tensor | None:
        """The stacked prompts for a training step. Dropout depends on the seed and step alone."""
        self.train()
        with self._seeded("dropout", step):
            return stack_prompts(self._encode())

    @torch.no_grad()
    def finished(self) -> dict[str, Tensor]:
        """A copy of each task's prompt as it is now, without dropout."""
        self.eval()
        return {task: vectors.clone() for task, vectors in self._encode().items()}

    def _encode(self) -> dict[str, Tensor]:
        return {task: self.encoder(x) for task, x in zip(self.tasks, self.inputs, strict=True)}

    @contextmanager
    def _seeded(self, *purpose: str | int) -> Iterator[None]:
        """Seed the global generators for a while, and leave the caller's as they were."""
        seed = derive_seed(self._seed, *purpose)
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield


def stack_prompts(prompts: Mapping[str, Tensor]) -> Tensor | None:
    return torch.cat(list(prompts.values())) if prompts else None
