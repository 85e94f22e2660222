"""From rows to microbatches: packing, static batches and the KV cache."""
