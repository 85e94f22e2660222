"""The attention backend: `prepare` a microbatch once, then call `forward` in each layer.

Queries are [tokens, heads, head size]. Keys and values travel as one tensor, [tokens, 2, key heads,
head size], as their projection makes them and as the KV cache and deep prompts hold them.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import Architecture, AttentionSpec, RotarySpec
from megatron_ptune.config.specs.prompt import layer_name
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern, GpuKernels, StaticPlan
from megatron_ptune.kernels.attention.kernel import Attend
from megatron_ptune.kernels.attention.paged import PagedAttention
from megatron_ptune.kernels.attention.plan import AttentionPlan
from megatron_ptune.kernels.attention.tiled import TiledAttention
from megatron_ptune.kernels.heads import Rotation
from megatron_ptune.model.batching.microbatch import AnyAttentionPlan, Microbatch, MixedPlan
from megatron_ptune.model.layers.adapters import BatchAdapters
from megatron_ptune.model.layers.positions import RelativeBias, RotaryPositions


class AttentionUse(NamedTuple):
    """One way in which a stage's layers attend."""

    run: str
    """Whose queries: `encoder`, `decoder`, `outputs` or `decode`."""
    is_cross: bool
    pattern: AttentionPattern


class AttentionBackend:
    """The attention of a stage's layers in one stack, the encoder or the decoder."""

    def __init__(
        self,
        architecture: Architecture,
        layers: range,
        device: torch.device,
        dtype: torch.dtype,
        *,
        relative_bias: RelativeBias | None = None,
        gpu_kernels: GpuKernels = (),
    ) -> None:
        self.specs = {n: architecture.layers[n] for n in layers if n in architecture.attentions}
        self.is_encoder = layers.start < architecture.encoder_layers
        self.last_layer = architecture.narrowed_layer
        self.dtype = dtype
        self.relative_bias = relative_bias
        self.gpu_kernels = gpu_kernels
        rotaries = {spec.self_attention.rotary for spec in self.specs.values()}
        self.rotaries = {
            rotary: RotaryPositions(rotary, architecture.head_size, device)
            for rotary in rotaries
            if rotary is not None
        }

    def uses(self) -> Iterator[AttentionUse]:
        """Each way in which a layer attends, which a CUDA graph needs static buffers for."""
        stack = "encoder" if self.is_encoder else "decoder"
        for layer, spec in self.specs.items():
            run = "outputs" if layer == self.last_layer else stack
            for is_cross, attention in ((False, spec.self_attention), (True, spec.cross_attention)):
                if attention is not None:
                    yield AttentionUse(run, is_cross, AttentionPattern.of(attention, self.dtype))

    def prepare(
        self,
        batch: Microbatch,
        prompts: Mapping[str, Tensor],
        encoded: Tensor | None = None,
        captured: dict[str, Tensor] | None = None,
        adapters: BatchAdapters | None = None,
    ) -> "BatchAttention":
        """Returns the attention over one microbatch.

        `encoded` is the encoder's output. `captured` receives each layer's new keys and values.

        `prompts` has the deep prompts by `layer_name`. Those of layers with a KV cache are not
        read, since the cache holds them.
        """
        return BatchAttention(self, batch, prompts, encoded, captured, adapters)


