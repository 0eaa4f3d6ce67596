"""Rewrites the tables and pictures of the docs from the files in benchmarks/results.

In a page, a table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function in `TABLES`.
"""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import correlation, fmean, median

from matplotlib.figure import Figure

from benchmarks.scale.loads import LOADS
from benchmarks.speed.contenders import VARIANTS
from benchmarks.speed.workloads import WORKLOADS
from stampede.service.config.load import load_config
from stampede.service.config.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "docs" / "benchmarks.md",
    ROOT / "docs" / "estimates.md",
    ROOT / "docs" / "scaling.md",
]
_HEADLINES = [
    ("iqn-atari", "ALE/Breakout-v5"),
    ("ppo-atari", "pong-not-sticky"),
    ("flash-sac", "Humanoid-v5"),
    ("ppo", "LunarLander-v3"),
]
_TASK_NAMES = {
    "pong-not-sticky": "Pong without sticky actions",
    "doorkey": "MiniGrid DoorKey 5x5",
    "inventory-box": "Inventory with Box actions",
    "playground-humanoid": "Playground's HumanoidWalk",
}
_THRESHOLDS = {  # Gymnasium's `reward_threshold`
    "Acrobot": -100,
    "CartPole": 475,
    "FrozenLake8x8": 0.85,
    "InvertedDoublePendulum": 9100,
    "LunarLanderContinuous": 200,
    "MountainCar": -110,
    "MountainCarContinuous": 90,
    "Reacher": -3.75,
    "Taxi": 8,
}
_CONTENDERS = {
    "stampede": "**Stampede**",
    "jax_scan": "JAX",
    "rllib": "RLlib",
    "rsl_rl": "rsl_rl",
    "sb3": "Stable-Baselines3",
    "torchrl": "TorchRL",
    "torchrl_mappo": "TorchRL",
    "environments": "ceiling: the environments",
    "update": "ceiling: the update",
}

Results = list[dict]
Rows = Iterable[Sequence[object]]


def read(pattern: str) -> Results:
    files = sorted((ROOT / "benchmarks" / "results").glob(f"{pattern}.jsonl"))
    results = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return sorted(results, key=lambda result: result.get("seed", 0))


def grouped(results: Results, *keys: str) -> dict[tuple, Results]:
    groups = collections.defaultdict(list)
    for result in results:
        groups[tuple(result[key] for key in keys)].append(result)
    return dict(sorted(groups.items()))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def listed(results: Results, key: str) -> str:
    return " / ".join(number(result[key]) for result in results)


def name_of(result: dict) -> str:
    """The preset, and how the run's learning differed from what that preset is today."""
    today, changes = _config_of(result["preset"]), []
    irrelevant = ["widen", "hidden"] * today.model.widen + ["sequence"] * (today.model.memory == "none")
    for name in ("model", "algorithm", "optimizer", "replay"):
        section = getattr(today, name)
        used = dataclasses.asdict(type(section)()) | result["settings"][name]  # a newer key had its default
        for key, value in dataclasses.asdict(section).items():
            derived = (key, value, used[key]) == ("max_lag", None, 0)  # as it is for these quick environments
            if used[key] != value and key not in irrelevant and not derived:
                changes.append(f"{name}.{key}={json.dumps(used[key])}")
    return " ".join([result["preset"], *changes])


def task_of(result: dict) -> str:
    env = result["settings"]["env"]
    return _TASK_NAMES.get(result["task"]) or re.sub(r"^.*[/:]|-v\d+$", "", env["id"] or env["factory"])


def steps_of(result: dict) -> str:
    steps = result["env_steps"]
    return f"{steps / 1e6:.2g}M" if steps >= 1e6 else f"{steps / 1e3:.0f}k"


def machine_of(runs: Results) -> str:
    machine = runs[0]["machine"].removeprefix("NVIDIA ").removeprefix("no GPU, ").replace(" 80GB HBM3", "")
    jobs = " or ".join(map(str, sorted({run.get("jobs", 1) for run in runs})))
    return machine if jobs == "1" else f"{machine}, {jobs} runs at once"


