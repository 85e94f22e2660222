"""How much the kernels hold at once. Planning reads these too, and so they need no torch."""

FLOAT32 = 4
"""Its bytes."""

LOGITS_PER_CHUNK = 2**23
GPU_LOGITS_PER_CHUNK = 2**27  # a matmul over fewer targets would wait for the head's weights

NF4_BLOCK = 64

CHUNK = 64
"""The most tokens that a recurrence takes at once."""

KEPT_MASK_SIZE = 2**23
"""Tiled attention keeps masks for all layers up to this many entries, and rebuilds the rest."""

DIRECTIONS = 64
"""How many directions of a projection's inputs an adapter's whitening shrinks."""
