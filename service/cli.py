"""The `stampede` command. Torch and Ray are imported by the commands that need them, to keep `--help` quick."""

import atexit
import contextlib
import dataclasses
import gc
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from stampede.errors import BadInput, RunFailure

if TYPE_CHECKING:
    from stampede.service.config.load import Request

Run = Annotated[str, typer.Argument(help="A run's folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")]
Which = Annotated[str, typer.Option(metavar="best|latest")]

app = typer.Typer(
    help="Reinforcement learning on Ray, with CUDA-graphed policies and updates.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command(context_settings={"ignore_unknown_options": True})
def train(source: Annotated[str, typer.Argument(metavar="PRESET|FILE.yaml")], overrides: Overrides = None) -> None:
    """Train, on the Ray cluster in RAY_ADDRESS, on an embedded one, or with run.backend=local in this process."""
    from stampede.service.config.load import Request

    _train(Request.read(source, overrides or []), resume=False)


@app.command(context_settings={"ignore_unknown_options": True})
def resume(
    run: Run,
    overrides: Overrides = None,
    checkpoint: Annotated[str, typer.Option("--from", metavar="latest|best")] = "latest",
) -> None:
    """Go on with a run from its newest checkpoint, or from that of its best policy."""
    from stampede.service.resume import is_best, resumed_request

    _train(resumed_request(run, overrides or []), resume=True, from_best=is_best(checkpoint))


@app.command("eval")
def evaluate(
    run: Run,
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    policy: Which = "best",
    video: Annotated[str | None, typer.Option(metavar="FILE.mp4", help="Also film an episode.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a run's policy on fresh episodes."""
    from stampede.service import trained

    with contextlib.redirect_stdout(sys.stderr):  # whatever the environment prints is not the result
        score = trained.evaluate(run, episodes, seed, policy, video)
    if as_json:
        print(json.dumps(dataclasses.asdict(score)))
    else:
        cut = (
            f", {score.cut_episodes} of them cut at eval.max_steps or eval.max_idle_steps" if score.cut_episodes else ""
        )
        print(f"Return {score.return_mean:,.1f} +- {score.return_std:,.1f} over {score.episodes} episodes{cut}.")


@app.command()
def export(
    run: Run, output: Annotated[str, typer.Option(metavar="FILE.onnx|FILE.pt2")], policy: Which = "best"
) -> None:
    """Write a run's policy as a file that runs without Stampede."""
    from stampede.service import export as exporting

    print(f"Wrote {output}: {exporting.export(run, output, policy)}")


@app.command()
def record(
    run: Run,
    steps: Annotated[float, typer.Option(min=1, max=1e12, metavar="N")],
    output: Annotated[str, typer.Option(help="A new folder, or a Minari id such as cartpole/mine-v0.")],
    epsilon: Annotated[
        list[float] | None, typer.Option(help="Share of random actions. If repeated, episodes take turns.")
    ] = None,
    noise: Annotated[float, typer.Option(help="Gaussian noise on Box actions whose bounds are -1 and 1.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    policy: Which = "best",
) -> None:
    """Write a run's play as a Minari dataset."""
    from stampede.service import record as recording

    if not steps.is_integer():
        raise BadInput(f"--steps must be a whole number, not {steps}.")
    folder = recording.record(run, int(steps), output, epsilon or [0.0], noise, seed, policy)
    print(f"Recorded {steps:,.0f} steps in {folder}")


@app.command()
def presets(name: Annotated[str | None, typer.Argument()] = None) -> None:
    """List the presets, or print one in full."""
    from stampede.service.config import load

    if name:
        print(load.to_yaml(load.load_config(name)), end="")
    else:
        for preset, path in load.presets().items():
            print(f"{preset:14}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('#')}")


@app.command()
def workspace(
    project: Annotated[str | None, typer.Option(help="As for a run: wandb's setting, or else stampede.")] = None,
    entity: Annotated[str | None, typer.Option(help="The team or user, if not your default.")] = None,
    offline_runs: Annotated[bool, typer.Option("--over-updates", help="For runs on a dataset.")] = False,
) -> None:
    """Add a ready view of Stampede's metrics to a wandb project."""
    from stampede.service.dashboard.workspace import save_workspace

    print(save_workspace(project, entity, "updates" if offline_runs else "env_steps"))


def _train(request: "Request", resume: bool, from_best: bool = False) -> None:
    from stampede.service.training import run_request

    summary = run_request(request, resume, from_best)
    scored = "" if summary.best_eval_return is None else f" Best evaluation: {summary.best_eval_return:,.1f}."
    print(
        f"{summary.status.capitalize()} ({summary.reason}) after {summary.env_steps:,} steps, "
        f"{summary.updates:,} updates and {summary.seconds:,.0f} s.{scored}\nFolder: {summary.run_dir}"
    )


def main() -> None:
    atexit.register(gc.freeze)  # searching torch's modules for garbage would add a second or two to the exit
    try:
        app(prog_name="stampede")
    except (BadInput, RunFailure) as error:
        print(f"stampede: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