class BatchAttention:
    """A stack's attention over one microbatch. A pipeline has several in flight at once.

    Masks and rotations are all built here and none in a layer, because a layer that is recomputed
    must do the same work both times.
    """

    def __init__(
        self,
        backend: AttentionBackend,
        batch: Microbatch,
        prompts: Mapping[str, Tensor],
        encoded: Tensor | None,
        captured: dict[str, Tensor] | None,
        adapters: BatchAdapters | None,
    ) -> None:
        run = batch.encoder if backend.is_encoder else batch.decoder
        assert run is not None
        self.num_tokens = len(run.ids)
        self.encoded = encoded
        """The encoder's output. With a cache, that of the new rows alone, or else None."""
        self._backend, self._batch, self._run = backend, batch, run
        self.prompts, self.captured, self.adapters = prompts, captured, adapters
        self.recurrent_runs = batch.recurrent_runs
        self._cache = None if backend.is_encoder else batch.decoder_cache
        self._deep_prompts = self._cast_deep_prompts(prompts) if self._cache is None else {}

        dispatcher = _KernelDispatcher(backend)
        self._kernels: dict[int, Attend] = {}
        self._cross_kernels: dict[int, Attend] = {}
        for layer in backend.specs:
            self._choose_kernels(layer, dispatcher)

        self._rotations: dict[RotarySpec, Rotation] = {
            spec: rotary.rotation(run.queries.positions)
            for spec, rotary in backend.rotaries.items()
        }

    def query_indices(self, layer: int) -> Tensor | None:
        """The tokens that have a query in this layer and go on from it; None for all of them.

        Past its keys and values, the last layer is needed only where there is an output.
        """
        return self._batch.output_indices if layer == self._backend.last_layer else None

    def rotation(self, layer: int) -> Rotation | None:
        rotary = self._backend.specs[layer].self_attention.rotary
        return None if rotary is None else self._rotations[rotary]

    def forward(
        self, layer: int, queries: Tensor, keys_values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """Self-attention, given the new tokens' keys and values. [queries, heads × head size]"""
        spec = self._backend.specs[layer].self_attention
        owner = layer if spec.keys_from is None else spec.keys_from
        if self.captured is not None:
            self.captured[layer_name(owner)] = keys_values
        if self._cache is not None:
            keys_values = self._cache.update(owner, keys_values if owner == layer else None)
        elif owner in self._deep_prompts:
            keys_values = torch.cat([self._deep_prompts[owner], keys_values])
        return self._kernels[layer](queries, keys_values, spec.scale, sinks)

    def forward_cross(self, layer: int, queries: Tensor, keys_values: Tensor | None) -> Tensor:
        """Cross-attention, given the keys and values of `encoded`."""
        if self._batch.encoder_cache is not None:
            keys_values = self._batch.encoder_cache.update(layer, keys_values)
        assert keys_values is not None
        spec = self._backend.specs[layer].cross_attention
        assert spec is not None
        return self._cross_kernels[layer](queries, keys_values, spec.scale, None)

    def _choose_kernels(self, layer: int, dispatcher: "_KernelDispatcher") -> None:
        spec, is_last = self._backend.specs[layer], layer == self._backend.last_layer
        queries = self._batch.output_queries if is_last else self._run.queries
        self._kernels[layer] = dispatcher.kernel(spec.self_attention, queries.self_plan)
        if spec.cross_attention is not None:
            assert queries.cross_plan is not None
            self._cross_kernels[layer] = dispatcher.kernel(spec.cross_attention, queries.cross_plan)

    def _cast_deep_prompts(self, prompts: Mapping[str, Tensor]) -> dict[int, Tensor]:
        """Casts all layers' deep prompts at once, which spares each a launch in either pass."""
        layers = [layer for layer in self._backend.specs if layer_name(layer) in prompts]
        by_layer = [prompts[layer_name(layer)] for layer in layers]
        if layers and self._backend.dtype != torch.float32:
            cast = torch.cat([x.flatten() for x in by_layer]).to(self._backend.dtype)
            parts = cast.split([x.numel() for x in by_layer])
            by_layer = [part.view(x.shape) for part, x in zip(parts, by_layer, strict=True)]
        return dict(zip(layers, by_layer, strict=True))


class _KernelDispatcher:
    """Makes one microbatch's kernels. Layers that attend alike share one, and so its masks."""

    def __init__(self, backend: AttentionBackend) -> None:
        self._backend = backend
        self._kernels: dict[tuple[AnyAttentionPlan, AttentionPattern], Attend] = {}

    def kernel(self, spec: AttentionSpec, plan: AnyAttentionPlan) -> Attend:
        pattern = AttentionPattern.of(spec, self._backend.dtype)
        if (plan, pattern) not in self._kernels:
            self._kernels[plan, pattern] = self._build(spec, pattern, plan)
        return self._kernels[plan, pattern]

    def _build(
        self, spec: AttentionSpec, pattern: AttentionPattern, plan: AnyAttentionPlan
    ) -> Attend:
        if isinstance(plan, MixedPlan):
            kernels = self.kernel(spec, plan.decode), self.kernel(spec, plan.prefill)
            return partial(_attend_in_two, *kernels, plan.num_decoding)
        bias = None
        if pattern.bias_factor is not None:
            assert self._backend.relative_bias is not None
            bias = self._backend.relative_bias.by_offset(pattern.bias_factor)
        if isinstance(plan, StaticPlan):
            return plan.kernels[pattern](bias)
        for kind in self._backend.gpu_kernels:
            if kernel := kind.of(plan, pattern, bias, with_gradient=torch.is_grad_enabled()):
                return kernel
        masking = pattern.masking(bias)
        if isinstance(plan, AttentionPlan):
            return TiledAttention(plan, masking)
        if (
            plan.device.type == "cpu"
            and self._backend.dtype == torch.float32
            and not plan.is_one_sequence
        ):
            return PagedAttention(plan, masking, spec)
        return TiledAttention(plan.as_segments(), masking)


def _attend_in_two(
    first: Attend,
    rest: Attend,
    count: int,
    queries: Tensor,
    keys_values: Tensor,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    others = keys_values, scale, sinks
    return torch.cat([first(queries[:count], *others), rest(queries[count:], *others)])
