"""Environments that are known by an id: those in the registry of Gymnasium, Atari games, and DeepMind Control."""
