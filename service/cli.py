"""The `stampede` command. Torch and Ray are imported by the commands that need them, to keep `--help` quick."""

import contextlib
import dataclasses
import gc
import importlib.metadata
import json
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import stampede
from stampede.errors import BadInput, RunFailure, nearest
from stampede.redaction import printable, redacted
from stampede.service.config.presets import presets as preset_files
from stampede.service.dashboard.readouts import describe_estimate, describe_score, describe_summary
from stampede.service.launchers.embedded import starting_early
from stampede.service.terminal import LOGGER
from stampede.working_folder import as_command


def _without_options(context: typer.Context, words: list[str] | None) -> list[str] | None:
    """An option that the command lacks arrives among the settings, because `--key=value` is one of those."""
    for word in words or ():
        if word.startswith("-") and "=" not in word:
            options = [name for parameter in context.command.params for name in parameter.opts if name[0] == "-"]
            hint = nearest(word, options) or " Write a setting as key=value, as in run.steps=1e6."
            raise BadInput(f"stampede {context.info_name} has no option {word}.{hint}")
    return words


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer would end in silence on these, which a simulator raises by `sys.exit()` or when its pipe breaks."""
        try:
            return super().invoke(ctx)
        except (SystemExit, EOFError, BrokenPipeError) as error:
            if traceback.extract_tb(error.__traceback__)[-1].filename == __file__:  # the output's reader has gone
                raise
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
            sys.exit(1)


Run = Annotated[str, typer.Argument(help="A run's folder.")]
Source = Annotated[str, typer.Argument(metavar="PRESET|FILE.yaml")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", callback=_without_options)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Seed = Annotated[int, typer.Option(min=0)]
Which = Annotated[str, typer.Option(metavar="best|latest")]
RunOrFile = Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run's folder, or a policy's .safetensors file.")]
Wrapped = Annotated[bool, typer.Option(help="The program that calls the policy applies env.wrappers itself.")]
Explore = Annotated[float, typer.Option(metavar="SHARE", help="Take a random action in this share of the steps.")]
Sample = Annotated[bool, typer.Option(help="Draw actions from the policy's own distribution.")]
_WITH_OVERRIDES = {"ignore_unknown_options": True}  # lets --key=value through

app = typer.Typer(
    help="Reinforcement learning on Ray, with CUDA-graphed policies and updates.",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        _say(f"stampede {importlib.metadata.version('stampede-rl')}")


@app.command(context_settings=_WITH_OVERRIDES)
def train(source: Source, overrides: Overrides = None) -> None:
    """Train, on the Ray cluster in RAY_ADDRESS, on an embedded one, or with run.backend=local in this process."""
    on_ray = not any(word.endswith("run.backend=local") for word in overrides or ())
    with starting_early() if on_ray and "torch" not in sys.modules else contextlib.nullcontext():
        _preload()
        _say(*describe_summary(stampede.train(source, overrides)))


@app.command(context_settings=_WITH_OVERRIDES)
def resume(
    run: Run,
    overrides: Overrides = None,
    checkpoint: Annotated[str, typer.Option("--from", metavar="latest|best")] = "latest",
) -> None:
    """Go on with a run from its newest checkpoint, or from that of its best policy."""
    _preload()
    _say(*describe_summary(stampede.resume(run, overrides, checkpoint)))


@app.command("eval", context_settings=_WITH_OVERRIDES)
def evaluate(
    run: Run,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    seed: Seed = 0,
    policy: Which = "best",
    video: Annotated[str | None, typer.Option(metavar="FILE.mp4", help="Also film an episode.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="random|RUN", help="In a game, play each seat in turn against this opponent.")
    ] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE.csv", help="Also write every step, by name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's policy on fresh episodes. Settings under env and eval change the conditions."""
    _preload()
    with contextlib.redirect_stdout(sys.stderr):  # whatever the environment prints is not the result
        score = stampede.evaluate(run, episodes, seed, policy, video, overrides, against, trace)
    _report(score, describe_score(score), as_json)


