"""What a run trains: this rank's parts of its tasks' prompts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from megatron_ptune.config.specs.hyperparameters import EncoderSpec
from megatron_ptune.config.specs.prompt import EMBEDDINGS, Prompt
from megatron_ptune.config.specs.sharding import HeadSplit
from megatron_ptune.model.methods.method import ArraySpecs, RateGroup
from megatron_ptune.model.prompts.bundles import Bundle, BundledParts
from megatron_ptune.model.prompts.parts import Parts, joined_slices, own_slice, whole_prompts
from megatron_ptune.model.prompts.prompt_encoders import build_encoder
from megatron_ptune.model.prompts.whitening import whitened
from megatron_ptune.parallel.world import World
from megatron_ptune.utils.seeds import derive_seed

_BUFFER_SUFFIXES = ("_shrinking", "_unit", "_offset", "_first")


class PromptTable(nn.Module):
    """The parameters of a run's tasks, as this rank holds them.

    Under p-tuning, each task's `embeddings` are its inputs to one shared encoder.
    A stage may have nothing to train. Where ranks repeat key/value heads, each holds the whole of
    a deep prompt and reads one head, so that optimisers and checkpoints never see a part twice.
    """

    def __init__(
        self,
        initial: Parts,
        specs: Mapping[str, ArraySpecs],
        encoder: EncoderSpec | None,
        seed: int,
        heads: HeadSplit,
        world: World,
        frozen_starts: Collection[str] = (),
        buffers: Parts | None = None,
    ) -> None:
        """The tasks of `frozen_starts` keep their first position, on which attention rests.

        `buffers` has those that tasks bring for their arrays, as an adapter does.
        """
        super().__init__()
        self._tasks, self._seed, self._world = list(initial), seed, world
        self.specs = specs
        """The specs of each task's arrays, on all stages."""
        self._repeats_heads = heads.copies > 1
        if self._repeats_heads:
            initial = {
                task: {
                    name: joined_slices(specs[task][name], x, world) for name, x in parts.items()
                }
                for task, parts in initial.items()
            }
        by_task = [
            _TaskParameters(
                parts,
                (buffers or {}).get(task, {}),
                specs[task],
                world.device,
                freezes_start=task in frozen_starts,
            )
            for task, parts in initial.items()
        ]
        self._bundles = [
            Bundle(task, names, specs[task][names[0]])
            for task, parameters in zip(initial, by_task, strict=True)
            for names in parameters.bundles
        ]
        self.prompts = nn.ModuleList(by_task)
        self._stored_specs = {
            f"prompts.{number}.{name}": spec
            for number, task in enumerate(by_task)
            for name, spec in task.stored_specs.items()
        }
        self.encoder: nn.Module = nn.Identity()
        self._output_scale = 1.0
        if encoder is not None and world.is_first_stage:
            self._output_scale = encoder.output_scale
            hidden = initial[self._tasks[0]][EMBEDDINGS].shape[1]
            with self._seeded("encoder"):
                self.encoder = build_encoder(encoder, hidden, world.tensor)
        encoder_dims = getattr(self.encoder, "split_dims", {})
        self._split_dims = {f"encoder.{name}": dim for name, dim in encoder_dims.items()}
        if not self._repeats_heads:
            self._split_dims |= {name: x.split_dim for name, x in self._stored_specs.items()}
        self.encoder.to(world.device)

    def split_dim(self, name: str) -> int | None:
        """The dimension of a parameter or buffer that is divided over TP, if any."""
        return self._split_dims.get(name)

    def rate_group(self, name: str) -> RateGroup:
        """Which learning rate a parameter has. An encoder's have the prompts'."""
        return self._stored_specs[name].rate_group if name in self._stored_specs else "prompt"

    def parameters_by_task(self) -> dict[tuple[str, ...], dict[str, nn.Parameter]]:
        """Each task's own parameters, which leaves out any encoder's."""
        return {
            (task,): dict(self.prompts[number].named_parameters(f"prompts.{number}"))
            for number, task in enumerate(self._tasks)
        }

    def complete_gradients(self) -> None:
        """Sums over TP the gradients of which each rank has a term, as a repeated head's are."""
        if self._world.tensor.size == 1:
            return
        terms = []
        for name, parameter in self.prompts.named_parameters("prompts"):
            is_a_term = self._stored_specs[name].tp_reduction == "sum"
            if is_a_term and self.split_dim(name) is None and parameter.grad is not None:
                terms.append(parameter.grad)
        if terms:  # in one exchange, since an adapter has hundreds
            total = self._world.tensor.all_reduce_(torch.cat([x.flatten() for x in terms]))
            sums = total.split([x.numel() for x in terms])
            torch._foreach_copy_(terms, [x.view(y.shape) for x, y in zip(sums, terms, strict=True)])

    def set_buffers(self, task: str, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.prompts[self._tasks.index(task)].get_buffer(name).copy_(value)

    @torch.no_grad()
    def scale_units(self, task: str, factors: Mapping[str, Tensor]) -> None:
        """Has some arrays train in other units. Their values stay as they are."""
        parameters = self.prompts[self._tasks.index(task)]
        for name, factor in factors.items():
            parameters.get_buffer(f"{name}_unit").mul_(factor)
            parameters.get_parameter(name).div_(factor)

    def stored_tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers, by their names in a checkpoint."""
        return dict(self.named_parameters()) | dict(self.named_buffers())

    @torch.no_grad()
    def load_whole(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Set those of the arrays that this rank holds, taking its slice of each."""
        for name, tensor in self.stored_tensors().items():
            if name in arrays:
                whole = torch.tensor(arrays[name])
                tensor.copy_(self._world.tensor.shard(whole, self.split_dim(name)))

    def forward(self, step: int) -> BundledParts:
        """The prompts for a training step. Dropout depends on the seed and step alone."""
        self.encoder.train()
        with self._seeded("dropout", step):
            return self._encode()

    @torch.no_grad()
    def current_parts(self) -> Parts:
        """A copy of this rank's parts of the prompts, without dropout."""
        self.encoder.eval()
        return {task: dict(parts) for task, parts in self._encode().items()}

    def finished(self) -> dict[str, Prompt]:
        """Each task's whole prompt as it is now, without dropout. All ranks ask together."""
        return whole_prompts(self.current_parts(), self.specs, self._world)

    def _encode(self) -> BundledParts:
        tensors = []
        stacks = chain.from_iterable(prompt() for prompt in self.prompts)
        for (_, _, spec), values in zip(self._bundles, stacks, strict=True):
            if spec.name == EMBEDDINGS:
                values = self._output_scale * self.encoder(values[0])[None]
            if self._repeats_heads and spec.split_dim is not None:
                bundled = replace(spec, split_dim=spec.split_dim + 1)
                values = own_slice(bundled, values, self._world)
            tensors.append(values)
        return BundledParts(self._tasks, self._bundles, tensors)

    @contextmanager
    def _seeded(self, *purpose: str | int) -> Iterator[None]:
        """Seed the global generators for a while, and leave the caller's as they were."""
        seed, device = derive_seed(self._seed, *purpose), self._world.device
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield


class _TaskParameters(nn.Module):
    """One task's parameters, with the buffers that turn them into its arrays.

    Keys and values differ in size from head to head, a hundredfold in some backbones. Each head's
    are therefore trained in units of their initial size, so that one learning rate suits them all.
    An array is its parameter, whitened by any `_shrinking`, times any `_unit`, plus any `_offset`.
    """

    def __init__(
        self,
        initial: Mapping[str, Tensor],
        buffers: Mapping[str, Tensor],
        specs: ArraySpecs,
        device: torch.device,
        *,
        freezes_start: bool,
    ) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values)
        self.stored_specs: ArraySpecs = {}
        """For each parameter and buffer, the spec of the array to which it belongs."""
        for name, values in initial.items():
            spec = specs[name]
            self.stored_specs |= {name + suffix: spec for suffix in ("", *_BUFFER_SUFFIXES)}
            if freezes_start and spec.per_token and len(values) > 1:
                self.register_buffer(f"{name}_first", values[:1].clone())
            if spec.scaled_by_head:
                unit = values.square().mean(dim=(0, -1), keepdim=True).sqrt()
                unit = torch.where(unit > 0, unit, 1)
                self.register_buffer(f"{name}_unit", unit)
                values = values / unit
            # Fused AdamW takes a parameter to lie in memory as its restored moments do.
            values = values.clone(memory_format=torch.contiguous_format)
            self.register_parameter(name, nn.Parameter(values))

        self.to(device)
        self.bundles = self._alike(specs)
        """The names of the arrays that are computed together."""
        self._bundled_buffers = [self._join_buffers(names) for names in self.bundles]

    def forward(self) -> Iterator[Tensor]:
        """Yields the arrays of each bundle, stacked."""
        for names, buffers in zip(self.bundles, self._bundled_buffers, strict=True):
            shrinking, unit, offset, first = buffers
            values = torch.stack([getattr(self, name) for name in names])
            values = values if shrinking is None else whitened(values, shrinking)
            values = values if unit is None else values * unit
            values = values if offset is None else values + offset
            yield values if first is None else torch.cat([first, values[:, 1:]], dim=1)

    def _alike(self, specs: ArraySpecs) -> list[tuple[str, ...]]:
        by_kind = defaultdict(list)
        for name, _ in self.named_parameters():
            has_buffers = (hasattr(self, name + suffix) for suffix in _BUFFER_SUFFIXES)
            by_kind[replace(specs[name], name="", layer=0), *has_buffers].append(name)
        return list(map(tuple, by_kind.values()))

    def _join_buffers(self, names: tuple[str, ...]) -> list[Tensor | None]:
        """Returns a bundle's buffers of each suffix as one tensor, of which they become views."""
        joined: list[Tensor | None] = []
        for suffix in _BUFFER_SUFFIXES:
            if not hasattr(self, names[0] + suffix):
                joined.append(None)
                continue
            stack = torch.stack([getattr(self, name + suffix) for name in names])
            for name, view in zip(names, stack, strict=True):
                setattr(self, name + suffix, view)
            joined.append(stack)
        return joined
