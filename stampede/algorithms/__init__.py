"""Algorithms: each has its settings, the experience that it learns from, and its update."""
