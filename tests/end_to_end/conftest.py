import contextlib
import secrets
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.end_to_end.commands import Commands, marked_processes


@pytest.fixture
def commands(tmp_path):
    """Runs commands in a folder of their own, and checks that they leave no process behind."""
    commands = Commands(tmp_path)
    yield commands
    left = marked_processes(commands.mark)
    names = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    assert names == []


@pytest.fixture(scope="session")
def ray_head(tmp_path_factory):
    """A cluster that was started apart from any run, in another folder. Yields the variables to join it."""
    with started_head(tmp_path_factory.mktemp("head")) as variables:
        yield variables


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def started_head(home, gpus=0, launcher=(), cpus=2, options=(), port=None):
    """The `gpus` are only a number to Ray. `launcher` is a command that starts the head."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses where it is
    port = port or free_port()
    joining = {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    owner, log = Commands(home), home / "head.log"
    words = f"start --head --block --port={port} --num-cpus={cpus} --num-gpus={gpus} --include-dashboard=false".split()
    with log.open("w") as output:
        head = subprocess.Popen(
            [*launcher, sys.executable, "-um", "ray.scripts.scripts", *words, *options],
            env=owner.environment | joining | {"HOME": str(home)},
            cwd=home,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 90
        while "Ray runtime started" not in log.read_text():
            assert head.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield joining | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    finally:
        head.send_signal(signal.SIGTERM)
        _, alive = psutil.wait_procs(marked_processes(owner.mark), timeout=5)
        for process in alive:
            process.kill()
