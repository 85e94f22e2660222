"""From rows to microbatches: packing, buckets, static batches and the KV cache."""
