"""Losses, algorithms and the loop that runs their captured updates."""