def headlines() -> Rows:
    yield "preset", "task", "steps", "score, by seed", "seconds", "machine"
    groups = grouped(read("scores/*"), "preset", "task")
    for preset, task in _HEADLINES:
        runs = groups[preset, task]
        machine = machine_of(runs) + ", `run.backend=local`" * ("run.backend=local" in runs[0]["variant"])
        yield (
            f"`{preset}`",
            task_of(runs[0]),
            steps_of(runs[0]),
            listed(runs, "score"),
            listed(runs, "seconds"),
            machine,
        )


def scores() -> Rows:
    yield "preset", "task", "steps", "episodes", "score", "seconds", "machine"
    named = [run | {"name": name_of(run)} for run in read("scores/*")]
    for (name, *_), runs in grouped(named, "name", "task", "machine").items():
        longest = max(runs, key=lambda run: run["env_steps"])
        budget = task_of(longest), steps_of(longest), longest["episodes"]
        yield f"`{name}`", *budget, listed(runs, "score"), listed(runs, "seconds"), machine_of(runs)


def general() -> Rows:
    """Adding 0 turns a score that is rounded to -0 into 0."""
    results = [run | {"name": task_of(run), "score": round(run["score"], 2) + 0} for run in read("general")]
    presets = grouped(results, "preset")
    yield "task", "solved at", *(f"`{preset}`, {steps_of(runs[0])} steps" for (preset,), runs in presets.items())
    for (task,), runs in grouped(results, "name").items():
        own = grouped(runs, "preset")
        solved = number(_THRESHOLDS[task]) if task in _THRESHOLDS else ""
        yield task, solved, *(listed(own.get(preset, []), "score") for preset in presets)


def business() -> Rows:
    results = read("business")
    presets = grouped(results, "preset")
    yield "simulator", *(f"`{preset}`" for (preset,) in presets)
    for (task,), runs in grouped(results, "task").items():
        own = grouped(runs, "preset")
        yield task, *(" / ".join(f"{run['share']:.3f}" for run in own.get(preset, [])) for preset in presets)


def actors() -> Rows:
    yield "preset", "task", "steps", "seeds", "actors", "mean evaluation after each quarter"
    for (preset, *_), runs in grouped(read("actors"), "preset", "task", "variant").items():
        quarters = zip(*(run["evaluations"] for run in runs), strict=False)
        means = " / ".join(number(fmean(score for *_, score in quarter)) for quarter in quarters)
        yield (
            f"`{preset}`",
            task_of(runs[0]),
            steps_of(runs[0]),
            len(runs),
            runs[0]["settings"]["actors"]["count"],
            means,
        )


def offline() -> Rows:
    yield "data", "its return", "preset", "score", "seconds", "machine"
    rounded = [run | {"data": number(run["data_return"])} for run in read("offline")]
    for (task, data_return, train), runs in grouped(rounded, "task", "data", "train").items():
        yield task, data_return, f"`{train}`", listed(runs, "score"), listed(runs, "seconds"), machine_of(runs)


def sets() -> Rows:
    def steps(run: dict) -> str:
        return number(run["steps_to_rule"]) if run["steps_to_rule"] else f"over {number(run['curve'][-1][0])}"

    yield "preset", "network", "steps to 99% of the rule", "share of the rule", "with 30 jobs", "machine"
    for (preset, network), runs in grouped(read("sets"), "preset", "network").items():
        shares = (
            " / ".join(f"{run[key]:.1%}" for run in runs if key in run) for key in ("share_with_20", "share_with_30")
        )
        yield f"`{preset}`", network, " / ".join(map(steps, runs)), *shares, machine_of(runs)


def estimates() -> Rows:
    yield "task", "method", "median error", "largest", "within 10%", "rank correlation", "truth in interval", "seconds"
    for (task, method), runs in grouped(read("estimates"), "task", "method").items():
        errors = [abs(run["estimate"] / run["truth"] - 1) for run in runs]
        held = [run["interval"][0] <= run["truth"] <= run["interval"][1] for run in runs if "interval" in run]
        ranks = fmean(_rank_correlation(own) for own in grouped(runs, "seed").values())
        accuracy = f"{median(errors):.1%}", f"{max(errors):.1%}", _count([error <= 0.1 for error in errors])
        yield task, method, *accuracy, f"{ranks:.2f}", _count(held), number(median(run["seconds"] for run in runs))


