import shutil
import sys

import pytest

from tests.end_to_end.commands import LOCAL, QUIET, ROOT, add_namesakes

ROLES = ("actors", "learner", "service")


@pytest.mark.parametrize(
    "form", ["wheel", *(pytest.param(form, marks=pytest.mark.thorough) for form in ("sdist", "git"))]
)
def test_an_installed_copy_trains_the_maze_example_beside_packages_with_the_roles_names(form, commands, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info")
    )
    for role in ROLES:  # as a zip download or a Windows checkout has the links
        (source / "stampede" / role).unlink()
        (source / "stampede" / role).write_text(f"../{role}")
    if form != "git":  # the wheel is built from the sdist
        commands.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])
        (package,) = tmp_path.glob("*.whl" if form == "wheel" else "*.tar.gz")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            commands.run(["git", "-C", source, *words.split()])
        package = f"git+{source.as_uri()}"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    commands.run([*install, "--target", site, package])
    shutil.rmtree(source)

    commands.environment["PYTHONPATH"] = str(site)
    assert str(site) in commands.run([sys.executable, "-c", "import stampede.service as s; print(s.__file__)"])
    assert not any((site / role).exists() for role in ROLES)
    stampede = site / "bin" / "stampede"

    shutil.copytree(ROOT / "examples" / "maze", commands.folder, dirs_exist_ok=True)
    words = f"maze.yaml run.seconds=2 eval.episodes=10 {add_namesakes(commands.folder)} {QUIET}"
    commands.run([stampede, "train", *words.split(), *[LOCAL] * (form == "wheel")])  # the other forms start Ray
    (commands.run_dir,) = tmp_path.glob("runs/maze-*")
    assert commands.summary["reason"] == "run.seconds"
    assert commands.summary["updates"] > 0
    assert commands.column("actors/action_spread")[-1] > 0.1
    assert commands.evaluate("--episodes", "5")["episodes"] == 5
