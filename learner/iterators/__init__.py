"""Batch iterators: how the replay actor's messages become batches inside the captured update."""