def verdicts() -> Rows:
    yield "tables", "better", "worse", "true gain in interval"
    for (has_gain,), runs in grouped(read("verdicts"), "has_gain").items():
        said = (_count([run["verdict"] == verdict for run in runs]) for verdict in ("better", "worse"))
        held = _count([run["interval"][0] <= run["true_gain"] <= run["interval"][1] for run in runs])
        yield "with a real gain" if has_gain else "where no policy is better", *said, held


def robust() -> Rows:
    yield "task", "error of the fit alone", "error when doubly robust", "truth in interval", "wrong verdicts"
    for (task,), runs in sorted(grouped(read("robust"), "task").items()):
        gap = max(run["truth"] for run in runs) - min(run["truth"] for run in runs)
        errors = (fmean(abs(run[key] - run["truth"]) for run in runs) / gap for key in ("fitted", "estimate"))
        held = _count([run["interval"][0] - 1e-6 <= run["truth"] <= run["interval"][1] + 1e-6 for run in runs])
        wrong = _count([run["verdict"] == ("worse" if run["truth"] > run["data_value"] else "better") for run in runs])
        yield task, *(f"{error:.1%}" for error in errors), held, wrong


def reading() -> Rows:
    yield "format", "steps", "seconds", "memory added, MB"
    for (kind, steps), runs in grouped([run for run in read("load") if "added_mb" in run], "format", "steps").items():
        yield kind.upper(), number(steps), listed(runs, "seconds"), listed(runs, "added_mb")


def on_disk() -> Rows:
    yield "data, MB", "kept", "cap on memory, GB", "updates a second"
    for run in (run for run in read("load") if "updates_per_second" in run):
        kept = "on disk" if run["on_disk"] else "in memory"
        yield number(run["file_mb"]), kept, number(run["cap"]) if run["cap"] else "", number(run["updates_per_second"])


def speed() -> Rows:
    yield "workload", "beside", "its steps a second", "Stampede's", "ratio", "machine", "commit"
    rows = []
    for (name, _, commit), runs in grouped(read("speed"), "workload", "machine", "commit").items():
        unit = WORKLOADS[name].unit
        rates = {run["contender"]: run[f"{unit}_per_second"] for run in runs}
        ours = next((rates.pop(each) for each in VARIANTS if each in rates), None)
        for contender, rate in rates.items():
            compared = (_rounded(ours), _rounded(ours / rate)) if ours else ("", "")
            workload = f"`{name}`{', in updates' * (unit == 'updates')}"
            rows.append((workload, _CONTENDERS[contender], _rounded(rate), *compared, machine_of(runs), commit))
    yield from sorted(rows)


def laptop() -> Rows:
    def seconds(runs: Results, contender: str) -> str:
        own = (run for run in runs if run["contender"] == contender)
        return " / ".join("over " * (not run["reached"]) + number(run["seconds"]) for run in own)

    yield "preset", "task", "**Stampede**", "Stable-Baselines3", "SBX"
    for (algorithm, task), runs in grouped(read("laptop"), "algorithm", "task").items():
        yield f"`{algorithm}`", task.partition("-")[0], *(seconds(runs, each) for each in ("local", "sb3", "sbx"))


def start() -> Rows:
    yield "preset", "backend", "seconds to the first update", "machine"
    for (_, command), runs in grouped(read("start"), "machine", "command").items():
        backend = "local" if "=local" in command else "Ray"
        yield f"`{command.split()[0]}`", backend, listed(runs, "first_update"), machine_of(runs)


def limits() -> Rows:
    yield "preset", "task", "steps", "return, % of the optimum", "cost, % of the limit"
    for (preset, task), runs in grouped(read("limits"), "preset", "task").items():
        returns = " / ".join(f"{100 * run['share_of_optimum']:.0f}" for run in runs)
        costs = " / ".join(f"{100 * max(run['share_of_limit'].values()):.0f}" for run in runs)
        yield f"`{preset}`", task, steps_of({"env_steps": runs[0]["steps"]}), returns, costs


def goals() -> Rows:
    yield "task", "library", "CPU seconds", "steps", "share of goals reached"
    for (task, library), runs in grouped(read("goals"), "task", "library").items():
        yield task, _CONTENDERS[library], *(listed(runs, key) for key in ("seconds", "steps", "success"))


