"""A backbone's tensors by the stage's parameter names, unsharded and read only when asked for."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_ptune.config.model_section import Quantization
from megatron_ptune.config.specs.execution import Placement
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.quantized import QuantizedRows
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.families.family import TensorSource
from megatron_ptune.model.layers.tensor_parallel import ExpertLinear, FrozenLinear, Norm
from megatron_ptune.model.loading.fingerprint import Fingerprint
from megatron_ptune.model.loading.weight_loading import open_weights
from megatron_ptune.model.loading.weight_reader import parameter_parts, read_checked
from megatron_ptune.model.projections import projections
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.parallel.world import join_world

_BLOCK_VALUES = 1 << 22
_TIMEOUT_SECONDS = 600


class WholeWeights:
    """A backbone's whole parameters, for exports.

    A parameter that stacks projections has a part for each. Tensors keep their file's dtype.
    """

    def __init__(self, backbone: Backbone, quantization: Quantization | None = None) -> None:
        """With a `quantization`, the layers' weights have the values that it rounds them to."""
        self._quantization = quantization
        self.keeps_centering = False
        """Whether a zero-centred norm's weight is given as it is stored, less one."""
        self._updates: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        backbone.fetch_weights()
        layers = range(backbone.architecture.num_layers)
        alone = Placement(
            layout=Layout(), stages=(layers,), accelerator="cpu", timeout_seconds=_TIMEOUT_SECONDS
        )
        self._world = join_world(alone)
        runtime = Runtime(self._world, torch.float32, FrozenMatrix)
        self._weights, self._stage, self._sources = open_weights(
            backbone.pretrained, backbone.architecture, runtime
        )

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def merge(self, prompt: Prompt) -> None:
        """Adds any adapter among a task's arrays to the weights that are read from now on."""
        for projection in projections(self._stage.architecture):
            if projection.array_names[0] in prompt:
                a, b = (torch.tensor(prompt[name]) for name in projection.array_names)
                by_part = b.split([part.outputs for part in projection.parts])
                for part, rows in zip(projection.parts, by_part, strict=True):
                    self._updates[f"{projection.path}.weight", part.place] = a, rows

    def key(self, name: str) -> str:
        """The checkpoint's key for a parameter of one part."""
        return self._sources[name][0].key_in(self._weights)

    def shapes(self, name: str) -> list[torch.Size]:
        """The shapes of a parameter's parts, [outputs, inputs]."""
        owner, _, kind = name.rpartition(".")
        module = self._stage.get_submodule(owner)
        parts = parameter_parts(module, kind, module.get_parameter(kind))
        return [part.shape for part, _, _ in parts]

    def dtype(self, name: str) -> torch.dtype:
        return next(self.blocks(name, rows=1)).dtype

    def read(self, name: str) -> Tensor:
        return torch.cat(self.parts(name))

    def parts(self, name: str) -> list[Tensor]:
        shapes = enumerate(self.shapes(name))
        return [next(self.blocks(name, part, shape[0])) for part, shape in shapes]

    def blocks(self, name: str, part: int = 0, rows: int | None = None) -> Iterator[Tensor]:
        """Yields one part of a parameter in blocks of at most that many `rows`."""
        module = self._stage.get_submodule(name.rpartition(".")[0])
        adds_one = isinstance(module, Norm) and module.zero_centered and name.endswith("weight")
        is_linear = isinstance(module, FrozenLinear | ExpertLinear) and name.endswith("weight")
        update, start = self._updates.get((name, part)), 0
        for block in self._stored_blocks(self._sources[name][part], self.shapes(name)[part], rows):
            if is_linear and self._quantization:
                block = _rounded(block, self._quantization)
            if update is not None:
                (a, b), end = update, start + len(block)
                block, start = block.float().addmm(b[start:end], a).to(block.dtype), end
            yield block.float() + 1 if adds_one and not self.keeps_centering else block

    def fingerprint(self) -> str:
        """The backbone's fingerprint, for which every tensor is read."""
        fingerprint = Fingerprint(torch.device("cpu"))
        for name, sources in self._sources.items():
            for source, shape in zip(sources, self.shapes(name), strict=True):
                for _ in self._stored_blocks(source, shape, fingerprint=fingerprint):
                    pass
        return fingerprint.combined(self._world.everyone)

    def _stored_blocks(
        self,
        source: TensorSource,
        shape: torch.Size,
        rows: int | None = None,
        fingerprint: Fingerprint | None = None,
    ) -> Iterator[Tensor]:
        rows = rows or max(1, _BLOCK_VALUES // shape[1:].numel())
        if source.interleaved is not None:  # it is read in whole heads
            rows = shape[0]
        for start in range(0, shape[0], rows):
            span = range(shape[0])[start : start + rows]
            share = Share(shape[0], span, len(span))
            yield read_checked(self._weights, source, shape, 0, share, fingerprint)


def _rounded(block: Tensor, kind: Quantization) -> Tensor:
    rows, columns = block.shape
    held = QuantizedRows.of(kind, [block], (rows, columns), slice(0, columns), block.device)
    return held.expanded(torch.float32).to(block.dtype)
