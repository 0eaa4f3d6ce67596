"""Turning a user's environment into checked batches of arrays.

A `Source` (source.py) finds the environment, describes it in a `Spec` (spec.py), and makes an `EnvBatch` (batch.py)
of it: from `single/` for plain copies, or from `batched/` for a library's own batch. `Envs` (vector.py) plays that.
"""
