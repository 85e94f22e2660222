"""A checkpoint that has all of a layer's experts in one tensor, shown as if each had its own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from megatron_ptune.config.specs.generic import ExpertsForm
from megatron_ptune.pretrained.protocol import Region, Weights, coded_weight
from megatron_ptune.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.pretrained.coded_weight import CodedWeight

_USUAL_FORM = ExpertsForm((), "gate_up_proj", ("gate_proj", "up_proj"), is_transposed=False)


class _Place(NamedTuple):
    key: str
    expert: int
    part: int
    parts: int


class StackedExperts:
    """Weights in which each expert has its own tensors, read from a layer's stacked ones."""

    def __init__(self, stored: Weights, experts: int, form: ExpertsForm | None = None) -> None:
        self.name, self._stored, self._experts = stored.name, stored, experts
        form = form or _USUAL_FORM
        projections = {form.first: form.parts, "down_proj": ("down_proj",)}
        self._is_transposed = form.is_transposed
        self._keys: dict[str, _Place | None] = {}
        for key in stored:
            block, _, name = key.rpartition(".")
            if not (block.endswith(".experts") and name in projections):
                self._keys[key] = None
                continue
            for expert in range(experts):
                for part, projection in enumerate(projections[name]):
                    place = _Place(key, expert, part, len(projections[name]))
                    self._keys[f"{block}.{expert}.{projection}.weight"] = place

    def __contains__(self, key: str) -> bool:
        place = self._keys.get(key)
        return key in self._keys and (key if place is None else place.key) in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def shape(self, key: str) -> tuple[int, ...]:
        place = self._keys[key]
        if place is None:
            return self._stored.shape(key)
        shape = self._stored.shape(place.key)
        if self._is_transposed:
            shape = *shape[:1], *shape[:0:-1]
        if len(shape) != 3 or shape[0] != self._experts or shape[1] % place.parts:
            raise UserError(
                f"{self.name}: {place.key} has the shape {list(shape)}, but its config calls for "
                f"{self._experts} experts. Use the config that came with the weights."
            )
        return shape[1] // place.parts, shape[2]

    def coded(self, key: str) -> "CodedWeight | None":
        return coded_weight(self._stored, key) if self._keys[key] is None else None

    def read(self, key: str, region: Region) -> "Tensor":
        place = self._keys[key]
        if place is None:
            return self._stored.read(key, region)
        height = self.shape(key)[0]
        rows = range(place.part * height, (place.part + 1) * height)[region[0]]
        own = slice(rows.start, rows.stop), region[1] if len(region) > 1 else slice(None)
        expert = slice(place.expert, place.expert + 1)
        if self._is_transposed:
            return self._stored.read(place.key, (expert, *own[::-1]))[0].T
        return self._stored.read(place.key, (expert, *own))[0]
