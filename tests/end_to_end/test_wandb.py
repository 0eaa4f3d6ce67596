import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from stampede.service.config.load import load_config
from stampede.service.dashboard.workspace import SECTIONS
from tests.end_to_end.commands import ROOT, STAMPEDE
from tests.wandb_server import serving

WANDB = [sys.executable, "-m", "wandb"]


@pytest.fixture
def server(commands):
    with serving() as server:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        commands.environment |= server.variables | {"HOME": str(commands.folder), "PATH": path}
        yield server


def test_the_workspace_charts_the_metrics_over_steps(commands, server):
    assert "/me/stampede?nw=" in commands.run([*STAMPEDE, "workspace"])
    sections = json.loads(server.heard["upsertView"]["spec"])["section"]["panelBankConfig"]["sections"]
    lines = [panel["config"] for section in sections for panel in section["panels"] if "metrics" in panel["config"]]
    assert [line["metrics"] for line in lines] == [keys for charts in SECTIONS.values() for keys in charts.values()]
    assert {line["xAxis"] for line in lines} == {"env_steps", "eval/policy_steps"}


@pytest.mark.thorough
def test_an_agent_of_the_example_sweep_trains_with_its_values_and_reports_its_metric(commands, server):
    commands.run([*WANDB, "sweep", "--project", "stampede", ROOT / "examples" / "sweep.yaml"])
    sweep = yaml.safe_load(server.heard["upsertSweep"]["config"])
    values = {key: choice.get("min") or choice["values"][-1] for key, choice in sweep["parameters"].items()}
    arguments = {
        key: {"value": value}
        for key, value in (values | {"run.updates": 10, "eval.episodes": 1, "run.backend": "local"}).items()
    }
    server.agent_commands.append({"type": "run", "run_id": "trial1", "program": "", "args": arguments})
    commands.run([*WANDB, "agent", "--count", "1", "me/stampede/sweep1"])

    (commands.run_dir,) = (commands.folder / "runs").iterdir()
    config = load_config(commands.run_dir / "config.yaml")
    assert (config.optimizer.lr, config.model.hidden) == (values["optimizer.lr"], values["model.hidden"])
    assert (server.heard["upsertBucket"]["name"], server.heard["upsertBucket"]["sweep"]) == ("trial1", "sweep1")
    assert server.summary[sweep["metric"]["name"]] == commands.summary["best_eval_return"]