@app.command(context_settings=_WITH_OVERRIDES)
def estimate(
    run: Run,
    overrides: Overrides = None,
    gamma: Annotated[float | None, typer.Option(min=0, max=1, help="The discount; by default the run's.")] = None,
    seed: Seed = 0,
    policy: Which = "best",
    wrapped: Annotated[bool | None, typer.Option(help="Whether the logs are from after env.wrappers.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a policy's value from logged data, without an environment. Settings under dataset name other logs."""
    _preload()
    with contextlib.redirect_stdout(sys.stderr):
        _say("Fitting the policy's values may take up to a minute.")
        result = stampede.estimate(run, gamma, seed, policy, overrides, wrapped)
    _report(result, describe_estimate(result), as_json)


@app.command(context_settings=_WITH_OVERRIDES)
def sweep(
    source: Source,
    overrides: Overrides = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Try each of these values.")] = None,
    uniform: Annotated[list[str] | None, typer.Option(metavar="KEY=LOW,HIGH", help="Draw from this range.")] = None,
    log_uniform: Annotated[list[str] | None, typer.Option(metavar="KEY=LOW,HIGH", help="Draw its logarithm.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="Draws from the ranges.")] = 8,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each trial.")] = 1,
    folder: Annotated[
        str | None, typer.Option("--dir", help="The sweep's folder. If it has begun, it goes on.")
    ] = None,
    early_stopping: Annotated[bool, typer.Option(help="Stop trials that are behind the others.")] = True,
    cpus: Annotated[float, typer.Option(min=0.01, help="For each run.")] = 1,
    gpus: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="For each run; 0.25 puts four on a GPU. By default large networks share all."),
    ] = None,
) -> None:
    """Train with many settings and seeds on Ray Tune, and rank them."""
    _preload()
    from stampede.service.comparison.search import Search
    from stampede.service.comparison.sweep import Sweep
    from stampede.service.config.load import Request

    search = Search(grid or (), uniform or (), log_uniform or (), samples, seeds)
    swept = Sweep(Request.read(source, overrides or []), search, folder, early_stopping)
    swept.run(cpus, gpus)
    for line in swept.report():
        _say(line)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN ...", help="Folders of runs or of sweeps.")],
    output: Annotated[str | None, typer.Option(metavar="FILE.png", help="Where to draw the curves.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="Any logged metrics; by default the objective.")] = None,
    axis: Annotated[str | None, typer.Option(metavar="env_steps|updates|seconds")] = None,
) -> None:
    """Draw runs' curves in one picture, and list the settings in which they differ."""
    _preload()
    _say(stampede.compare(runs, output, metric, axis))


@app.command()
def export(
    run: RunOrFile,
    output: Annotated[str, typer.Option(metavar="FILE.onnx|FILE.pt2|FILE.safetensors")],
    policy: Which = "best",
    wrapped: Wrapped = False,
    explore: Explore = 0.0,
    sample: Sample = False,
    value: Annotated[bool, typer.Option(help="Also give each observation's value.")] = False,
    agent: Annotated[str | None, typer.Option(help="In a team with unequal spaces, export only this agent.")] = None,
    max_rows: Annotated[int | None, typer.Option(help="Give each set that is observed so many rows.")] = None,
) -> None:
    """Write a run's policy as a file that runs without Stampede, or as one that `serve` takes."""
    _preload()
    from stampede.service.files.lone_policy import run_or_file
    from stampede.service.trained.opening import StoredPolicy

    written = stampede.export(run, output, policy, wrapped, explore, sample, value, agent, max_rows)
    _say(f"Wrote {output}, with the {StoredPolicy(run_or_file(run), policy).which} policy: {written}")


@app.command()
def serve(
    run: RunOrFile,
    host: Annotated[str, typer.Option(help="Any but loopback needs the variable STAMPEDE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    policy: Which = "best",
    wrapped: Wrapped = False,
    log: Annotated[str | None, typer.Option(metavar="FOLDER", help="Log decisions and rewards, as a dataset.")] = None,
    explore: Explore = 0.0,
    sample: Sample = False,
    agent: Annotated[str | None, typer.Option(help="In a team with unequal spaces, whom to serve.")] = None,
    bounds: Annotated[bool, typer.Option(help="Refuse observations outside their Box.")] = True,
    episodes: Annotated[int, typer.Option(min=1, help="How many running episodes are remembered.")] = 10_000,
    follow: Annotated[float | None, typer.Option(metavar="SECONDS", help="So often, look for a new policy.")] = None,
    replicas: Annotated[int, typer.Option(min=0, help="Run the network in so many replicas on Ray Serve.")] = 0,
) -> None:
    """Answer HTTP requests with a policy's actions."""
    _preload()
    from stampede.service.serving.server import serving, until_stopped

    until_stopped(
        serving(
            run,
            host=host,
            port=port,
            which=policy,
            wrapped=wrapped,
            log=log,
            explore=explore,
            sample=sample,
            agent=agent,
            bounds=bounds,
            episodes=episodes,
            follow=follow,
            replicas=replicas,
        )
    )


@app.command()
def record(
    run: Run,
    steps: Annotated[float, typer.Option(min=1, max=1e12, metavar="N")],
    output: Annotated[str, typer.Option(help="A new folder, or a Minari id such as cartpole/mine-v0.")],
    epsilon: Annotated[
        list[float] | None, typer.Option(help="Share of random actions. If repeated, episodes take turns.")
    ] = None,
    noise: Annotated[float, typer.Option(help="Gaussian noise on Box actions whose bounds are -1 and 1.")] = 0.0,
    seed: Seed = 0,
    policy: Which = "best",
) -> None:
    """Write a run's play as a Minari dataset."""
    if not steps.is_integer():
        raise BadInput(f"--steps must be a whole number, not {steps}.")
    _preload()
    folder = stampede.record(run, int(steps), output, epsilon or [0.0], noise, seed, policy)
    _say(f"Recorded {steps:,.0f} steps in {folder}")


@app.command()
def trust(run: Run) -> None:
    """Let the code that a run's config.yaml names be run whenever you open it."""
    _preload()
    _say(f"Trusted, with the arguments that {run} gives: {', '.join(stampede.trust(run)) or 'no code'}.")


@app.command()
def presets(name: Annotated[str | None, typer.Argument()] = None) -> None:
    """List the presets, or print one in full."""
    if name:
        _preload("stampede.service.config.load")
        from stampede.service.config.load import load_config
        from stampede.service.config.text import write

        _say(write(redacted(dataclasses.asdict(load_config(name)))).rstrip())
    else:
        for preset, path in preset_files().items():
            _say(f"{preset:14}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('#')}")


@app.command()
def workspace(
    project: Annotated[str | None, typer.Option(help="As for a run: wandb's setting, or else stampede.")] = None,
    entity: Annotated[str | None, typer.Option(help="The team or user, if not your default.")] = None,
    over_updates: Annotated[bool, typer.Option("--over-updates", help="For runs on a dataset.")] = False,
) -> None:
    """Add a ready view of Stampede's metrics to a wandb project."""
    from stampede.service.dashboard.workspace import save_workspace

    _say(save_workspace(project, entity, "updates" if over_updates else "env_steps"))


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)))


def _report(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """JSON is printed as it is: it escapes control characters itself, and `***` in a number would break it."""
    print(json.dumps(dataclasses.asdict(result)) if as_json else printable("\n".join(lines)))


def _preload(module: str = "stampede.service.api") -> None:
    """Hides the many objects of imports from the garbage collector, which makes the start and the exit quicker."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()


def _start_over_with_a_hash_seed() -> None:
    """Fixes PYTHONHASHSEED, which decides the order of sets, by starting Python again with the same command.

    Older stored runs, and runs with `env.check_seeding=false`, may depend on that order. A script or a debugger that
    has called `main` is not started again.
    """
    words = sys.orig_argv[1:]
    ours = words[:2] == ["-m", "stampede"] or (words and Path(words[0]).name == "stampede")
    if ours and "PYTHONHASHSEED" not in os.environ:
        os.execve(sys.executable, [sys.executable, *words], os.environ | {"PYTHONHASHSEED": "0"})


def main() -> None:
    _start_over_with_a_hash_seed()
    LOGGER.propagate = False  # a handler that an environment's code gives the root logger must not take the output
    try:
        with as_command():
            app(prog_name="stampede")
    except (BadInput, RunFailure) as error:
        print(f"stampede: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
    finally:
        LOGGER.propagate = True
