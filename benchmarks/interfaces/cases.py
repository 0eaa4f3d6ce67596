"""The time and memory of every command and of the Python API, on a small input and a large one.

    python -m benchmarks interfaces
    python -m benchmarks interfaces "stampede export" Player

Each measurement has a process of its own. A command is timed from its start, and a function once torch has been
imported. Exits 1 if the CPU time or the memory grows by more than 1.5 times as much as the input.
"""

import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from gymnasium.vector.utils import batch_space

import stampede
from benchmarks.business.simulators import Servers
from benchmarks.result_file import ResultFile, parser_for
from stampede.service import api  # noqa: F401 (so that no function's time includes the imports)

Timed = Callable[[], object]
_SHORTEST = 0.3  # seconds; a quicker call is repeated
_LOCAL = "run.backend=local wandb.mode=disabled eval.episodes=0 run.target_return=null"
_SERVERS = "env.factory=benchmarks.business.simulators:Servers"
_TRAININGS = {
    "vector": f"dqn {_SERVERS}",
    "Dict": "dqn env.factory=examples.warehouse.warehouse:Warehouse",
    "memory": "r2d2-memory",
    "team": "mappo-spread",
}
_folder = Path()


def new(suffix: str = "") -> Path:
    return _folder / f"{uuid.uuid4().hex}{suffix}"


def train(words: str, steps: int, folder: Path | None = None) -> Path:
    preset, *settings = f"{words} {_LOCAL} run.steps={steps} run.dir={(folder := folder or new())}".split()
    stampede.train(preset, settings)
    return folder


def run_of(kind: str = "vector", width: int = 128) -> Path:
    """A short run, which is trained when it is first needed."""
    folder = _folder / f"{kind}-{width}"
    return folder if folder.exists() else train(f"{_TRAININGS[kind]} model.hidden=[{width}]", 3000, folder)


def run_on_logs(steps: int) -> Path:
    logs = stampede.record(run_of(), steps, new(), [0.5])
    stampede.train("bc", f"dataset.path={logs} run.updates=100 run.dir={(run := new())} {_LOCAL}".split())
    return run


def command(words: str) -> Timed:
    arguments = [sys.executable, "-m", "stampede", *words.split()]
    return functools.partial(subprocess.run, arguments, check=True, capture_output=True)


def imports_torch(_: int) -> Timed:
    return functools.partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)


def bare_steps(steps: int) -> Timed:
    """The simulator and a network of the policy's size, one step at a time."""
    env, network = Servers(), bare_network()

    def play() -> None:
        observation = env.reset()[0]
        for _ in range(steps):
            observation, _, *ends, _ = env.step(network(observation[None])[0])
            observation = env.reset()[0] if any(ends) else observation

    return play


def bare_network() -> Callable[[np.ndarray], np.ndarray]:
    nn = torch.nn
    layers = nn.Sequential(nn.Linear(3, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 9)).requires_grad_(False)
    return lambda observations: layers(torch.from_numpy(observations)).argmax(1).numpy()


def acting(kind: str, count: int) -> Timed:
    player, spec = stampede.load_policy(run_of(kind)), stampede.load_policy(run_of(kind)).policy.spec
    space = spec.observations
    observation = (space if count == 1 else batch_space(space, count)).sample()
    if kind == "Dict":
        observation["action_mask"].fill(1)
    if kind == "team":
        observation = dict.fromkeys(spec.team.agents, observation)
    return functools.partial(player.act, observation)


@dataclass(frozen=True)
class Case:
    prepare: Callable[[int], Timed]
    unit: str = ""
    sizes: tuple[int, ...] = (1,)
    bare: Callable[[int], Timed] | None = None  # what the same work takes without Stampede


def exporting(suffix: str) -> Case:
    def prepare(width: int) -> Timed:
        return command(f"export {run_of(width=width)} --output {new(suffix)}")

    return Case(prepare, "units", (128, 1280), imports_torch)


def training(words: str) -> Case:
    return Case(lambda steps: lambda: train(words.format(folder=new()), steps), "steps", (4000, 40_000))


def copies_of_run(count: int) -> list[Path]:
    return [shutil.copytree(run_of(), new()) for _ in range(count)]


def sweeping(runs: int) -> Timed:
    settings = f"{_SERVERS} run.steps=3000 wandb.mode=disabled eval.episodes=1"
    return command(f"sweep dqn {settings} --grid optimizer.lr=1e-3 --seeds {runs} --dir {new()}")


def in_turn(runs: int) -> Timed:
    return lambda: [train(_TRAININGS["vector"], 3000) for _ in range(runs)]


