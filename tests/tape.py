"""A stand-in for CUDA graphs on a CPU, with the same traps."""

from stampede.capture.cpu_graph import record_cpu_graph


def record_tape(function):
    """The CPU's own graph under another name, so that it is also used for users' code and for tensor environments."""
    return record_cpu_graph(function)
