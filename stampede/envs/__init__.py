"""Turning a user's Gymnasium environment into checked batches of arrays."""
