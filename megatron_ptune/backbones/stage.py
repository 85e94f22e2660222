"""The part of a frozen backbone that one rank holds: some layers, and a slice of each."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.blocks import Attend, Context, Layer
from megatron_ptune.backbones.layers import Norm, VocabularyTable
from megatron_ptune.backbones.positions import DistanceBias, Rotation, rotary_frequencies
from megatron_ptune.backbones.recompute import Recompute, Step
from megatron_ptune.backbones.runtime import Runtime
from megatron_ptune.data.packing import Microbatch, Queries, TokenRun
from megatron_ptune.formats.architecture import Architecture, RelativePositions, RotaryPositions
from megatron_ptune.formats.prompt import EMBEDDINGS, layer_name
from megatron_ptune.kernels.attention import AttentionPlan, PackedAttention
from megatron_ptune.kernels.cache import CacheSlots
from megatron_ptune.kernels.flash import FlashAttention, can_flash
from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.kernels.loss import VocabularyShard

_FOLDING_HANDICAP = 2

_MakeStep = Callable[[int, Context, CacheSlots | None, Tensor | None], Step]


class Stage(nn.Module):
    """Layers keep their number in the whole backbone, so names are the same on every layout.

    Between stages goes one tensor: the encoder's states, then the decoder's, as far as each has
    begun. Every stage has the microbatch, and so knows where one ends.
    """

    def __init__(self, architecture: Architecture, layers: range, runtime: Runtime) -> None:
        super().__init__()
        self.architecture, self.layer_numbers, self.runtime = architecture, layers, runtime
        self.recompute = Recompute()
        first_decoder = architecture.encoder_layers
        self._encoder_layers = range(layers.start, min(layers.stop, first_decoder))
        self._decoder_layers = range(max(layers.start, first_decoder), layers.stop)
        self._starts_decoder = first_decoder in layers
        self.layers = nn.ModuleDict()
        for layer in layers:
            crosses = 0 < first_decoder <= layer
            self.layers[str(layer)] = Layer(architecture, runtime, crosses=crosses)

        embeds, is_last = 0 in layers or self._starts_decoder, layers.stop == architecture.layers
        self.embedding = VocabularyTable(architecture, runtime) if embeds else None
        self.encoder_norm = Norm(architecture) if first_decoder - 1 in layers else None
        self.final_norm = Norm(architecture) if is_last else None
        self.head = VocabularyTable(architecture, runtime) if is_last else None
        self.head_matrix: FrozenMatrix | None = None
        self._add_positions(embeds)

    def _add_positions(self, embeds: bool) -> None:
        architecture, world = self.architecture, self.runtime.world
        self.position_embedding: nn.Embedding | None = None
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
            case _ if embeds:
                table = torch.empty(architecture.max_positions, architecture.hidden_size)
                self.position_embedding = nn.Embedding.from_pretrained(table)

    @property
    def vocabulary(self) -> VocabularyShard:
        """The last stage's slice of the head."""
        assert self.head_matrix is not None
        group = self.runtime.world.tensor
        return VocabularyShard(self.head_matrix, self.architecture.vocab_size, group)

    def word_vectors(self, ids: Tensor) -> Tensor:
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
            layer: int, context: Context, cache: CacheSlots | None, source: Tensor | None
        ) -> Step:
            joining = partial(_among_earlier, layer_name(layer), prompts, cache, seen)
            own = replace(context, among_earlier=joining)
            return partial(self.layers[str(layer)], source=source, context=own)

        source, states = None, received
        if batch.source is not None:
            if received is None:
                source = self._embed(batch.source, prompts.get(EMBEDDINGS))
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
            states = self._embed(batch.text, virtual)
        assert states is not None
        states = self._decode(states, source, batch, step)
        if self.final_norm is not None:
            states = self.final_norm(states) * self.architecture.head_scale
            return self.runtime.fan_out(states, len(batch.output_places))
        return states if source is None else torch.cat([source, states])

    def _embed(self, run: TokenRun, prompts: Tensor | None) -> Tensor:
        states = self.word_vectors(run.ids.clamp(min=0))
        if prompts is not None and len(prompts):
            virtual = prompts.index_select(0, (~run.ids).clamp(min=0))
            states = torch.where(run.ids[:, None] < 0, virtual, states)
        if self.position_embedding is not None:
            states = states + self.position_embedding(run.queries.positions)
        return self.runtime.own_share(states)

    def _encode(self, states: Tensor, batch: Microbatch, step: _MakeStep) -> Tensor:
        if self._encoder_layers:
            assert batch.source is not None
            context = self._context(batch, batch.source.queries, causal=False)
            layers = [step(layer, context, None, None) for layer in self._encoder_layers]
            states = self.recompute.run(layers, states, layers_before=0)
        return states if self.encoder_norm is None else self.encoder_norm(states)

    def _decode(
        self, states: Tensor, source: Tensor | None, batch: Microbatch, step: _MakeStep
    ) -> Tensor:
        run = batch.text
        if source is not None and batch.source is not None:
            source = self.runtime.fan_out(source, len(batch.source.ids))
        contexts = [self._decoder_context(batch, run.queries, source)] * len(self._decoder_layers)
        if self.head is not None:
            # Past its keys and values, the last layer is needed only where there is an output.
            contexts[-1] = self._decoder_context(batch, batch.output_queries, source)
            contexts[-1].kept = batch.output_places
        layers = [
            step(layer, context, batch.text_cache, source)
            for layer, context in zip(self._decoder_layers, contexts, strict=True)
        ]
        return self.recompute.run(layers, states, layers_before=len(self._encoder_layers))

    def _decoder_context(
        self, batch: Microbatch, queries: Queries, source: Tensor | None
    ) -> Context:
        context = self._context(batch, queries, causal=True)
        context.source_cache = batch.source_cache
        if queries.cross is None:
            return context
        context.attend_to_source = self._attention(batch, queries.cross, causal=False)
        if source is not None and batch.source_cache is None and self._folds(queries.cross):
            cross = PackedAttention(queries.cross, self.runtime.dtype, causal=False)
            padded = cross.pad_source(source)
            context.attend_folded = lambda wide, scale: cross.over_source(wide, padded, scale)
        return context

    def _folds(self, cross: AttentionPlan) -> bool:
        """Folding breaks even at `head_size` queries a row, but its products are slower ones."""
        most_queries = max(len(segment.queries) for segment in cross.segments)
        pays = _FOLDING_HANDICAP * most_queries <= self.architecture.head_size
        return pays and self.runtime.dtype == torch.float32 and not self.architecture.input_bias

    def _attention(
        self,
        batch: Microbatch,
        plan: AttentionPlan,
        *,
        causal: bool,
        bias: DistanceBias | None = None,
    ) -> Attend:
        runtime, window = self.runtime, self.architecture.window
        if runtime.flash and batch.may_flash and bias is None and can_flash(plan, causal=causal):
            return self.recompute.attention(FlashAttention(plan, causal=causal, window=window))
        padded = PackedAttention(plan, runtime.dtype, causal=causal, window=window, bias=bias)
        return self.recompute.attention(padded)

    def _context(self, batch: Microbatch, queries: Queries, *, causal: bool) -> Context:
        run, bias = (batch.text, self.decoder_bias) if causal else (batch.source, self.encoder_bias)
        assert run is not None
        context = Context(
            self._attention(batch, queries.own, causal=causal, bias=bias), len(run.ids)
        )
        if self._frequencies is not None:
            context.rotate_queries = Rotation(self._frequencies, queries.positions)
            context.rotate_keys = Rotation(self._frequencies, run.queries.positions)
        return context


def _among_earlier(
    name: str,
    prompts: Mapping[str, Tensor],
    cache: CacheSlots | None,
    seen: dict[str, Tensor] | None,
    keys_values: Tensor,
) -> Tensor:
    if seen is not None:
        seen[name] = keys_values
    deep = prompts[name].to(keys_values.dtype) if name in prompts else None
    if cache is not None:
        return cache.remember(name, keys_values, deep)
    return keys_values if deep is None else torch.cat([deep, keys_values])
