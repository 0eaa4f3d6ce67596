import json
import shutil
import sys

from tests.end_to_end.commands import ROOT


def test_a_built_wheel_trains_outside_the_checkout(commands, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info"))
    commands.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])
    (wheel,) = tmp_path.glob("*.whl")
    commands.run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel])
    shutil.rmtree(source)

    commands.environment["PYTHONPATH"] = str(site)
    assert str(site) in commands.run([sys.executable, "-c", "import service.cli; print(service.cli.__file__)"])
    commands.run([site / "bin" / "stampede", "train", "dqn-cartpole", "run.steps=2000"])
    (summary,) = tmp_path.glob("runs/dqn-cartpole-*/summary.json")
    assert json.loads(summary.read_text())["updates"] > 0
