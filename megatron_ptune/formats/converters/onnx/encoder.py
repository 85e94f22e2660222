"""A BERT with a task's prompt and head, as ONNX operators.

Its attention has no order but that of the positions. So a prompt's tokens can stand first in every
row, however the rows are padded, and be given the positions that they had in training.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.architecture import (
    Activation,
    Architecture,
    LayerSpec,
    LearnedPositions,
    NormSpec,
)
from megatron_ptune.config.specs.prompt import (
    EMBEDDINGS,
    HEAD_BIAS,
    HEAD_WEIGHT,
    Prompt,
    layer_name,
)
from megatron_ptune.formats.converters.onnx.builder import FLOAT, INT, GraphBuilder
from megatron_ptune.formats.format import Content
from megatron_ptune.model.layers.sentence_layers import DenseLayer
from megatron_ptune.model.loading.whole_weights import WholeWeights

INPUTS = IDS, MASK = "input_ids", "attention_mask"

_HIDDEN_SCORE = -1e30
_END = 2**62


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """How the graph's input ids relate to the tokens that the task was tuned with."""

    first_virtual_id: int
    inserted: int
    """How many virtual tokens the graph adds. 0 if the input has them."""
    opening: int
    """The input's tokens that come before those."""
    separator: int | None
    """The token after which the second token type starts."""


