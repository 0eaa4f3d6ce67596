"""How quickly a CartPole policy of 256-256 is served, beside RLlib's Ray Serve example, and with how much memory.

The same load generator calls both, and shares the cores with them. Each connection waits for an answer before it asks
again. In the trial of memory, every fourth request begins an episode that is never ended.
"""

import asyncio
import contextlib
import itertools
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import psutil
import uvloop

import stampede
from benchmarks.result_file import ResultFile, parser_for

_TRAINING = {"model.hidden": [256, 256], "run.steps": 4000, "run.backend": "local", "wandb.mode": "disabled"}
_NAMES = itertools.count()


def _requests(contender: str, length: int) -> Iterator[bytes]:
    """Of episodes that have `length` steps."""
    for episode in _NAMES:
        for step in range(length):
            body = {"observation": [0.01, -0.2, 0.03, step / 1000]} | ({} if contender == "rllib" else {"step": step})
            head = f"POST /episodes/{episode}/action HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: "
            yield f"{head}{len(text := json.dumps(body))}\r\n\r\n{text}".encode()


async def _load(contender: str, port: int, connections: int, count: int, length: int = 500) -> list[float]:
    """The seconds that each of `count` answers took."""
    seconds: list[float] = []

    async def ask() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in itertools.islice(_requests(contender, length), count // connections):
            began = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            size = re.search(rb"content-length: (\d+)", head)  # Ray Serve answers in chunks
            body = await (reader.readexactly(int(size[1])) if size else reader.readuntil(b"0\r\n\r\n"))
            seconds.append(time.perf_counter() - began)
            assert head.startswith(b"HTTP/1.1 200") and b'"action"' in body, head + body
        writer.close()

    await asyncio.gather(*(ask() for _ in range(connections)))
    return seconds


@contextlib.contextmanager
def _server(contender: str, run: str) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"replica": ["--replicas", "1"], "logged": ["--log", f"{run}/log"]}.get(contender, [])
    ours = ["stampede", "serve", run, *options, "--port"]
    command = [sys.executable, "-m", *(["benchmarks.serving.rllib"] if contender == "rllib" else ours), str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if line.startswith("Serving"))
            uvloop.run(_load(contender, port, 4, 400))
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def _cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (server, *server.children(recursive=True)))


def main() -> None:
    parser = parser_for("serving", __doc__)
    parser.add_argument("--contenders", nargs="*", default=["stampede", "logged", "replica", "rllib"])
    parser.add_argument("--requests", type=int, default=5000, help="for each number of connections")
    parser.add_argument("--soak", type=int, default=1_000_000, help="requests in the trial of memory")
    options = parser.parse_args()
    results = ResultFile(options)
    with tempfile.TemporaryDirectory() as run:
        stampede.train("ppo-cartpole", _TRAINING | {"run.dir": run, "eval.episodes": 0, "run.target_return": None})
        for contender in options.contenders:
            with _server(contender, run) as (port, server):
                for connections in (1, 32):
                    began, cpu = time.perf_counter(), _cpu_seconds(server)
                    seconds = uvloop.run(_load(contender, port, connections, options.requests))
                    rate, cpu = len(seconds) / (time.perf_counter() - began), _cpu_seconds(server) - cpu
                    median, p99 = (1000 * np.quantile(seconds, [0.5, 0.99])).round(2).tolist()
                    found = {"per_second": round(rate), "median_ms": median, "p99_ms": p99}
                    found |= {"cpu_ms": round(1000 * cpu / len(seconds), 3), "load": round(psutil.getloadavg()[0], 1)}
                    results.add({"trial": "speed", "contender": contender, "connections": connections} | found)
        if options.soak:
            with _server("stampede", run) as (port, server):
                megabytes = []
                for _ in range(10):
                    uvloop.run(_load("stampede", port, 50, options.soak // 10, length=4))
                    megabytes.append(round(server.memory_info().rss / 1e6, 1))
                results.add({"trial": "memory", "requests": options.soak, "megabytes": megabytes})
