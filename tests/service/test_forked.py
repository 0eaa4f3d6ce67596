import os
import subprocess

import psutil
import pytest

from stampede.service.launchers.forked import Forked

calls = []


class Served:
    def count(self):
        calls.append(None)
        return len(calls)

    def start_process(self):
        return subprocess.Popen(["sleep", "60"]).pid

    def crash(self):
        os._exit(1)


def test_a_fork_leaves_neither_state_nor_processes():
    for _ in range(2):
        with Forked(Served) as fork:
            assert (fork.count(), fork.count()) == (1, 2)
            started = psutil.Process(fork.start_process())
        assert not psutil.wait_procs([started], 1)[1] or started.status() == psutil.STATUS_ZOMBIE


def test_a_crash_is_noticed():
    with Forked(Served) as fork, pytest.raises(EOFError):
        fork.crash()
