"""What the timings should show on one H100, in bf16."""

from benchmarks.gpu.grid import ALONE, BESIDE_PEFT, LONG_ROWS, OURS
from benchmarks.gpu.shapes import QWEN

SPEEDUP_TARGETS = {
    (BESIDE_PEFT, "1B", 40): 8.0,
    (BESIDE_PEFT, "1B", 250): 3.0,
    (BESIDE_PEFT, "1B", 2000): 2.0,
    (BESIDE_PEFT, "7B", 40): 4.0,
    (BESIDE_PEFT, "7B", 250): 2.0,
    (BESIDE_PEFT, "7B", 2000): 1.5,
}
"""Over plain PEFT, by kind of turn, backbone and row length."""

SHARE_OF_PEAK_TARGETS = {(BESIDE_PEFT, "7B", 250): 0.6, (BESIDE_PEFT, "7B", 2000): 0.6}
BUSY_TARGET = 0.9

TOKEN_RATE_TARGETS = {(QWEN, OURS, LONG_ROWS.tokens): 18_000}
"""In training, by backbone, side and row length."""

BANDWIDTH_TARGETS = {(QWEN, OURS, ALONE.tokens, ALONE.batch): 0.6}
"""Decoding's share of the rate that memory allows, by backbone, side, input length and batch."""
