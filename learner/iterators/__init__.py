"""Batch iterators: how the replay server's messages become batches inside the captured update."""
