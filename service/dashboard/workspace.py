"""A ready view of Stampede's metrics in a wandb project."""

from typing import Any

from stampede.errors import BadInput, RunFailure
from stampede.importing import import_extra
from stampede.service.dashboard.axes import axis_for
from stampede.service.dashboard.wandb_logger import has_key, imported_wandb, project_of

SECTIONS = {
    "Learning": {
        "Return in evaluation": ["eval/return"],
        "Return in training": ["train/return", "dataset/return"],
        "Rating, in a game": ["eval/rating"],
        "Games against random play": ["eval/win_rate", "eval/draw_rate", "eval/loss_rate"],
        "Value, estimated from logs": ["estimate/policy_value", "estimate/data_value"],
        "Episode length in evaluation": ["eval/length"],
        "Episode length in training": ["train/length"],
        "Loss": ["learner/loss"],
        "Gradient norm": ["learner/grad_norm"],
        "Q": ["learner/q", "actors/q"],
        "Exploration": ["actors/epsilon", "actors/action_spread"],
    },
    "Speed": {
        "Steps a second": ["steps_per_second"],
        "Updates a second": ["updates_per_second"],
        "Share of time spent waiting": ["waiting/actors", "waiting/learner", "waiting/replay"],
    },
    "Replay": {
        "Samples per step": ["replay/samples_per_insert"],
        "Policy lag": ["replay/policy_lag", "learner/policy_lag"],
        "Priorities": ["replay/mean_priority", "replay/highest_priority"],
    },
    "Health": {
        "Restarts": ["restarts/actors", "restarts/learner", "restarts/replay", "restarts/evaluator"],
        "Memory, MB": [f"memory/{part}_mb" for part in ("actors", "learner", "replay", "driver", "object_store")],
        "Skipped updates": ["learner/skipped_updates"],
    },
}


def save_workspace(project: str | None, entity: str | None, axis: str) -> str:
    """Returns the view's address."""
    with imported_wandb() as wandb:
        if not has_key(wandb):
            raise BadInput("A workspace is saved in your wandb account. Run `wandb login`, or set WANDB_API_KEY.")
        try:
            return _workspace(project_of(project, wandb), entity or wandb.Api().default_entity, axis).save().url
        except wandb.Error as error:
            raise RunFailure(f"wandb refused the workspace: {error}") from None


def _workspace(project: str, entity: str | None, axis: str) -> Any:
    views = import_extra("wandb_workspaces.workspaces", "workspace")
    panels = import_extra("wandb_workspaces.reports.v2", "workspace")
    sections = {
        name: [panels.LinePlot(title=title, x=axis_for(keys[0], axis), y=keys) for title, keys in charts.items()]
        for name, charts in SECTIONS.items()
    }
    sections["Learning"].append(panels.MediaBrowser(media_keys=["eval/video"]))
    return views.Workspace(
        entity=entity,
        project=project,
        name="Stampede",
        sections=[views.Section(name=name, panels=charts, is_open=True) for name, charts in sections.items()],
        runset_settings=views.RunsetSettings(pinned_columns=["summary:bottleneck", "summary:best_eval_return"]),
    )
