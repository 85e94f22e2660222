"""What a pass through transformers' model shows of its attention, its layers and its two ends."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface

from megatron_ptune.config.specs.architecture import AttentionSpec
from megatron_ptune.pretrained.transformers_model import attending_with, register_attention

_TOKENS = 11  # no model has that many of anything else
_MASKED = "ptune_traced"
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")
_LONGEST_MASK = 1 << 24
_OWN_MASKS = "its attention makes or applies masks itself"


class _Mask:
    """What stands for a mask in a trace. A model may slice it, and do nothing else with it."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self.function = mask_function

    def __getitem__(self, _: Any) -> "_Mask":
        return self

    def __getattr__(self, _: object) -> NoReturn:
        raise UnfitError(_OWN_MASKS)

    __radd__ = __getattr__


register_attention(_MASKED)
AttentionMaskInterface.register(_MASKED, _Mask)


class UnfitError(Exception):
    """The reason why a model cannot run through the generic family."""


class Trace(TorchFunctionMode):
    """One pass of a few tokens through a model that has stand-in weights."""

    def __init__(self, model: Any, layers: nn.ModuleList, max_positions: int) -> None:
        super().__init__()
        self.attentions: dict[int, AttentionSpec] = {}
        self.attention_modules: dict[int, nn.Module] = {}
        self.layer_results: int | None = None
        self.has_uneven_heads = False
        """Whether some layer's values differ in size from its keys, as in latent attention."""
        self._model = model
        self._layer: int | None = None
        self._window_of = cache(partial(_window_of, length=min(max_positions, _LONGEST_MASK)))
        self._keys: list[Tensor] = []
        self._inputs: dict[nn.Module, list[Tensor]] = {}
        self._ids = torch.arange(_TOKENS)[None]
        with ExitStack() as hooks:
            for number, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, number)))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            for linear in (x for x in layers.modules() if isinstance(x, nn.Linear)):
                hooks.enter_context(linear.register_forward_pre_hook(self._note_inputs))
            self._probe_head()
        if missing := set(range(len(layers))) - self.attentions.keys():
            raise UnfitError(f"its layer {min(missing)} does not use the attention interface")

    def inputs_by_linear(self) -> dict[nn.Module, Tensor]:
        """Returns those of the linears that see each token once, in the order of their calls."""
        once = {linear: calls[0] for linear, calls in self._inputs.items() if len(calls) == 1}
        return {linear: x for linear, x in once.items() if x.shape[:-1].numel() == _TOKENS}

    def embedding_scale(self) -> float:
        table = self._model.get_input_embeddings()
        rows, vectors = F.embedding(self._ids, table.weight), table(self._ids)
        scale = _rounded(vectors.norm() / rows.norm())
        if not torch.allclose(vectors, scale * rows, rtol=1e-4):
            raise UnfitError("its embedding does more than look up and scale a vector")
        return scale

    def _probe_head(self) -> None:
        """Runs the pass with known logits, to find the scale and the cap that they then get."""
        head = self._model.get_output_embeddings()
        given = torch.logspace(-3, 9, head.out_features).expand(1, _TOKENS, -1)
        head.forward = lambda _: given.clone()
        self._model.config._attn_implementation = _MASKED
        with torch.no_grad(), attending_with(self._attend), self:
            logits = self._model(input_ids=self._ids, use_cache=False).logits
        self.head_scale = _rounded(logits[0, 0, 0] / given[0, 0, 0])
        expected, self.logit_softcap = self.head_scale * given, None
        if logits.max() < expected.max() / 2:
            self.logit_softcap = cap = _rounded(logits.max())
            expected = cap * (expected / cap).tanh()
        is_alike = logits.shape == given.shape and torch.allclose(logits, expected, rtol=1e-4)
        if not is_alike or (head.bias is not None and self.head_scale != 1):
            raise UnfitError("it does more to its logits than scale and cap them")

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        # What it does with the numbers may show only on long rows, which no proof reaches.
        if function is torch.arange and self._layer is not None and len(result) == _TOKENS:
            raise UnfitError("its layers number the tokens themselves, so rows cannot be packed")
        return result

    def _enter(self, number: int, *_: Any) -> None:
        self._layer = number

    def _leave(self, _: nn.Module, __: Any, results: Any) -> None:
        self._layer = None
        self.layer_results = len(results) if isinstance(results, tuple) else None

    def _note_inputs(self, linear: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._inputs.setdefault(linear, []).append(arguments[0])

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        number = len(self.attentions)
        if self._layer != number or key.shape[2] != _TOKENS:
            raise UnfitError("its layers do not attend once each, to the tokens of the row")
        given = (name for name, x in options.items() if isinstance(x, Tensor))
        if unknown := [name for name in given if name not in _KNOWN_TENSORS]:
            raise UnfitError(f"its attention takes {unknown[0]}, which is not implemented")
        self.attentions[number] = AttentionSpec(
            heads=query.shape[1],
            key_heads=key.shape[1],
            head_size=max(key.shape[3], value.shape[3]),
            scale=options.get("scaling") or key.shape[3] ** -0.5,
            causal=True,
            window=self._window_of(attention_mask),
            softcap=options.get("softcap"),
            keys_from=next((n for n, earlier in enumerate(self._keys) if earlier is key), None),
        )
        self.attention_modules[number] = module
        self.has_uneven_heads |= key.shape != value.shape
        self._keys.append(key)
        return value.new_ones(1, _TOKENS, query.shape[1], value.shape[3]), None


def _window_of(mask: Any, length: int) -> int | None:
    """Returns the window of a mask, which must be causal and hide nothing else."""
    if not isinstance(mask, _Mask):
        raise UnfitError(_OWN_MASKS)
    keys, first = torch.arange(length), torch.tensor(0)
    queries = torch.tensor([length - 1, length // 2, length // 3, 0])[:, None]
    visible = mask.function(first, first, queries, keys).expand(len(queries), length)
    window = int(visible[0].sum())
    if not visible.equal((keys <= queries) & (keys > queries - window)):
        raise UnfitError("its attention's mask is neither causal nor a sliding window")
    return None if window == length else window


def _rounded(number: Tensor) -> float:
    return float(f"{number:.6g}")
