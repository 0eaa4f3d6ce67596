"""Trying an environment before a run: how it is seeded, how slow it is, and whether other processes can load it."""
