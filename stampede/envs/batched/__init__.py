"""Environments that come as a whole batch, whose arrays may stay on a GPU."""
