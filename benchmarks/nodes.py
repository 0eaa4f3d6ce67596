"""Runs on separate nodes, which are network namespaces of this machine. Exits 1 if a run misses its target.

`soak` kills or drains a node and adds one every few minutes. `delay` compares the rate with and without 20 ms for each
packet from one node to another. The simulators sleep, so both need little CPU.

python -m benchmarks nodes soak --minutes 30
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.result_file import ResultFile, parser_for
from tests.deploy.nodes import SLEEPY, Nodes

WORKERS, ACTORS = 3, 3
ROLES = ACTORS + 3
GOOD_RETURN = 42  # of 50, while exploring; random play earns 12.5
SMALL = f"{SLEEPY} actors.count={ACTORS} actors.total_envs=6 run.log_seconds=2"
PRESETS = {"dqn": "dqn replay.samples_per_insert=8 replay.warmup=500 replay.capacity=100000", "ppo": "ppo"}
DELAYED = [("dqn", 8), ("ppo", 72), ("ppo", 8)]  # each preset's own chunk, and the shortest that many copies give


@contextlib.contextmanager
def training(words: str, most: int = WORKERS, delay: float = 0) -> Iterator[Nodes]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Nodes(Path(folder), most, 2, delay)) as nodes:
        workers = [nodes.add_worker() for _ in range(WORKERS)]
        nodes.train(words, workers=WORKERS)
        nodes.wait_for_roles(ROLES, on=workers)
        yield nodes


def rate(nodes: Nodes, seconds: float) -> float:
    """Steps a second from now on, between the first and the last row of metrics that count new steps."""
    seen = len(nodes.run.rows)
    time.sleep(seconds)
    rows = [row for row in nodes.run.rows[seen - 1 :] if "env_steps" in row]
    first, *_, last = (row for before, row in itertools.pairwise(rows) if row["env_steps"] > before["env_steps"])
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def delay(options: argparse.Namespace) -> Iterator[dict]:
    for preset, chunk in DELAYED:
        words, rates = f"{PRESETS[preset]} {SMALL} actors.chunk={chunk} learner.batch_size=48 {options.set}", []
        for one_way in (1e-6, 0.02):  # the same switch carries both
            with training(words, delay=one_way) as nodes:
                rates.append(round(rate(nodes, options.seconds)))
        yield {"preset": preset, "chunk": chunk, "steps_per_second": rates, "met": rates[1] >= 0.9 * rates[0]}


def soak(options: argparse.Namespace) -> Iterator[dict]:
    rounds, rng, events = int(options.minutes * 60 // options.every), random.Random(0), []
    with training(f"{PRESETS['dqn']} {SMALL} model.hidden=[64,64] {options.set}", most=WORKERS + 1) as nodes:
        first_rate, first_memory = rate(nodes, 30), driver_memory(nodes)
        for number in range(rounds):
            began, running = time.monotonic(), [worker for worker in nodes.of("worker") if worker.is_running]
            victim = nodes.node_of("learner") if number % 3 == 0 else rng.choice(running)
            roles = [name for name, role in nodes.run.roles.items() if role["node"] == victim.address]
            how, running = ("kill", "terminate")[number % 2], [each for each in running if each is not victim]
            getattr(victim, how)()
            nodes.wait_for_roles(ROLES, on=running)
            recovered = time.monotonic()
            nodes.wait_for_roles(ROLES, on=[*running, nodes.add_worker(but=victim)])
            seconds = {"to_recover": round(recovered - began), "to_use_new_node": round(time.monotonic() - recovered)}
            events.append({"how": how, "roles": roles} | seconds)
            print(events[-1], flush=True)
            time.sleep(max(0, began + options.every - time.monotonic()))
        last_rate, last_memory = rate(nodes, 30), driver_memory(nodes)
        score = statistics.mean(nodes.run.column("train/return")[-20:])
        nodes.trainer.stop()
        yield {
            "minutes": round(nodes.run.summary["seconds"] / 60),
            "events": events,
            "restarts": nodes.run.summary["restarts"],
            "steps_per_second": [round(first_rate), round(last_rate)],
            "driver_mb": [first_memory, last_memory],
            "return": round(score, 1),
            "met": last_rate >= 0.9 * first_rate and score >= GOOD_RETURN,
        }


def driver_memory(nodes: Nodes) -> int:
    processes = psutil.Process(nodes.trainer.pid).children(recursive=True)
    return round(next(each for each in processes if "train" in each.cmdline()).memory_info().rss / 1e6)


def main() -> int:
    parser = parser_for("nodes", __doc__)
    parser.add_argument("trial", choices=["soak", "delay"])
    parser.add_argument("--minutes", type=float, default=30, help="of the soak")
    parser.add_argument("--every", type=float, default=180, help="seconds from one lost node to the next")
    parser.add_argument("--seconds", type=float, default=60, help="over which `delay` measures each rate")
    parser.add_argument("--set", default="", help="more settings for each run")
    options = parser.parse_args()
    results, met = ResultFile(options), True
    for result in {"soak": soak, "delay": delay}[options.trial](options):
        results.add({"trial": options.trial, "settings": options.set} | result)
        met &= result["met"]
    return int(not met)
