"""The steps that eight clients in other processes need to solve a task, beside an ordinary run's.

Both runs have the preset's settings and the local backend, and stop at the first evaluation that reaches the return.
The policy is then scored on 100 fresh episodes.
"""

import contextlib
import itertools
import multiprocessing
import socket
import tempfile

import gymnasium

import stampede
from benchmarks.result_file import ResultFile, parser_for

TASKS = {"ppo-cartpole": ("CartPole-v1", 475), "dqn-cartpole": ("CartPole-v1", 475), "sac": ("Pendulum-v1", -200)}
_CLIENTS = 8


def play(task: str, port: int, seed: int) -> int:
    """Returns the number of its steps, those for evaluations included."""
    env, client, steps = gymnasium.make(task), stampede.Client(f"http://127.0.0.1:{port}"), itertools.count()
    env.reset(seed=seed)
    with contextlib.suppress(stampede.RunFailure):
        while True:
            observation, episode, terminated, truncated = env.reset()[0], client.start_episode(), False, False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(client.get_action(episode, observation))
                client.log_returns(episode, reward)
                next(steps)
            client.end_episode(episode, observation, terminated)
    return next(steps)


def train(preset: str, seed: int, settings: dict) -> dict:
    task, target = TASKS[preset]
    with tempfile.TemporaryDirectory() as run:
        common = {"run.backend": "local", "wandb.mode": "disabled", "run.target_return": target}
        summary = stampede.train(preset, common | {"seed": seed, "run.dir": run} | settings)
        fresh = stampede.evaluate(run, overrides={"env.id": task, "env.kwargs": {}}).return_mean
    reached = summary.reason == "run.target_return"
    return {"reached": reached, "steps": summary.best.env_steps, "seconds": round(summary.seconds), "fresh": fresh}


def main() -> None:
    parser = parser_for("clients", __doc__)
    parser.add_argument("--presets", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    results = ResultFile(options)
    for seed, preset in itertools.product(options.seeds, options.presets):
        named, task = {"preset": preset, "seed": seed}, TASKS[preset][0]
        results.add(named | {"clients": 0} | train(preset, seed, {"env.id": task}))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with multiprocessing.get_context("spawn").Pool(_CLIENTS) as pool:
            playing = pool.starmap_async(play, [(task, port, _CLIENTS * seed + n) for n in range(_CLIENTS)], 1)
            found = train(
                preset, seed, {"env.external": "gymnasium:make", "env.kwargs": {"id": task}, "env.port": port}
            )
            results.add(named | {"clients": _CLIENTS, "clients_steps": sum(playing.get())} | found)
