"""Each command and function that is timed, with its inputs."""

import functools
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gymnasium.vector.utils import batch_space

import stampede
from benchmarks.business.simulators import Servers
from benchmarks.interfaces import growing
from stampede.service import api  # noqa: F401 (so that no function's time includes the imports)

Timed = Callable[[], object]
_LOCAL = "run.backend=local wandb.mode=disabled eval.episodes=0 run.target_return=null"
_SERVERS = "env.factory=benchmarks.business.simulators:Servers"
_GAME = "ppo-self-play env.factory=pettingzoo.classic.connect_four_v3:env"
_TRAININGS = {
    "vector": f"dqn {_SERVERS}",
    "Dict": "dqn env.factory=examples.warehouse.warehouse:Warehouse",
    "memory": "r2d2-memory",
    "team": "mappo-spread",
}
_GROWING = {
    "wide Dict": ("Keys", "keys", (10, 100)),
    "large team": ("Team", "agents", (10, 100)),
    "unequal team": ("UnequalTeam", "agents", (3, 30)),
}
folder = Path()  # for all runs and files


def new(suffix: str = "") -> Path:
    return folder / f"{uuid.uuid4().hex}{suffix}"


def train(words: str, steps: int, run: Path | None = None) -> Path:
    preset, *settings = f"{words} {_LOCAL} run.steps={steps} run.dir={(run := run or new())}".split()
    stampede.train(preset, settings)
    return run


def run_of(kind: str = "vector", width: int = 128) -> Path:
    """A short run, which is trained when it is first needed."""
    run = folder / f"{kind}-{width}"
    return run if run.exists() else train(f"{_TRAININGS[kind]} model.hidden=[{width}]", 3000, run)


def run_on_logs(steps: int) -> Path:
    logs = stampede.record(run_of(), steps, new(), [0.5])
    stampede.train("bc", f"dataset.path={logs} run.updates=100 run.dir={(run := new())} {_LOCAL}".split())
    return run


def on_table(table: pd.DataFrame) -> Timed:
    table.to_csv(path := new(".csv"), index=False)
    columns = {"observations": list(table.columns[3:]), "episode": "episode", "action": "action", "reward": "reward"}
    settings = [f"dataset.columns.{name}={value}" for name, value in columns.items()]
    words = [f"dataset.path={path}", "run.updates=100", *settings, *_LOCAL.split()]
    return lambda: stampede.train("bc", [*words, f"run.dir={new()}"])


def acting_on_table(rows: int) -> Timed:
    player = stampede.load_policy(on_table(growing.table(10_000))().run_dir)
    return functools.partial(player.act, growing.table(rows))


def training_on(kind: str, size: int) -> Timed:
    return functools.partial(train, f"ppo env.factory={growing.__name__}:{kind} env.kwargs.size={size}", 8000)


def acting_in(kind: str, size: int) -> Timed:
    player, observation = stampede.load_policy(training_on(kind, size)()), getattr(growing, kind)(size).reset()[0]
    for _ in range(200):  # until its graph is recorded
        player.act(observation)
    return functools.partial(player.act, observation)


def asking(size: int) -> Timed:
    """A whole episode, over HTTP."""
    run, observation = training_on("Keys", size)(), growing.Keys(size).reset()[0]

    def play() -> None:
        with stampede.serving(run, port=0) as url:
            episode = (client := stampede.Client(url)).start_episode()
            for _ in range(1000):
                client.get_action(episode, observation)
                client.log_returns(episode, 1.0)
            client.end_episode(episode, observation)

    return play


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


def each_growing(what: str, prepare: Callable[[str, int], Timed]) -> dict[str, Case]:
    kinds = _GROWING.items()
    return {f"{what}: {name}": Case(functools.partial(prepare, kind), *sizes) for name, (kind, *sizes) in kinds}


def filming(frames: int) -> Timed:
    run = train(f"ppo env.id=Pendulum-v1 env.kwargs.max_episode_steps={frames}", 3000)
    return command(f"eval {run} --episodes 1 --video {new('.mp4')}")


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
    "stampede eval --against": Case(
        lambda count: command(f"eval {train(_GAME, 3000)} --episodes {count} --against {train(_GAME, 3000)}"),
        "games",
        (100, 1000),
        imports_torch,
    ),
    "stampede eval --video": Case(filming, "frames", (100, 1000), imports_torch),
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
    "train: sac": Case(lambda steps: lambda: train("sac env.id=Pendulum-v1", steps), "steps", (2000, 20_000)),
    "train: table": Case(lambda rows: on_table(growing.table(rows)), "rows", (20_000, 200_000)),
    **each_growing("train", training_on),
    "evaluate: trace": Case(
        lambda count: functools.partial(stampede.evaluate, run_of(), count, trace=new(".csv")), "episodes", (100, 1000)
    ),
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
    "Player.act: table": Case(acting_on_table, "rows", (1000, 10_000)),
    **each_growing("Player.act", acting_in),
    "serving, Client: 1,000 steps": Case(asking, "keys", (10, 100)),
}