CASES = {
    "stampede --help": Case(lambda _: command("--help")),
    "stampede presets": Case(lambda _: command("presets")),
    "stampede presets NAME": Case(lambda _: command("presets ppo"), bare=imports_torch),
    "stampede trust": Case(lambda _: command(f"trust {run_of()}"), bare=imports_torch),
    "stampede train": Case(
        lambda steps: command(f"train dqn {_SERVERS} wandb.mode=disabled run.steps={steps} run.dir={new()}"),
        "steps",
        (4000, 40_000),
    ),
    "stampede resume": Case(
        lambda steps: command(f"resume {copies_of_run(1)[0]} run.steps={3000 + steps}"), "steps", (1000, 10_000)
    ),
    "stampede eval": Case(
        lambda count: command(f"eval {run_of()} --episodes {count}"), "episodes", (100, 1000), imports_torch
    ),
    "stampede export .safetensors": exporting(".safetensors"),
    "stampede export .pt2": exporting(".pt2"),
    "stampede export .onnx": exporting(".onnx"),
    "stampede record": Case(
        lambda steps: command(f"record {run_of()} --steps {steps} --output {new()}"),
        "steps",
        (20_000, 200_000),
        imports_torch,
    ),
    "stampede estimate": Case(lambda steps: command(f"estimate {run_on_logs(steps)}"), "steps", (20_000, 200_000)),
    "stampede compare": Case(
        lambda count: command(f"compare {' '.join(map(str, copies_of_run(count)))} --metric train/return"),
        "runs",
        (2, 20),
    ),
    "stampede sweep": Case(sweeping, "runs", (2, 8), in_turn),
    **{f"train: {kind}": training(words) for kind, words in _TRAININGS.items()},
    "train: replay on disk": training(_TRAININGS["vector"] + " replay.directory={folder}"),
    "evaluate": Case(
        lambda count: functools.partial(stampede.evaluate, run_of(), count),
        "episodes",
        (100, 1000),
        lambda count: bare_steps(count * Servers.STEPS),
    ),
    "record": Case(
        lambda steps: (run := run_of()) and (lambda: stampede.record(run, steps, new())),
        "steps",
        (20_000, 200_000),
        bare_steps,
    ),
    "load_policy": Case(
        lambda width: functools.partial(stampede.load_policy, run_of(width=width)), "units", (128, 1280)
    ),
    "Player.act: vector": Case(
        functools.partial(acting, "vector"),
        "observations",
        (1, 10_000),
        lambda count: functools.partial(bare_network(), np.zeros((count, 3), np.float32)),
    ),
    **{
        f"Player.act: {kind}": Case(functools.partial(acting, kind), "observations", (1, 10_000))
        for kind in ("Dict", "memory", "team")
    },
}


def measure(prepare: Callable[[int], Timed], size: int) -> dict[str, float]:
    """One fork prepares, and a second one is timed, so that the memory of preparing does not count."""

    def timed(call: Timed) -> dict[str, float]:
        is_command = getattr(call, "func", None) is subprocess.run
        before, began = _usage(is_command), time.monotonic()
        sampled: dict[int, float] = {}
        if is_command:
            threading.Thread(target=_sample_descendants, args=[sampled], daemon=True).start()
        for calls in itertools.count(1):  # noqa: B007
            call()
            if (seconds := time.monotonic() - began) > _SHORTEST:
                break
        cpu, memory = _usage(is_command) - before
        cpu = max(cpu, sum(sampled.copy().values()))
        return {"seconds": seconds / calls, "cpu_seconds": cpu / calls, "memory_mb": memory}

    return _in_fork(lambda: _in_fork(functools.partial(timed, prepare(size))))


def _sample_descendants(cpu_seconds: dict[int, float]) -> None:
    """Nobody waits for most of Ray's processes, so their time does not count as that of children."""
    while True:
        time.sleep(0.1)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])


def _usage(of_command: bool) -> np.ndarray:
    """The CPU time and the peak memory in MB: of the children, or of this process with their time."""
    peak = resource.getrusage(resource.RUSAGE_CHILDREN if of_command else resource.RUSAGE_SELF).ru_maxrss
    return np.array([sum(os.times()[2 * of_command : 4]), peak / 1000])


def _in_fork(function: Callable[[], dict[str, float]]) -> dict[str, float]:
    def answer() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            theirs.send(function())

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=answer)).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def main() -> int:
    global _folder
    parser = parser_for("interfaces", __doc__)
    parser.add_argument("names", nargs="*", default=[""], help="the beginnings of the cases' names")
    results, scales = ResultFile(options := parser.parse_args()), True
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        _folder = Path(folder)
        for name, case in ((name, case) for name, case in CASES.items() if name.startswith(tuple(options.names))):
            measured = [measure(case.prepare, size) for size in case.sizes]
            result = {key: [float(f"{each[key]:.3g}") for each in measured] for key in measured[0]}
            if case.bare:
                bare = [measure(case.bare, size) for size in case.sizes]
                result["bare_cpu_seconds"] = [float(f"{each['cpu_seconds']:.3g}") for each in bare]
            results.add({"name": name, "unit": case.unit, "sizes": case.sizes} | result)
            allowed = 1.5 * case.sizes[-1] / case.sizes[0]
            scales &= result["cpu_seconds"][-1] <= allowed * result["cpu_seconds"][0]
            scales &= result["memory_mb"][-1] <= allowed * max(10, result["memory_mb"][0])
    return int(not scales)