def scale() -> Rows:
    yield "load", "copies", "ideal", "Stampede", "RLlib", "Stampede's seconds to the first update", "machine"
    for (load, _, copies), runs in grouped(read("scale"), "load", "machine", "copies").items():
        ours, theirs = ([run for run in runs if (run["contender"] == "stampede") == own] for own in (True, False))
        ideal = number(runs[0]["ideal"]) if "ideal" in runs[0] else ""
        rates = (listed(each, "steps_per_second") for each in (ours, theirs))
        yield f"`{load}`", copies, ideal, *rates, listed(ours, "first_update"), machine_of(runs)


def interfaces() -> Rows:
    yield "what", "input", "CPU seconds", "without Stampede"
    for run in read("interfaces"):
        times = (" / ".join(f"{each:.2g}" for each in run.get(key, ())) for key in ("cpu_seconds", "bare_cpu_seconds"))
        yield f"`{run['name']}`", run["unit"] and f"{' / '.join(map(number, run['sizes']))} {run['unit']}", *times


def lander() -> Rows:
    yield "contender", "copies", "seconds to 200", "steps to 200", "best return"
    for (contender, copies), runs in grouped(grouped(read("scale"), "load")["lander",], "contender", "copies").items():
        reached = ([run[key] for run in runs] for key in ("seconds_to_target", "steps_to_target"))
        texts = (" / ".join(number(value) if value else "not reached" for value in values) for values in reached)
        name = "Stampede" if contender == "stampede" else f"RLlib's {contender.upper()}"
        yield name, copies, *texts, listed(runs, "best_return")


def scaling_curve() -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, runs = figure.subplots(), [run for run in read("scale") if LOADS[run["load"]].step_ms == 20]
    runs = [run for run in runs if LOADS[run["load"]].preset == "ppo"]
    copies = sorted({run["copies"] for run in runs})
    axes.plot(copies, [50 * count for count in copies], "--", color="grey", label="ideal")
    for (contender, _), own in grouped(runs, "contender", "machine").items():
        points = sorted((run["copies"], run["steps_per_second"]) for run in own)
        name = "Stampede's PPO" if contender == "stampede" else f"RLlib's {contender.upper()}"
        axes.plot(*zip(*points, strict=True), "o-", label=f"{name}, {machine_of(own)}")
    axes.set(xlabel="copies of a simulator that takes 20 ms a step", ylabel="steps a second")
    axes.legend()
    return figure


def kills() -> Rows:
    yield "killed", "times", "seconds until it is back", "runs that recovered"
    trials = read("faults")
    events = [
        {"role": role.rstrip(" 01"), "seconds": seconds, "met": run["met"]}
        for run in trials
        for role, seconds in run.get("seconds_to_return", {}).items()
    ]
    for (role,), own in grouped(events, "role").items():
        seconds = [event["seconds"] for event in own]
        yield role, len(own), f"{min(seconds)} to {max(seconds)}", _count([event["met"] for event in own])
    jobs = [run for run in trials if "killed_at" in run]
    writing = sum(run["mid_checkpoint"] for run in jobs)
    yield "the whole job", f"{len(jobs)}, of which {writing} during a write", "", _count([run["met"] for run in jobs])


def soak() -> Rows:
    yield "process or folder", "MB", "open files"
    (run,) = grouped(read("faults"), "trial")["soak",]
    for key in sorted(key for key in run if ": MB" in key):
        name = key.rpartition(": ")[0]
        yield name, *(" / ".join(map(number, run.get(each, ()))) for each in (key, f"{name}: files"))


def lost_nodes() -> Rows:
    yield "the node was", "times", "seconds until all roles learn again", "seconds until the next node is used"
    (run,) = grouped(read("nodes"), "trial")["soak",]
    for (how,), events in grouped(run["events"], "how").items():
        seconds = ([event[key] for event in events] for key in ("to_recover", "to_use_new_node"))
        yield "killed" if how == "kill" else "drained", len(events), *(f"{min(own)} to {max(own)}" for own in seconds)


