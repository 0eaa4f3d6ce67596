"""A stand-in for CUDA graphs on a CPU, with the same traps."""

from unittest import mock

from stampede.capture.cpu_graph import record_cpu_graph


def record_tape(function):
    """The CPU's own graph, but one that also holds users' code and tensor environments."""
    with mock.patch("stampede.networks.user_encoder.left_out_of_graph", lambda encode, obs: encode(obs)):
        return record_cpu_graph(function)
