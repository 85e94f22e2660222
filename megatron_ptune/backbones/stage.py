"""The part of a frozen backbone that one rank holds: some layers, and a slice of each."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.blocks import Attend, Context, Layer
from megatron_ptune.backbones.layers import HeadBias, Norm, VocabularyTable
from megatron_ptune.backbones.positions import (
    DistanceBias,
    PositionTable,
    Rotation,
    rotary_frequencies,
)
from megatron_ptune.backbones.recompute import Recompute, Step
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.batching.kv_cache import SlotMapping
from megatron_ptune.batching.microbatch import Microbatch, Queries, TokenRun
from megatron_ptune.kernels.flash_attention import FlashAttention, can_flash
from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.kernels.loss import VocabularyShard
from megatron_ptune.kernels.padded_attention import AttentionPlan, PackedAttention, Plan
from megatron_ptune.specs.architecture import Architecture, RelativePositions, RotaryPositions
from megatron_ptune.specs.prompt import EMBEDDINGS, layer_name

_FOLDING_HANDICAP = 2

_MakeStep = Callable[[int, Context, SlotMapping | None, Tensor | None], Step]


class Stage(nn.Module):
    """Layers keep their number in the whole backbone, so names are the same on every layout.

    Between stages goes one tensor: the encoder's states, then the decoder's, as far as each has
    begun. Every stage has the microbatch, and so knows where one ends.
    """

    def __init__(self, architecture: Architecture, layers: range, runtime: Runtime) -> None:
        super().__init__()
        self.architecture, self.layer_numbers, self.runtime = architecture, layers, runtime
        self.recompute = Recompute(**asdict(runtime.recompute))
        first_decoder = architecture.encoder_layers
        self._encoder_layers = range(layers.start, min(layers.stop, first_decoder))
        self._decoder_layers = range(max(layers.start, first_decoder), layers.stop)
        self._starts_decoder = first_decoder in layers
        self.layers = nn.ModuleDict({str(n): Layer(architecture, runtime, n) for n in layers})

        is_last, ends_in_norms = (
            layers.stop == architecture.num_layers,
            not architecture.norms_after,
        )
        embeds = 0 in layers or self._starts_decoder
        self.embedding = VocabularyTable(architecture, runtime) if embeds else None
        self.encoder_norm = (
            Norm(architecture) if ends_in_norms and first_decoder - 1 in layers else None
        )
        self.final_norm = Norm(architecture) if ends_in_norms and is_last else None
        self.head = (
            VocabularyTable(architecture, runtime) if is_last and architecture.generates else None
        )
        self.head_bias = HeadBias(self.head) if self.head and architecture.head_bias else None
        self.head_matrix: FrozenMatrix | None = None
        self._add_positions()

    def _add_positions(self) -> None:
        architecture, world = self.architecture, self.runtime.world
        self.encoder_positions: PositionTable | None = None
        self.decoder_positions: PositionTable | None = None
        self.encoder_bias: DistanceBias | None = None
        self.decoder_bias: DistanceBias | None = None
        self._frequencies: Tensor | None = None
        match architecture.positions:
            case RotaryPositions() as rotary:
                frequencies = rotary_frequencies(rotary, architecture.head_size)
                self._frequencies = frequencies.to(world.device)
            case RelativePositions() as relative:
                bias = partial(DistanceBias, relative, architecture.heads // world.tensor.size)
                self.encoder_bias = bias(causal=False) if self._encoder_layers else None
                self.decoder_bias = bias(causal=True) if self._decoder_layers else None
            case learned:
                table = partial(PositionTable, architecture, learned)
                self.encoder_positions = table() if 0 in self._encoder_layers else None
                self.decoder_positions = table() if self._starts_decoder else None

    @property
    def vocabulary(self) -> VocabularyShard:
        """The last stage's slice of the head."""
        assert self.head_matrix is not None
        group = self.runtime.world.tensor
        bias = None if self.head_bias is None else self.head_bias.weight
        return VocabularyShard(self.head_matrix, self.architecture.vocab_size, group, bias)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """The first stage's input vectors. Every rank of its TP group must ask together."""
        assert self.embedding is not None
        return self.embedding(ids).float()

    def forward(
        self,
        batch: Microbatch,
        received: Tensor | None,
        prompts: Mapping[str, Tensor],
        seen: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """The states to send on; on the last stage, the outputs' states, ready for the head.

        `prompts` are this rank's parts, stacked. `seen` is given each layer's keys and values.
        """

        def step(
            layer: int, context: Context, cache: SlotMapping | None, source: Tensor | None
        ) -> Step:
            joining = partial(_update_kv, layer, prompts, cache, seen)
            own = replace(context, update_kv=joining)
            return partial(self.layers[str(layer)], source=source, context=own)

        source, states = None, received
        if batch.source is not None:
            if received is None:
                source = self._embed(batch.source, prompts.get(EMBEDDINGS), self.encoder_positions)
            else:
                source, states = received.tensor_split(
                    [self.runtime.share_size(len(batch.source.ids))]
                )
            source = self._encode(source, batch, step)
        if not self._decoder_layers:
            if source is None:  # a decoding step with no new row: idle, but it must send something
                return torch.zeros(1, self.architecture.hidden_size, device=batch.text.ids.device)
            return source
        if self._starts_decoder:
            virtual = None if self.architecture.has_encoder else prompts.get(EMBEDDINGS)
            states = self._embed(batch.text, virtual, self.decoder_positions)
        assert states is not None
        states = self._decode(states, source, batch, step)
        if self.head is not None:
            states = states if self.final_norm is None else self.final_norm(states)
            return self.runtime.to_tp_region(
                states * self.architecture.head_scale, len(batch.output_indices)
            )
        if self.layer_numbers.stop == self.architecture.num_layers:
            return self.runtime.gather_sp(states)[: len(batch.output_indices)]
        return states if source is None else torch.cat([source, states])

    def _embed(
        self, run: TokenRun, prompts: Tensor | None, positions: PositionTable | None
    ) -> Tensor:
        states = self.embed_tokens(run.ids.clamp(min=0))
        if prompts is not None and len(prompts):
            virtual = prompts.index_select(0, (~run.ids).clamp(min=0))
            states = torch.where(run.ids[:, None] < 0, virtual, states)
        if positions is not None:
            states = positions(states, run.queries.positions)
        return self.runtime.scatter_sp(states)

    def _encode(self, states: Tensor, batch: Microbatch, step: _MakeStep) -> Tensor:
        assert batch.source is not None
        context = cache(partial(self._context, batch, batch.source.queries, in_encoder=True))
        layers = [step(n, context(self._bias_factor(n)), None, None) for n in self._encoder_layers]
        states = self.recompute.run(layers, states, layers_before=0)
        return states if self.encoder_norm is None else self.encoder_norm(states)

    def _decode(
        self, states: Tensor, source: Tensor | None, batch: Microbatch, step: _MakeStep
    ) -> Tensor:
        if source is not None and batch.source is not None:
            source = self.runtime.to_tp_region(source, len(batch.source.ids))
        context = cache(partial(self._decoder_context, batch, source))
        layers = []
        for layer in self._decoder_layers:
            # Past its keys and values, the last layer is needed only where there is an output.
            own = context(self._bias_factor(layer), layer == self.architecture.num_layers - 1)
            layers.append(step(layer, own, batch.text_cache, source))
        return self.recompute.run(layers, states, layers_before=len(self._encoder_layers))

    def _bias_factor(self, layer: int) -> int:
        """Layers with the same factor share a context, and so its masks."""
        architecture = self.architecture
        grows = architecture.bias_grows and isinstance(architecture.positions, RelativePositions)
        return architecture.number_in_stack(layer) if grows else 1

    def _decoder_context(
        self, batch: Microbatch, source: Tensor | None, bias_factor: int, outputs_only: bool
    ) -> Context:
        queries = batch.output_queries if outputs_only else batch.text.queries
        context = self._context(batch, queries, bias_factor, in_encoder=False)
        context.kept = batch.output_indices if outputs_only else None
        context.source_cache = batch.source_cache
        if queries.cross_plan is None:
            return context
        if source is not None and batch.source_cache is None and self._folds(queries.cross_plan):
            cross = PackedAttention(queries.cross_plan, self.runtime.dtype, causal=False)
            padded = cross.pad_source(source)
            context.attend_folded = lambda wide, scale: cross.over_source(wide, padded, scale)
        else:
            context.attend_to_source = self._attention(batch, queries.cross_plan, causal=False)
        return context

    def _folds(self, cross: Plan) -> bool:
        """Folding breaks even at `head_size` queries a row, but its products are slower ones."""
        pays = _FOLDING_HANDICAP * cross.most_queries <= self.architecture.head_size
        return pays and self.runtime.dtype == torch.float32 and not self.architecture.input_bias

    def _attention(
        self,
        batch: Microbatch,
        plan: Plan,
        *,
        causal: bool,
        bias: Callable[[Tensor], Tensor] | None = None,
    ) -> Attend:
        runtime, window = self.runtime, self.architecture.window
        may_flash = runtime.flash and batch.may_flash and bias is None
        if may_flash and isinstance(plan, AttentionPlan) and can_flash(plan, causal=causal):
            return self.recompute.attention(FlashAttention(plan, causal=causal, window=window))
        padded = PackedAttention(plan, runtime.dtype, causal=causal, window=window, bias=bias)
        return self.recompute.attention(padded)

    def _context(
        self, batch: Microbatch, queries: Queries, bias_factor: int, *, in_encoder: bool
    ) -> Context:
        run, table = batch.text, self.decoder_bias
        if in_encoder:
            assert batch.source is not None
            run, table = batch.source, self.encoder_bias
        causal = self.architecture.generates and not in_encoder
        bias = None if table is None else partial(table, factor=bias_factor)
        context = Context(
            self._attention(batch, queries.self_plan, causal=causal, bias=bias), len(run.ids)
        )
        if self._frequencies is not None:
            context.rotate_queries = Rotation(self._frequencies, queries.positions)
            context.rotate_keys = Rotation(self._frequencies, run.queries.positions)
        return context


def _update_kv(
    layer: int,
    prompts: Mapping[str, Tensor],
    cache: SlotMapping | None,
    seen: dict[str, Tensor] | None,
    keys_values: Tensor,
) -> Tensor:
    name = layer_name(layer)
    if seen is not None:
        seen[name] = keys_values
    if cache is not None:  # it holds the deep prompts too
        return cache.update(layer, keys_values)
    deep = prompts[name].to(keys_values.dtype) if name in prompts else None
    return keys_values if deep is None else torch.cat([deep, keys_values])
