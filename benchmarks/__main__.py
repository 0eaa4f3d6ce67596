"""The one entry point of the benchmarks: python -m benchmarks NAME [--help]"""

import importlib
import sys

BENCHMARKS = {
    "scores": ("scores", "what a preset learns on several tasks"),
    "games": ("games", "how self-play does in two board games, against players that search"),
    "offline": ("offline", "what a preset learns from logged data"),
    "limits": ("limits", "how near runs with limits come to the known optimum"),
    "business": ("business.race", "what the general presets earn beside good rules, in raw business units"),
    "goals": ("goals", "seconds to reach goals with hindsight, beside Stable-Baselines3"),
    "estimates": ("estimates", "how near estimates from logs come to the truth"),
    "robust": ("doubly_robust", "the same for doubly robust estimates from decision logs"),
    "sets": ("sets", "steps to match a greedy dispatcher, with a set encoder and with a flat network"),
    "speed": ("speed.race", "steps a second, beside other libraries"),
    "scale": ("scale.race", "steps a second with slow simulators and many copies, beside RLlib"),
    "updates": ("updates", "updates a second without any actor, and their kernels"),
    "laptop": ("laptop", "seconds to a score on a CPU, beside Stable-Baselines3 and SBX"),
    "start": ("start", "seconds from the command to the first update, and to a short run's end"),
    "interfaces": ("interfaces.measure", "time and memory of every command and function, on small and large inputs"),
    "faults": ("faults", "how runs recover from killed processes, and what they use over an hour"),
    "nodes": ("nodes", "a run on nodes that come and go, and with a delay between them"),
    "load": ("load", "time and memory of reading datasets"),
    "draw": ("draw", "the time of a prioritized draw, by the table's size"),
    "serve": ("serve", "the Atari batches that a replay actor serves each second"),
    "serving": ("serving.load", "the latency, rate and memory of `stampede serve`, beside RLlib on Ray Serve"),
    "clients": ("serving.clients", "the steps that a run needs if its environments are clients"),
    "metrics": ("metrics", "how long a resume reads its metrics, by the run's age"),
    "report": ("report", "rewrites the tables and pictures of the docs from benchmarks/results"),
}

if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in BENCHMARKS:
        print(__doc__, *(f"  {name:10} {about}" for name, (_, about) in BENCHMARKS.items()), sep="\n")
        sys.exit(0 if sys.argv[1:] in ([], ["--help"]) else 2)
    sys.exit(importlib.import_module(f"benchmarks.{BENCHMARKS[sys.argv.pop(1)][0]}").main())