def delays() -> Rows:
    yield "preset", "steps in a chunk", "steps a second", "with the delay", "share kept"
    for run in grouped(read("nodes"), "trial")["delay",]:
        near, far = run["steps_per_second"]
        yield f"`{run['preset']}`", run["chunk"], near, far, f"{far / near:.0%}"


def games() -> Rows:
    yield "game", "opponent", "steps", "seed", "won", "drawn", "lost", "seconds", "machine"
    for run in sorted(read("games"), key=lambda run: run["game"]):
        for opponent, rates in run["best"].items():
            shares = (f"{rates[key]:.1%}" for key in ("win", "draw", "loss"))
            trained = f"{run['env_steps']:,}", run["seed"]
            yield f"`{run['game']}`", opponent, *trained, *shares, number(run["seconds"]), run["machine"]


def age() -> Rows:
    yield "weeks of metrics", "rows read", "seconds"
    for run in (run for run in read("metrics") if run["weeks"] in (1, 5, 10)):
        yield run["weeks"], number(run["rows_read"]), number(run["seconds"])


def serving() -> Rows:
    yield (
        "server",
        "connections",
        "answers a second",
        "median, ms",
        "99% within, ms",
        "CPU time for each, ms",
        "host's load",
    )
    names = {
        "stampede": "`stampede serve`",
        "logged": "with `--log`",
        "replica": "with `--replicas 1`",
        "rllib": "RLlib on Ray Serve",
    }
    for name, title in names.items():
        for run in (run for run in read("serving") if run.get("contender") == name):
            keys = "connections", "per_second", "median_ms", "p99_ms", "cpu_ms", "load"
            yield title, *(number(run[key]) for key in keys)


def clients() -> Rows:
    yield "preset", "machine", "seeds", "ordinary run", "with clients", "with their evaluations", "fresh return"
    for (preset, _), runs in grouped(read("clients"), "preset", "machine").items():
        ordinary, own = ([run for run in runs if bool(run["clients"]) == kind] for kind in (False, True))
        figures = (listed(own, key) for key in ("steps", "clients_steps", "fresh"))
        yield f"`{preset}`", machine_of(runs), listed(own, "seed"), listed(ordinary, "steps"), *figures


_OF_LEARNING = (
    business,
    limits,
    goals,
    headlines,
    scores,
    general,
    actors,
    games,
    offline,
    sets,
    estimates,
    robust,
    verdicts,
)
_OF_RESOURCES = (
    reading,
    on_disk,
    speed,
    scale,
    lander,
    interfaces,
    laptop,
    start,
    kills,
    soak,
    lost_nodes,
    delays,
    age,
    serving,
    clients,
)
TABLES: dict[str, Callable[[], Rows]] = {table.__name__: table for table in (*_OF_LEARNING, *_OF_RESOURCES)}


def rewritten(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        head, *rows = (f"| {' | '.join(map(str, row))} |" for row in TABLES[match[1]]())
        return "\n".join(
            [f"<!-- {match[1]} -->", "", head, "|---" * (head.count("|") - 1) + "|", *rows, "", "<!-- end -->"]
        )

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", table, page, flags=re.S)


def learning_curves() -> Figure:
    figure, groups = Figure(figsize=(12, 3), layout="constrained"), grouped(read("scores/*"), "preset", "task")
    for axes, key in zip(figure.subplots(1, len(_HEADLINES)), _HEADLINES, strict=True):
        for run in groups[key]:
            axes.plot(*zip(*(point[1:] for point in run["evaluations"]), strict=True), "o-", markersize=3)
        axes.set(title=f"{key[0]}\n{task_of(groups[key][0])}", xlabel="seconds from the command", xlim=(0, None))
    figure.supylabel("evaluation")
    return figure


def main() -> None:
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
    scaling_curve().savefig(ROOT / "docs" / "figures" / "scaling.png")
    learning_curves().savefig(ROOT / "docs" / "figures" / "scores.png")


@functools.cache
def _config_of(preset: str) -> Config:
    return load_config(preset)


def _rounded(value: float) -> str:
    return number(float(f"{value:.3g}"))


def _count(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" if flags else ""


def _rank_correlation(runs: Results) -> float:
    columns = ([run[key] for run in runs] for key in ("estimate", "truth"))
    return correlation(*([sorted(column).index(value) for value in column] for column in columns))
