import json
import shutil
import sys

import pytest

from tests.end_to_end.commands import ROOT


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(form, commands, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info"))
    if form == "wheel":
        commands.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            commands.run(["git", "-C", source, *words.split()])
        package = f"git+{source.as_uri()}"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    commands.run([*install, "--target", site, package])
    shutil.rmtree(source)

    commands.environment["PYTHONPATH"] = str(site)
    assert str(site) in commands.run([sys.executable, "-c", "import service.cli; print(service.cli.__file__)"])
    commands.run([site / "bin" / "stampede", "train", "dqn-cartpole", "run.steps=2000"])
    (summary,) = tmp_path.glob("runs/dqn-cartpole-*/summary.json")
    assert json.loads(summary.read_text())["updates"] > 0
