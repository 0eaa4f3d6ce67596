"""Runs Stampede, its peers and the ceilings, one after the other, and plots each workload beside the result file.

    python -m benchmarks speed dqn-pong --seconds 30 [--only stampede sb3 'served actors.count=4']

Peers need `pip install -r benchmarks/speed/peers/requirements.txt`.
"""

import argparse
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.result_file import ResultFile, parser_for
from benchmarks.speed.contenders import CEILINGS, VARIANTS, command, everyone, variables
from benchmarks.speed.plot import plot
from benchmarks.speed.stopwatch import Contender, Result, hold_when_ready
from benchmarks.speed.workloads import WORKLOADS

# For a crowded start. Ray's workers would otherwise give way to every other process.
_IN_A_CROWD = {"RAY_worker_niceness": "0", "RAY_raylet_start_wait_time_s": "180"}


def race(options: argparse.Namespace) -> Iterator[tuple[str, str, Result]]:
    entries = [(work, name) for work in options.workloads for name in options.only or everyone(WORKLOADS[work])]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:

        def start(work: str, name: str, **more: str) -> Contender:
            folder = Path(tempfile.mkdtemp(dir=scratch), "run")
            environment = os.environ | variables(name, folder) | more
            return running.enter_context(Contender(command(work, name, options.seed, folder), folder, environment))

        crowd = [entry for entry in entries if options.start_together and entry[1] != "stampede"]
        held = {entry: start(*entry, **_IN_A_CROWD) for entry in crowd}
        hold_when_ready(held.values())
        for work, name in sorted(entries, key=lambda entry: entry not in held):
            patience = options.until_score if WORKLOADS[work].score and (work, name) not in held else 0
            contender = held.get((work, name)) or start(work, name)
            result = contender.measure(options.seconds, WORKLOADS[work].score, patience)
            if steps := result.get("env_steps_per_second"):  # too few, if a contender plays more than it learns from
                result["samples_per_step"] = round(result["updates_per_second"] * WORKLOADS[work].batch_size / steps, 1)
            yield work, name, result


def main() -> int:
    parser = parser_for("speed", __doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=30, help="for each contender, from its first update")
    parser.add_argument("--until-score", type=float, default=0, metavar="SECONDS", help="the longest try for it")
    parser.add_argument("--only", nargs="+", help=f"peers, or with any settings {', '.join([*CEILINGS, *VARIANTS])}")
    parser.add_argument(
        "--start-together",
        action="store_true",
        help="saves minutes: all but plain `stampede` start at once, wait frozen for their turn, and give only rates",
    )
    parser.add_argument("--seed", type=int, default=0)
    file = ResultFile(options := parser.parse_args())
    method = {key: getattr(options, key) for key in ("seconds", "start_together", "seed")}

    results: dict[str, dict[str, Result]] = {work: {} for work in options.workloads}
    for work, name, result in race(options):
        results[work][name] = result
        shown = json.dumps({key: value for key, value in result.items() if key != "curves"})
        file.add({"workload": work, "contender": name} | method | result, f"{work} {name} {shown}")
    for work, own in results.items():
        figure = plot(f"{work}: {file.machine}", f"{WORKLOADS[work].unit}_per_second", own)
        figure.savefig(file.path.with_name(f"{work}.png"))
    return int(any("failed" in result for own in results.values() for result in own.values()))
