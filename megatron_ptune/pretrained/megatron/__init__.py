"""megatron-core's distributed checkpoints, in the folders and archives that hold them."""
