"""A stage whose layers are transformers' own.

Its model's own `forward` makes what each layer is called with, such as rotations. The layers only
note those calls, and at the stage's last they all run, so that recomputation sees them together.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.generic import LinearSpec, LinearSplit
from megatron_ptune.config.specs.prompt import EMBEDDINGS
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.layers.attention import BatchAttention
from megatron_ptune.model.layers.planned import (
    PlannedExperts,
    PlannedLinear,
    StackedPart,
    computing,
    split_table,
    summing_gradient,
)
from megatron_ptune.model.layers.recompute import run_layers
from megatron_ptune.model.layers.sublayer import ResidualStream
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.model.stage import Stage
from megatron_ptune.pretrained.transformers_model import (
    ATTENTION,
    empty_model,
    has_stacked_experts,
    set_attribute,
)

_WITH_ALL_HEADS: dict[LinearSplit | None, LinearSplit] = {"column": "gathered", "row": "scattered"}


@dataclass
class _Pass:
    """A microbatch on its way through the model's `forward`."""

    attention: BatchAttention
    inputs: Tensor
    received: Tensor | None
    layers: list[Callable[[ResidualStream], ResidualStream]] = field(default_factory=list)


class _Finished(Exception):  # noqa: N818 (it is no error)
    """Leaves the model's `forward` with the states at the stage's end."""


_pass: ContextVar[_Pass] = ContextVar("pass")


class GenericStage(Stage):
    """Some of a transformers model's layers, with our linears, experts and attention in them.

    If the layers read the input vectors, those go from stage to stage before the hidden states.
    """

    def __init__(self, architecture: Architecture, layers: range, runtime: Runtime) -> None:
        super().__init__(architecture, layers, runtime)
        assert architecture.generic is not None
        self._generic = generic = architecture.generic
        self.model: Any = empty_model(generic.settings, runtime.world.device)
        self.model.config._attn_implementation = ATTENTION
        _replace(self.model.get_submodule(generic.embedding), lambda _: _pass.get().inputs)
        _replace(self.model.get_submodule(generic.head), _finish)
        for number, layer in enumerate(self.model.get_submodule(generic.layers)):
            if number in layers:
                self._plan(number, layer)
                layer.forward = partial(self._note_call, number, layer)
            else:
                _replace(layer, self._skip)
        for table in generic.layer_tables:  # Gemma 4's has half of the model's weights
            split_table(self.model.get_submodule(table.path), table, layers, runtime)

    def forward(
        self,
        batch: Microbatch,
        received: Tensor | None,
        prompts: Mapping[str, Tensor],
        captured: dict[str, Tensor] | None = None,
    ) -> Tensor:
        run, sends_inputs = batch.decoder, self._generic.layers_read_inputs
        adapters = self._adapters(batch, prompts)
        attention = self._decoder_backend.prepare(batch, prompts, None, captured, adapters)
        if received is None:
            inputs = self._embed(run, self.embedding, prompts.get(EMBEDDINGS), None)
            inputs = summing_gradient(inputs, self.runtime)
        else:
            inputs, received = received.chunk(2) if sends_inputs else (received, received)
        token = _pass.set(_Pass(attention, inputs[None].clone(), received))
        try:
            # A virtual token has the first id wherever the model looks up more than its vector.
            ids, positions = run.ids.clamp(min=0)[None], run.queries.positions[None]
            self.model(input_ids=ids, position_ids=positions, use_cache=False)
        except _Finished as finished:
            hidden = finished.args[0][0].float()
        finally:
            _pass.reset(token)
        if not self._is_last:
            return torch.cat([inputs, hidden]) if sends_inputs else hidden
        outputs = hidden.index_select(0, batch.output_indices)
        return (outputs * self.architecture.head_scale).to(self.runtime.dtype)

    def _make_layers(self) -> nn.ModuleDict:
        return nn.ModuleDict()

    def _plan(self, number: int, layer: nn.Module) -> None:
        """Puts our modules into a layer."""
        spec, form = self.architecture.layers[number], self._generic.experts
        repeats_heads = spec.self_attention.split(self.runtime.world.tensor.size).copies > 1
        for linear in spec.linears:
            if repeats_heads and linear.sublayer == "attention":  # the plan would cut a head
                linear = replace(linear, split=_WITH_ALL_HEADS.get(linear.split, linear.split))
            first, *others = linear.paths
            widens = _widens(layer, linear, self.architecture.hidden_size)
            set_attribute(layer, first, PlannedLinear(linear, widens, self.runtime))
            for path in others:
                set_attribute(layer, path, StackedPart(path))
        for path, module in dict(layer.named_modules()).items():
            if form is not None and has_stacked_experts(module):
                set_attribute(layer, path, PlannedExperts(module, spec.mlp, form, self.runtime))

    def _skip(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        count = self._generic.layer_results
        return hidden_states if count is None else (hidden_states, *[None] * (count - 1))

    def _note_call(
        self, number: int, layer: nn.Module, hidden_states: Tensor, *args: Any, **options: Any
    ) -> Any:
        this = _pass.get()
        this.layers.append(partial(self._run_layer, number, layer, this.attention, args, options))
        if number != self.layer_numbers[-1]:
            return self._skip(hidden_states)
        hidden = hidden_states if this.received is None else this.received[None]
        hidden = run_layers(this.layers, hidden, self.runtime.recompute, 0)
        return self._skip(hidden) if self._is_last else _finish(hidden)

    def _run_layer(
        self,
        number: int,
        layer: nn.Module,
        attention: BatchAttention,
        args: tuple[Any, ...],
        options: dict[str, Any],
        stream: ResidualStream,
    ) -> ResidualStream:
        with computing(number, self.architecture.attentions[number], attention, self.runtime):
            results = type(layer).forward(layer, stream.hidden, *args, **options)
        return ResidualStream(results if self._generic.layer_results is None else results[0])


def _replace(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Takes a module's weights and its work away. The model may still read its attributes."""
    for name in dict(module.named_parameters(remove_duplicate=False)):
        set_attribute(module, name, None)
    module.forward = forward


def _finish(hidden: Tensor) -> NoReturn:
    raise _Finished(hidden)


def _widens(layer: nn.Module, linear: LinearSpec, hidden_size: int) -> bool:
    """An MLP's units may stay in half precision, unless a layer norm would refuse them."""
    neighbours = layer.get_submodule(linear.paths[0].rpartition(".")[0]).modules()
    has_norm = any(isinstance(module, nn.LayerNorm) for module in neighbours)
    makes_units = linear.sublayer == "mlp" and linear.inputs == hidden_size < min(linear.outputs)
    return has_norm or not makes_units
