"""The steps that eight CartPole clients in other processes need for a return of 475, beside an ordinary run's.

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

CARTPOLE, _CLIENTS = gymnasium.make("CartPole-v1"), 8


def play(port: int, seed: int) -> int:
    """Returns the number of its steps, those for evaluations included."""
    client, steps = stampede.Client(f"http://127.0.0.1:{port}"), itertools.count()
    CARTPOLE.reset(seed=seed)
    with contextlib.suppress(stampede.RunFailure):
        while True:
            observation, episode, terminated, truncated = CARTPOLE.reset()[0], client.start_episode(), False, False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = CARTPOLE.step(client.get_action(episode, observation))
                client.log_returns(episode, reward)
                next(steps)
            client.end_episode(episode, observation, terminated)
    return next(steps)


def train(preset: str, seed: int, settings: dict) -> dict:
    with tempfile.TemporaryDirectory() as run:
        common = {"run.backend": "local", "wandb.mode": "disabled", "run.target_return": 475}
        summary = stampede.train(preset, common | {"seed": seed, "run.dir": run} | settings)
        fresh = stampede.evaluate(run, overrides={"env.id": "CartPole-v1"}).return_mean
    reached = summary.reason == "run.target_return"
    return {"reached": reached, "steps": summary.best.env_steps, "seconds": round(summary.seconds), "fresh": fresh}


def main() -> None:
    parser = parser_for("clients", __doc__)
    parser.add_argument("--presets", nargs="+", default=["ppo-cartpole", "dqn-cartpole"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    results = ResultFile(options)
    for seed, preset in itertools.product(options.seeds, options.presets):
        named = {"preset": preset, "seed": seed}
        results.add(named | {"clients": 0} | train(preset, seed, {}))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with multiprocessing.get_context("spawn").Pool(_CLIENTS) as pool:
            playing = pool.starmap_async(play, [(port, _CLIENTS * seed + index) for index in range(_CLIENTS)], 1)
            found = train(preset, seed, {"env.external": f"{__name__}:CARTPOLE", "env.port": port})
            results.add(named | {"clients": _CLIENTS, "clients_steps": sum(playing.get())} | found)
