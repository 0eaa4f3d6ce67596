"""The parts that a `Spec` is made of: trees of arrays, actions, sets, and the columns of a table."""
