"""The tensors that a microbatch's layers and loss hold on one rank, in bytes."""

from dataclasses import dataclass
from functools import cached_property

from megatron_ptune.config.specs.architecture import Architecture, AttentionSpec, DeltaNetSpec
from megatron_ptune.kernels.budgets import (
    CHUNK,
    FLOAT32,
    GPU_LOGITS_PER_CHUNK,
    KEPT_MASK_SIZE,
    LOGITS_PER_CHUNK,
)
from megatron_ptune.training.check.peak_microbatch import MicrobatchSize
from megatron_ptune.training.plan.run_plan import RunPlan

_COPIES_IN_A_CHUNK = 8


@dataclass(frozen=True)
class ActivationMemory:
    """An estimate of the bytes that one microbatch's activations take on a rank."""

    plan: RunPlan
    size: MicrobatchSize
    matmul_bytes: int
    on_gpu: bool

    def layer_input(self, layer: int) -> float:
        return self._tokens(layer) * self._state

    def kept(self, layer: int, *, selective: bool) -> float:
        """What a layer keeps for the backward pass."""
        spec = self._architecture.layers[layer]
        tokens, queries = self._tokens(layer), self._queries(layer)
        tensors = [tokens * self._state, queries * self._state, queries * self._inner(layer)]
        if spec.cross_attention is not None:
            tensors.append(queries * self._state)
        if spec.residual == "sandwich":
            tensors += [queries * self._state] * 2
        if spec.mlp.experts is not None:  # the activation's output, for its weight's gradient
            tensors.append(queries * self.matmul_bytes * spec.mlp.active_size)
        tensors += self._adapter_inputs(layer)
        if isinstance(spec.mixer, DeltaNetSpec):  # all but its projections is made again
            projected = spec.mixer.channels + spec.mixer.value_heads * spec.mixer.value_size
            return sum(tensors) + tokens * self.matmul_bytes * projected
        if selective:
            whole_state = self.matmul_bytes * self._architecture.hidden_size
            tensors += [tokens * whole_state] * (1 + (spec.cross_attention is not None))
            return sum(tensors)
        tensors += self._attention(spec.mixer, queries, tokens + self._deep_tokens)
        if spec.cross_attention is not None:
            tensors += self._attention(spec.cross_attention, queries, self.size.encoder)
        return sum(tensors)

    def temporary(self, layer: int) -> float:
        """The further bytes at the peak of a layer's backward pass, in its MLP or attention."""
        mixer = self._architecture.layers[layer].mixer
        tokens, queries = self._tokens(layer), self._queries(layer)
        in_mlp = [queries * self._inner(layer)] * 2
        if experts := self._architecture.layers[layer].mlp.experts:
            row = self.matmul_bytes * self._architecture.hidden_size
            in_mlp += [queries * experts.per_token * row] * 2
        if isinstance(mixer, DeltaNetSpec):
            in_attention = self._recurrence(mixer, tokens)
        else:
            in_attention = self._attention(mixer, queries, tokens + self._deep_tokens) * 2
            if not self.on_gpu:  # tiled attention works in float32
                in_attention = [size * FLOAT32 / self.matmul_bytes for size in in_attention]
        return 2 * tokens * self._state + max(sum(in_mlp), sum(in_attention))

    def loss(self) -> float:
        """The bytes of a chunk of logits. The plain kernel makes a copy of them."""
        width = self._architecture.vocab_size / self.plan.placement.layout.tensor
        logits = self.size.outputs * width
        if self.on_gpu:
            return min(logits, GPU_LOGITS_PER_CHUNK) * self.matmul_bytes
        return 2 * min(logits, LOGITS_PER_CHUNK) * FLOAT32

    def masks(self, layers: range) -> float:
        """The bytes of tiled attention's masks, for a window or a relative bias."""
        if self.on_gpu:
            return 0
        by_stack: dict[bool, float] = {}
        for layer in filter(self._architecture.attentions.__contains__, layers):
            mixer = self._architecture.attentions[layer]
            length = self._tokens(layer) / self.size.rows
            entries = self._tokens(layer) * length
            if mixer.relative_bias_factor is not None:
                by_stack[mixer.causal] = entries * mixer.heads
            elif mixer.window is not None and mixer.window < length:
                by_stack[mixer.causal] = entries
        return sum(FLOAT32 * min(entries, KEPT_MASK_SIZE) for entries in by_stack.values())

    @cached_property
    def _architecture(self) -> Architecture:
        return self.plan.backbone.architecture.per_rank(self.plan.placement.layout.tensor)

    def _tokens(self, layer: int) -> float:
        architecture = self._architecture
        reads_encoder_ids = layer < architecture.encoder_layers or not architecture.generates
        return self.size.encoder if reads_encoder_ids else self.size.decoder

    def _queries(self, layer: int) -> float:
        is_last = layer == self._architecture.narrowed_layer
        return self.size.outputs if is_last else self._tokens(layer)

    @property
    def _deep_tokens(self) -> int:
        tasks = self.plan.prompts.tasks.values()
        return sum(task.template.virtual_tokens for task in tasks if task.depth == "layers")

    @property
    def _state(self) -> float:
        """The bytes of a token's state between matmuls."""
        shares = self.plan.placement.layout.tensor if self.plan.kernels.sequence_parallel else 1
        return FLOAT32 * self._architecture.hidden_size / shares

    def _adapter_inputs(self, layer: int) -> list[float]:
        """The inputs of a layer's adapted linears, for A's gradient. Attention keeps its own."""
        lora, spec = self.plan.prompts.lora, self._architecture.layers[layer]
        if lora is None:
            return []
        hidden, numbers = self._architecture.hidden_size, []
        if lora.targets != "mlp":
            numbers += [self._tokens(layer) * hidden] * (1 + (spec.cross_attention is not None))
        if lora.targets != "attention" and spec.mlp.experts is None:
            numbers += [self._queries(layer) * width for width in (hidden, spec.mlp.size)]
        return [self.matmul_bytes * count for count in numbers]

    def _inner(self, layer: int) -> float:
        mlp = self._architecture.layers[layer].mlp
        return self.matmul_bytes * mlp.active_size * (1 + mlp.gated)

    def _attention(self, spec: AttentionSpec, queries: float, keys: float) -> list[float]:
        """Queries, outputs, and keys with values; and as much again before a norm of the heads."""
        head = self.matmul_bytes * spec.head_size
        for_queries, for_keys = queries * spec.heads * head, keys * 2 * spec.key_heads * head
        before_norm = [for_queries + for_keys] if spec.query_key_norm else []
        gated = [for_queries] * spec.output_gate
        return [for_queries, for_queries, for_keys, *before_norm, *gated]

    def _recurrence(self, spec: DeltaNetSpec, tokens: float) -> list[float]:
        """What the delta rule keeps while a layer's backward pass runs."""
        chunks = tokens / CHUNK + self.size.rows / 2
        widths = [spec.key_size, spec.value_size, CHUNK] * _COPIES_IN_A_CHUNK
        states = [chunks * spec.state_numbers] * 2
        return [
            FLOAT32 * x for x in (*states, *(chunks * CHUNK * spec.value_heads * x for x in widths))
        ]
