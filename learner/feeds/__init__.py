"""Feeds: how what the replay actor delivers becomes batches inside the captured update."""
