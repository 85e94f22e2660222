"""The part of a frozen backbone that one rank holds: some layers, and a slice of each."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import (
    Architecture,
    LearnedPositions,
    RelativePositions,
)
from megatron_ptune.config.specs.prompt import EMBEDDINGS, is_lora
from megatron_ptune.kernels.cross_entropy import LogitShard
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.loss import VocabularyShard
from megatron_ptune.model.batching.microbatch import Microbatch, TokenRun
from megatron_ptune.model.layers.adapter_sites import Site, sites_of
from megatron_ptune.model.layers.adapters import BatchAdapters
from megatron_ptune.model.layers.attention import AttentionBackend, AttentionUse, BatchAttention
from megatron_ptune.model.layers.blocks import Layer
from megatron_ptune.model.layers.positions import PositionTable, RelativeBias
from megatron_ptune.model.layers.recompute import run_layers
from megatron_ptune.model.layers.sentence_layers import DenseLayer, read_dense_layers
from megatron_ptune.model.layers.tensor_parallel import (
    ColumnLinear,
    HeadBias,
    Norm,
    RowLinear,
    VocabularyTable,
)
from megatron_ptune.model.projections import projections
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.utils.errors import UserError


class Stage(nn.Module):
    """The layers of one pipeline stage, as one TP rank holds them.

    Layers keep their number in the whole backbone, so names are the same on every layout.

    Between stages goes one tensor: the encoder's hidden states, then the decoder's, as far as each
    has begun. Every stage has the microbatch, and so knows where one ends.
    """

    def __init__(self, architecture: Architecture, layers: range, runtime: Runtime) -> None:
        super().__init__()
        self.architecture, self.layer_numbers, self.runtime = architecture, layers, runtime
        self.head_split = architecture.head_split(runtime.world.tensor.size)
        first_decoder = architecture.encoder_layers
        self._encoder_layers = range(layers.start, min(layers.stop, first_decoder))
        self.decoder_layers = range(max(layers.start, first_decoder), layers.stop)
        self.cached_layers = [n for n in self.decoder_layers if n in architecture.key_owners]
        """The layers that have keys and values in the KV cache."""
        self.starts_decoder = first_decoder in layers
        self._is_last = layers.stop == architecture.num_layers
        starts_encoder = 0 in self._encoder_layers
        ends_encoder = first_decoder - 1 in layers

        self.layers = self._make_layers()
        self.embedding = VocabularyTable(architecture, runtime) if 0 in layers else None
        embeds_answer = architecture.has_encoder and self.starts_decoder
        self.decoder_embedding = VocabularyTable(architecture, runtime) if embeds_answer else None
        input_norm = architecture.input_norm if 0 in layers else None
        self.input_norm = None if input_norm is None else Norm(input_norm, architecture.hidden_size)
        self.encoder_norm = self._make_final_norm() if ends_encoder else None
        self.final_norm = self._make_final_norm() if self._is_last else None
        has_head = self._is_last and architecture.generates
        self.head = VocabularyTable(architecture, runtime) if has_head else None
        self.head_bias = HeadBias(self.head) if self.head and architecture.head_bias else None
        self.head_matrix: FrozenMatrix | None = None
        """The head's weight, which the loader sets, as it does each linear's `matrix`."""
        self.head_mean: Tensor | None = None
        self.folder: ModelFolder | None = None
        """The backbone's folder, which the loader sets too."""

        self.encoder_positions = self._make_position_table() if starts_encoder else None
        self.decoder_positions = self._make_position_table() if self.starts_decoder else None
        self.encoder_bias = self._make_relative_bias(self._encoder_layers)
        self.decoder_bias = self._make_relative_bias(self.decoder_layers)
        self._encoder_backend = self._make_backend(self._encoder_layers, self.encoder_bias)
        self._decoder_backend = self._make_backend(self.decoder_layers, self.decoder_bias)

    def through_dense_layers(self, vectors: Tensor) -> Tensor:
        """Returns pooled [texts, width] after a sentence encoder's Dense modules."""
        for layer in self._dense_layers:
            vectors = layer(vectors)
        return vectors

    def preload_dense_layers(self) -> None:
        """Reads any usable Dense modules now, so that no later change to the folder counts."""
        if not self.architecture.generates:
            with suppress(UserError):
                _ = self._dense_layers

    @cached_property
    def _dense_layers(self) -> list[DenseLayer]:
        """The Dense modules. A fault in them is raised only for a task that needs them."""
        assert self.folder is not None
        hidden_size, device = self.architecture.hidden_size, self.runtime.world.device
        return read_dense_layers(self.folder, hidden_size, device)

    @property
    def vocabulary(self) -> VocabularyShard:
        """The last stage's slice of the head."""
        assert self.head_matrix is not None
        group = self.runtime.world.tensor
        bias = None if self.head_bias is None else self.head_bias.weight
        columns = LogitShard(self.head_matrix.outputs, self.architecture.vocab_size, group, bias)
        kernels, softcap = self.runtime.kernels, self.architecture.logit_softcap
        return VocabularyShard(self.head_matrix, columns, kernels, softcap, self.head_mean)

    @property
    def attention_uses(self) -> list[AttentionUse]:
        """The distinct ways in which its layers attend."""
        return list(dict.fromkeys([*self._encoder_backend.uses(), *self._decoder_backend.uses()]))

    @cached_property
    def adapter_sites(self) -> dict[ColumnLinear | RowLinear, list[Site]]:
        """The linears that an adapter can change, each with where it does so."""
        sites: dict[ColumnLinear | RowLinear, list[Site]] = defaultdict(list)
        for projection in projections(self.architecture):
            if projection.layer in self.layer_numbers:
                linear = self.get_submodule(projection.path)
                assert isinstance(linear, ColumnLinear | RowLinear)
                shares, split_dim = list(linear.shares), linear.split_dims["weight"]
                sites[linear] += sites_of(projection, shares, split_dim, self.architecture)
        return dict(sites)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """The first stage's input vectors. Every rank of its TP group must ask together."""
        assert self.embedding is not None
        return self._looked_up(self.embedding, ids)

    def forward(
        self,
        batch: Microbatch,
        received: Tensor | None,
        prompts: Mapping[str, Tensor],
        captured: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """The hidden states to send on; on the last stage, the outputs', ready for the head.

        `prompts` are this rank's parts, stacked. `captured` receives each layer's keys and values.
        """
        encoded, hidden = self._split_received(batch, received)
        adapters = self._adapters(batch, prompts)
        if batch.encoder is not None and self._encoder_layers:
            if encoded is None:
                virtual, positions = prompts.get(EMBEDDINGS), self.encoder_positions
                encoded = self._embed(batch.encoder, self.embedding, virtual, positions)
            attention = self._encoder_backend.prepare(batch, prompts, None, captured, adapters)
            encoded = self._run_layers(self._encoder_layers, encoded, attention)
            if self.encoder_norm is not None:
                encoded = self.encoder_norm(encoded)
        if not self.decoder_layers:
            if encoded is None:  # a decoding step with no new row: idle, but it must send something
                return torch.zeros(
                    1, self.architecture.hidden_size, device=batch.decoder.ids.device
                )
            return encoded

        if self.starts_decoder:
            virtual = None if self.architecture.has_encoder else prompts.get(EMBEDDINGS)
            table = self.decoder_embedding or self.embedding
            hidden = self._embed(batch.decoder, table, virtual, self.decoder_positions)
        assert hidden is not None
        whole_encoded = self._encoded_for_decoder(batch, encoded)
        attention = self._decoder_backend.prepare(batch, prompts, whole_encoded, captured, adapters)
        hidden = self._run_layers(self.decoder_layers, hidden, attention)
        if self._is_last:
            return self._outputs(hidden, len(batch.output_indices))
        return hidden if encoded is None else torch.cat([encoded, hidden])

    def _adapters(self, batch: Microbatch, prompts: Mapping[str, Tensor]) -> BatchAdapters | None:
        has_adapters = any(map(is_lora, prompts))
        return BatchAdapters(self.adapter_sites, prompts, batch) if has_adapters else None

    def _split_received(
        self, batch: Microbatch, received: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The encoder's hidden states, and the decoder's."""
        if received is None or batch.encoder is None:
            return None, received
        encoded, hidden = received.tensor_split([self.runtime.share_size(len(batch.encoder.ids))])
        return encoded, hidden

    def _embed(
        self,
        run: TokenRun,
        table: VocabularyTable | None,
        prompts: Tensor | None,
        positions: PositionTable | None,
    ) -> Tensor:
        assert table is not None
        hidden = self._looked_up(table, run.ids.clamp(min=0))
        if prompts is not None and len(prompts):
            virtual = prompts.index_select(0, (~run.ids).clamp(min=0))
            hidden = torch.where(run.ids[:, None] < 0, virtual, hidden)
        hidden = _scaled(hidden, self.architecture.input_scale)
        if positions is not None:
            hidden = positions(hidden, run.queries.positions, run.token_types)
        if self.input_norm is not None:
            hidden = self.input_norm(hidden)
        return self.runtime.scatter_sp(hidden)

    def _looked_up(self, table: VocabularyTable, ids: Tensor) -> Tensor:
        return _scaled(table(ids).float(), self.architecture.embedding_scale)

    def _run_layers(self, numbers: range, hidden: Tensor, attention: BatchAttention) -> Tensor:
        layers = [partial(self.layers[str(number)], attention=attention) for number in numbers]
        layers_before = numbers.start - self.layer_numbers.start
        return run_layers(layers, hidden, self.runtime.recompute, layers_before)

    def _encoded_for_decoder(self, batch: Microbatch, encoded: Tensor | None) -> Tensor | None:
        """The encoder's whole output, once for all layers, so its gradient is summed once."""
        if encoded is None or batch.encoder is None:
            return None
        return self.runtime.to_tp_region(encoded, len(batch.encoder.ids))

    def _outputs(self, hidden: Tensor, count: int) -> Tensor:
        if self.final_norm is not None:
            hidden = self.final_norm(hidden)
        if self.head is None:
            return self.runtime.gather_sp(hidden)[:count]
        return self.runtime.to_tp_region(hidden * self.architecture.head_scale, count)

    def _make_layers(self) -> nn.ModuleDict:
        specs, width = self.architecture.layers, self.architecture.hidden_size
        layers = {str(n): Layer(specs[n], n, width, self.runtime) for n in self.layer_numbers}
        return nn.ModuleDict(layers)

    def _make_final_norm(self) -> Norm | None:
        spec = self.architecture.final_norm
        return None if spec is None else Norm(spec, self.architecture.hidden_size)

    def _make_position_table(self) -> PositionTable | None:
        positions = self.architecture.positions
        if not isinstance(positions, LearnedPositions):
            return None
        return PositionTable(self.architecture, positions)

    def _make_relative_bias(self, layers: range) -> RelativeBias | None:
        positions = self.architecture.positions
        if not layers or not isinstance(positions, RelativePositions):
            return None
        heads = self.head_split.queries(self.runtime.world.tensor.rank)
        causal = self.architecture.attentions[layers.start].causal
        return RelativeBias(positions, heads, causal=causal)

    def _make_backend(self, layers: range, relative_bias: RelativeBias | None) -> AttentionBackend:
        runtime = self.runtime
        return AttentionBackend(
            self.architecture.per_rank(runtime.world.tensor.size),
            layers,
            runtime.world.device,
            runtime.dtype,
            relative_bias=relative_bias,
            gpu_kernels=runtime.attention,
        )


def _scaled(hidden: Tensor, factor: float) -> Tensor:
    return hidden if factor == 1 else factor * hidden
