"""What `make gpu-timings` measures, the most important first, since time may run out."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from benchmarks.gpu.shapes import DELTA_NET, EXPERTS, FULL_SHAPES, QWEN, TINY_SHAPES
from benchmarks.markdown import Json

BESIDE_PEFT, TRAINING, DECODING, ATTENTION = "beside PEFT", "training", "decoding", "attention"
BESIDE_LORA = "beside PEFT's LoRA"
OURS, INT8, NF4, PEFT, COMPILED = "ours", "int8", "nf4", "peft", "peft_compiled"
TORCH, TRITON = "torch", "triton"


@dataclass(frozen=True)
class RowSize:
    tokens: int
    """On average, with any virtual tokens."""
    batch: int
    spread: float = 0.5
    """How far lengths go from the average, as a share of it.

    In batches of 16, PEFT then pads 1.2 to 1.4 times; on clinc-domain and squad, 1.2 and 1.7 times.
    """


@dataclass(frozen=True)
class DecodingSize:
    tokens: int
    """Of each request's input."""
    batch: int


@dataclass(frozen=True)
class AttentionSize:
    heads: int
    head_size: int
    tokens: int
    """Each row's keys."""
    batch: int
    shared: int
    """How many of them are a prefix that all rows have."""


Size = RowSize | DecodingSize | AttentionSize


@dataclass(frozen=True)
class Turn:
    """What one process loads, and the sizes that it is timed on."""

    part: str
    """The name by which `--only` chooses it."""
    kind: str
    backbone: str | None
    side: str
    """Ours in bf16 or with quantised weights, a peer, or an attention kernel."""
    sizes: tuple[Size, ...]

    @property
    def package(self) -> str | None:
        """An optional one that it needs."""
        return {PEFT: "peft", COMPILED: "peft", NF4: "bitsandbytes"}.get(self.side)

    @property
    def has_peer(self) -> bool:
        return self.kind in (BESIDE_PEFT, BESIDE_LORA)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.kind, self.backbone, self.side]))


@dataclass(frozen=True)
class Grid:
    shapes: Mapping[str, Json]
    turns: tuple[Turn, ...]
    steps: int
    decoding_steps: int

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(turn.part for turn in self.turns))


def _turns(
    part: str, kind: str, backbones: list[str], sides: list[str], *sizes: Size
) -> list[Turn]:
    return [Turn(part, kind, *pair, sizes) for pair in product(backbones, sides)]


def _attention_turns(width: int, head_sizes: list[int], *rows: tuple[int, int, int]) -> list[Turn]:
    sizes = tuple(AttentionSize(width // x, x, *row) for x, row in product(head_sizes, rows))
    return [Turn("attention", ATTENTION, None, kernel, sizes) for kernel in (TORCH, TRITON)]


# With a larger batch of long rows, PEFT's 7B would not be sure to fit 80 GB.
_ROWS = RowSize(40, batch=16), RowSize(250, batch=16), RowSize(2000, batch=2)
_USUAL_ROWS, LONG_ROWS = _ROWS[1], RowSize(4096, batch=2, spread=0)
ALONE, _BATCHED, _LONG_INPUT = DecodingSize(128, 1), DecodingSize(128, 32), DecodingSize(16_000, 1)

FULL = Grid(
    FULL_SHAPES,
    (
        *_turns("peft", BESIDE_PEFT, ["1B", "7B"], [OURS, PEFT], *_ROWS),
        *_turns("adapters", BESIDE_LORA, ["1B", "7B"], [OURS, PEFT], *_ROWS),
        *_turns("long-rows", TRAINING, [QWEN], [OURS], LONG_ROWS, _USUAL_ROWS),
        *_turns("decoding", DECODING, [QWEN], [OURS, INT8, NF4], ALONE, _BATCHED, _LONG_INPUT),
        *_attention_turns(4096, [64, 128, 256], (3000, 4, 0), (3000, 8, 2000)),
        *_turns("quantized", TRAINING, [QWEN], [INT8, NF4], _USUAL_ROWS),
        *_turns("experts", TRAINING, [EXPERTS], [OURS], _USUAL_ROWS),
        *_turns("experts", DECODING, [EXPERTS], [OURS], ALONE, _BATCHED),
        *_turns("delta-net", TRAINING, [DELTA_NET], [OURS], _USUAL_ROWS),
        *_turns("delta-net", DECODING, [DELTA_NET], [OURS], ALONE, _BATCHED),
        # These have no target, and compiling takes minutes.
        *_turns("t5", BESIDE_PEFT, ["T5-3B"], [OURS, PEFT], *_ROWS),
        *_turns("compiled", BESIDE_LORA, ["1B", "7B"], [COMPILED], *_ROWS),
        *_turns("compiled", BESIDE_PEFT, ["1B", "7B", "T5-3B"], [COMPILED], *_ROWS),
    ),
    steps=10,
    decoding_steps=64,
)

_FEW_ROWS = RowSize(40, batch=4), RowSize(100, batch=2)
_FEW_REQUESTS = DecodingSize(20, 1), DecodingSize(20, 3)

TINY = Grid(
    TINY_SHAPES,
    (
        *_turns("peft", BESIDE_PEFT, ["tiny"], [OURS, PEFT], *_FEW_ROWS),
        *_turns("adapters", BESIDE_LORA, ["tiny"], [OURS, PEFT], *_FEW_ROWS),
        *_turns("long-rows", TRAINING, ["Qwen-tiny"], [OURS], RowSize(200, batch=2, spread=0)),
        *_turns("decoding", DECODING, ["Qwen-tiny"], [OURS, INT8, NF4], *_FEW_REQUESTS),
        *_attention_turns(64, [16], (30, 2, 0), (30, 2, 20)),
        *_turns("quantized", TRAINING, ["Qwen-tiny"], [INT8, NF4], _FEW_ROWS[0]),
        *_turns("experts", TRAINING, ["Experts-tiny"], [OURS], _FEW_ROWS[0]),
        *_turns("experts", DECODING, ["Experts-tiny"], [OURS], *_FEW_REQUESTS),
        *_turns("delta-net", TRAINING, ["DeltaNet-tiny"], [OURS], _FEW_ROWS[0]),
        *_turns("delta-net", DECODING, ["DeltaNet-tiny"], [OURS], *_FEW_REQUESTS),
        *_turns("t5", BESIDE_PEFT, ["T5-tiny"], [OURS, PEFT], *_FEW_ROWS),
        *_turns("compiled", BESIDE_LORA, ["tiny"], [COMPILED], *_FEW_ROWS),
        *_turns("compiled", BESIDE_PEFT, ["tiny", "T5-tiny"], [COMPILED], *_FEW_ROWS),
    ),
    steps=2,
    decoding_steps=4,
)
