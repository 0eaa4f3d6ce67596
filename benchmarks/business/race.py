"""What a general preset earns on simulators in raw business units, as a share of what a good rule earns.

    python -m benchmarks business dqn ppo sac --seeds 0 1 2 --jobs 2

The last policy and the rule play the same 100 episodes. Exits 1 if a share is below 0.97.
"""

import itertools
import logging
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

import stampede
from benchmarks.business.simulators import SIMULATORS, mean_profit
from benchmarks.result_file import ResultFile, parser_for

TARGET = 0.97


def measure(seed: int, preset: str, variant: str, task: str) -> dict:
    kind, continuous = SIMULATORS[task], preset == "sac"
    words = [f"env.factory={kind.__module__}:{kind.__name__}", f"env.kwargs.continuous={continuous}", f"seed={seed}"]
    words += ["run.backend=local", "wandb.mode=disabled", "eval.episodes=0", "checkpoint.replay=false"]
    logging.getLogger("stampede").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        stampede.train(preset, [*words, f"run.dir={folder}", *variant.split()])
        seconds, player = time.monotonic() - began, stampede.load_policy(folder)
    env = kind(continuous)
    share = mean_profit(env, player.act) / mean_profit(env, env.action_of_rule)
    result = {"preset": preset, "task": task, "variant": variant, "seed": seed}
    return result | {"share": round(share, 3), "seconds": round(seconds)}


def main() -> int:
    parser = parser_for("business", __doc__)
    parser.add_argument("presets", nargs="+", choices=("dqn", "ppo", "sac"))
    parser.add_argument("--tasks", nargs="+", choices=SIMULATORS, default=SIMULATORS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--variants", nargs="+", default=[""], help="settings, one string for each variant")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    results, shares = ResultFile(options := parser.parse_args()), []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        trials = itertools.product(options.seeds, options.presets, options.variants, options.tasks)
        for run in as_completed([pool.submit(measure, *trial) for trial in trials]):
            results.add(run.result() | {"jobs": options.jobs})
            shares.append(run.result()["share"])
    return int(min(shares) < TARGET)
