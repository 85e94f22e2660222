"""What `make gpu-check` measures: backbones, row lengths and sides, and their order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.markdown import Json

OURS, PEFT, COMPILED = "ours", "peft", "peft_compiled"


@dataclass(frozen=True)
class RowSize:
    tokens: int
    """On average, with the virtual tokens."""
    batch: int


@dataclass(frozen=True)
class Grid:
    backbones: Mapping[str, Mapping[str, Any]]
    """Each one's settings in transformers' config."""
    sizes: tuple[RowSize, ...]
    turns: tuple[tuple[str, str], ...]
    """Each backbone with each side, the most important first, since time may run out."""
    steps: int

    def cases(self) -> list[Json]:
        """As a results file has them before anything is measured."""
        return [
            {"backbone": backbone, "tokens": size.tokens, "batch": size.batch}
            | {side: {"not_measured": "not reached"} for side in (OURS, PEFT, COMPILED)}
            for backbone in self.backbones
            for size in self.sizes
        ]


def _llama(layers: int, width: int, mlp: int, heads: int, key_heads: int, vocab: int) -> Json:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocab,
    }


def _t5(layers: int, width: int, mlp: int, heads: int, head_size: int, vocab: int) -> Json:
    return {
        "model_type": "t5",
        "num_layers": layers,
        "d_model": width,
        "d_ff": mlp,
        "num_heads": heads,
        "d_kv": head_size,
        "vocab_size": vocab,
        "decoder_start_token_id": 0,
    }


FULL = Grid(
    # The shapes of TinyLlama, Llama 2 7B and T5-3B.
    backbones={
        "1B": _llama(layers=22, width=2048, mlp=5632, heads=32, key_heads=4, vocab=32_000),
        "7B": _llama(layers=32, width=4096, mlp=11008, heads=32, key_heads=32, vocab=32_000),
        "T5-3B": _t5(layers=24, width=1024, mlp=16384, heads=32, head_size=128, vocab=32_128),
    },
    # With a larger batch of long rows, PEFT's 7B would not be sure to fit 80 GB.
    sizes=(RowSize(40, batch=16), RowSize(250, batch=16), RowSize(2000, batch=2)),
    turns=(
        ("1B", OURS),
        ("1B", PEFT),
        ("7B", OURS),
        ("7B", PEFT),
        ("1B", COMPILED),
        ("T5-3B", OURS),
        ("T5-3B", PEFT),
        ("7B", COMPILED),
        ("T5-3B", COMPILED),
    ),
    steps=10,
)

TINY = Grid(
    backbones={
        "tiny": _llama(layers=2, width=32, mlp=64, heads=2, key_heads=1, vocab=256),
        "T5-tiny": _t5(layers=2, width=32, mlp=64, heads=2, head_size=16, vocab=256),
    },
    sizes=(RowSize(40, batch=4), RowSize(100, batch=2)),
    turns=(
        ("tiny", OURS),
        ("tiny", PEFT),
        ("T5-tiny", OURS),
        ("T5-tiny", PEFT),
        ("tiny", COMPILED),
        ("T5-tiny", COMPILED),
    ),
    steps=2,
)

SPEEDUP_TARGETS = {
    ("1B", 40): 8.0,
    ("1B", 250): 3.0,
    ("1B", 2000): 2.0,
    ("7B", 40): 4.0,
    ("7B", 250): 2.0,
    ("7B", 2000): 1.5,
}
"""Over plain PEFT on one H100 or H200, by backbone and row length."""

SHARE_OF_PEAK_TARGETS = {("7B", 250): 0.6, ("7B", 2000): 0.6}
BUSY_TARGET = 0.9