class EncoderGraph:
    """Builds the graph of one task, which ends in an embedding or in a head."""

    def __init__(
        self, weights: WholeWeights, architecture: Architecture, prompt: Prompt, form: InputFormat
    ) -> None:
        self._weights, self._architecture = weights, architecture
        self._prompt, self._form = prompt, form
        self._op = op = GraphBuilder(INPUTS)
        self._batch = op("Shape", IDS, end=1)
        seen = self._after(np.ones(form.inserted, np.int64), MASK)
        hides = op("Mul", op("Cast", op("Sub", 1, seen), to=FLOAT), _HIDDEN_SCORE)
        self._score_mask = op("Unsqueeze", hides, [1, 2])

    def embedding_files(
        self, modes: Sequence[str], dense: Sequence[DenseLayer], *, normalizes: bool
    ) -> dict[str, Content]:
        op, states = self._op, self._states()
        vectors = op("Concat", *(self._pooled(states, mode) for mode in modes), axis=1)
        width = len(modes) * self._architecture.hidden_size
        for layer in dense:
            vectors = self._unit(vectors) if layer.module.follows_normalize else vectors
            vectors = op("Add", op("MatMul", vectors, layer.weight.numpy().T), layer.bias.numpy())
            name, width = layer.module.activation.capitalize(), len(layer.bias)
            vectors = self._activated(vectors, "gelu") if name == "Gelu" else op(name, vectors)
        vectors = self._unit(vectors) if normalizes else vectors
        return op.files({"embedding": (vectors, ["batch", width])})

    def head_files(self, objective: str, temperature: float) -> dict[str, Content]:
        op, states = self._op, self._states()
        if objective != "token-classification":
            states = self._pooled(states, "mean")
        weight, bias = self._prompt[HEAD_WEIGHT], self._prompt[HEAD_BIAS]
        logits = op("Add", op("MatMul", states, weight.T / temperature), bias / temperature)
        squash = "Sigmoid" if objective == "multi-label-classification" else "Softmax"
        by_token = ["length"] if objective == "token-classification" else []
        shape: list[str | int] = ["batch", *by_token, len(bias)]
        return op.files({"logits": (logits, shape), "probabilities": (op(squash, logits), shape)})

    def _pooled(self, states: str, mode: str) -> str:
        """[batch, hidden], from the states of the real tokens."""
        op = self._op
        is_real = op("Cast", op("Less", IDS, self._form.first_virtual_id), to=INT)
        shares = op("Unsqueeze", op("Cast", op("Mul", MASK, is_real), to=FLOAT), [2])
        if mode == "max":
            hidden = op("Mul", op("Sub", 1.0, shares), _HIDDEN_SCORE)
            return op("ReduceMax", op("Add", states, hidden), axes=[1], keepdims=0)
        if mode in ("cls", "lasttoken", "weightedmean"):
            places = op("CumSum", shares, 1, reverse=int(mode == "lasttoken"))
            is_first = op("Cast", op("Equal", places, 1.0), to=FLOAT)
            shares = op("Mul", shares, places if mode == "weightedmean" else is_first)
        total, count = (
            op("ReduceSum", x, [1], keepdims=0) for x in (op("Mul", states, shares), shares)
        )
        return op("Div", total, op("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)

    def _unit(self, vectors: str) -> str:
        op = self._op
        return op("Div", vectors, op("Max", op("ReduceL2", vectors, axes=[1]), 1e-12))

    def _states(self) -> str:
        """[batch, length, hidden], for the input's own tokens."""
        hidden, architecture = self._embedded(), self._architecture
        for number, layer in enumerate(architecture.layers):
            for name, branch in {"attention": self._attention, "mlp": self._mlp}.items():
                norm = f"layers.{number}.{name}.norm"
                if layer.residual == "pre_norm":
                    normed = self._norm(hidden, norm, layer.norm)
                    hidden = self._op("Add", hidden, branch(normed, number, layer))
                else:
                    hidden = self._op("Add", hidden, branch(hidden, number, layer))
                    hidden = self._norm(hidden, norm, layer.norm)
        hidden = self._norm(hidden, "final_norm", architecture.final_norm)
        if EMBEDDINGS not in self._prompt:
            return hidden
        return self._op("Slice", hidden, [self._form.inserted], [_END], [1])

    def _embedded(self) -> str:
        op, form, learned = self._op, self._form, self._architecture.positions
        assert isinstance(learned, LearnedPositions)
        words = self._array("embedding.weight")
        positions = op("Max", op("Sub", op("CumSum", MASK, 1), 1), 0)
        follows_prompt = op("Cast", op("GreaterOrEqual", positions, form.opening), to=INT)
        positions = op("Add", positions, op("Mul", follows_prompt, form.inserted))
        ids, types = IDS, op("Mul", IDS, 0)
        if form.separator is not None:
            separators = op("Mul", MASK, op("Cast", op("Equal", IDS, form.separator), to=INT))
            types = op("Min", op("CumSum", separators, 1, exclusive=1), 1)
        if EMBEDDINGS in self._prompt:
            words = np.pad(words, ((0, form.first_virtual_id - len(words)), (0, 0)))
            words, virtual = np.vstack([words, self._prompt[EMBEDDINGS]]), np.arange(form.inserted)
            ids = self._after(form.first_virtual_id + virtual, ids)
            positions = self._after(form.opening + virtual, positions)
            types = self._after(0 * virtual, types)
        table = self._array("decoder_positions.table.weight")[learned.first :]
        hidden = op("Add", op("Gather", words, ids), op("Gather", table, positions))
        if learned.token_types:
            table = self._array("decoder_positions.token_types.weight")
            hidden = op("Add", hidden, op("Gather", table, types))
        return self._norm(hidden, "input_norm", self._architecture.input_norm)

    def _attention(self, inputs: str, number: int, layer: LayerSpec) -> str:
        op, spec, name = self._op, layer.self_attention, f"layers.{number}.attention"
        queries, keys, values = (
            op("Reshape", x, [0, 0, spec.heads, spec.head_size])
            for x in self._projections(inputs, f"{name}.query_key_value")
        )
        if (prefix := self._prompt.get(layer_name(number))) is not None:
            keys, values = self._after(prefix[:, 0], keys), self._after(prefix[:, 1], values)
        queries, values = (op("Transpose", x, perm=[0, 2, 1, 3]) for x in (queries, values))
        scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 2, 3, 1]))
        shares = op("Softmax", op("Add", op("Mul", scores, spec.scale), self._score_mask))
        mixed = op("Transpose", op("MatMul", shares, values), perm=[0, 2, 1, 3])
        return self._projections(op("Reshape", mixed, [0, 0, -1]), f"{name}.output")[0]

    def _mlp(self, inputs: str, number: int, layer: LayerSpec) -> str:
        inner, *linear = self._projections(inputs, f"layers.{number}.mlp.up")
        inner = self._activated(inner, layer.mlp.activation)
        inner = self._op("Mul", inner, *linear) if linear else inner
        return self._projections(inner, f"layers.{number}.mlp.down")[0]

    def _activated(self, x: str, activation: Activation) -> str:
        op = self._op
        match activation:
            case "relu":
                return op("Relu", x)
            case "relu_squared":
                return op("Mul", x, op("Relu", x))
            case "silu":
                return op("Mul", x, op("Sigmoid", x))
            case "quick_gelu":
                return op("Mul", x, op("Sigmoid", op("Mul", x, 1.702)))
            case "gelu":
                curve = op("Erf", op("Div", x, math.sqrt(2)))
            case "gelu_tanh":
                cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
                curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", x, op("Add", curve, 1.0)), 0.5)

    def _norm(self, x: str, name: str, spec: NormSpec | None) -> str:
        op = self._op
        if spec is None:
            return x
        weight = self._array(f"{name}.weight")
        if spec.kind == "layer":
            bias = self._array(f"{name}.bias")
            return op("LayerNormalization", x, weight, bias, epsilon=spec.epsilon)
        mean_square = op("ReduceMean", op("Mul", x, x), axes=[-1])
        return op("Mul", op("Div", x, op("Sqrt", op("Add", mean_square, spec.epsilon))), weight)

    def _projections(self, inputs: str, name: str) -> list[str]:
        weights = self._weights.parts(f"{name}.weight")
        outputs = [self._op("MatMul", inputs, weight.float().numpy().T) for weight in weights]
        if f"{name}.bias" not in self._weights:
            return outputs
        biases = (bias.float().numpy() for bias in self._weights.parts(f"{name}.bias"))
        return [self._op("Add", x, bias) for x, bias in zip(outputs, biases, strict=True)]

    def _after(self, prefix: NDArray[Any], tokens: str) -> str:
        """Each row of [batch, length, ...], behind the same `prefix`."""
        if not len(prefix):
            return tokens
        shape = self._op("Concat", self._batch, prefix.shape, axis=0)
        return self._op("Concat", self._op("Expand", prefix, shape), tokens, axis=1)

    def _array(self, name: str) -> NDArray[Any]:
        return self._weights.read(name).float().numpy()
