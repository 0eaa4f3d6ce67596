"""Answering HTTP requests with actions: from a trained policy, or from a run that learns from its clients."""
