import json
import re
import signal
import subprocess
import sys

import pytest

from stampede.machine import usable_cpus
from stampede.service.config.load import load_config
from stampede.service.files.folder import RunFolder
from tests.end_to_end.commands import QUIET, STAMPEDE, needs_ray_start
from tests.end_to_end.conftest import started_head
from tests.wandb_files import wandb_history, wandb_records

SMALL = f"ppo-cartpole env.factory=tests.envs:Dial actors.envs=4 actors.chunk=16 eval.episodes=2 {QUIET}"


def ranking(output):
    return [re.split(r"\s\s+", line) for line in output.splitlines() if re.match(r"trial-\d+\s\s", line)]


@needs_ray_start
@pytest.mark.thorough
def test_a_sweep_ranks_its_trials_stops_a_poor_one_and_survives_a_failed_one(commands, ray_head):
    words = f"sweep {SMALL} run.steps=6000 run.log_seconds=0.1 --grid env.kwargs.level=2,3,text,0 --dir sweep --cpus 1"
    output = commands.run([*STAMPEDE, *words.split()], **ray_head)
    assert [(row[0], row[1], row[3]) for row in ranking(output)] == [
        ("trial-001", "12.0", "finished"),
        ("trial-000", "8.00", "finished"),
        ("trial-003", "0", "stopped early"),
        ("trial-002", "none", "failed"),
    ]
    assert "TypeError" in output
    assert load_config(commands.folder / "sweep" / "best.yaml").env.kwargs == {"level": 3}
    assert 1800 <= RunFolder(commands.folder / "sweep" / "trial-003-seed-0").read_summary().env_steps < 6000


KILLED_ONCE = """
import os, signal, stampede

class Kill(stampede.Callback):
    def on_checkpoint(self, run):
        if not run.resumed and run.progress > 0.1:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("joins", [pytest.param(True, marks=needs_ray_start), False])
def test_a_sweep_s_killed_run_resumes_from_its_checkpoint(commands, joins, request):
    ray_head = request.getfixturevalue("ray_head") if joins else {}
    (commands.folder / "killing.py").write_text(KILLED_ONCE)
    words = f"sweep {SMALL} run.steps=2000 run.log_seconds=0.01 checkpoint.every_seconds=0.05 callbacks=[killing:Kill]"
    output = commands.run([*STAMPEDE, *words.split(), "optimizer.lr=0.1", "--dir", "sweep"], **ray_head)
    assert [row[3] for row in ranking(output)] == ["finished"]
    assert (output.count("resumes in a new one"), output.count("Warning: training is likely to diverge")) == (1, 1)
    assert re.search(r"Resuming at [1-9]", (commands.folder / "sweep/trial-000-seed-0/output.txt").read_text())


NOTING = """
import os, pathlib, stampede

class Note(stampede.Callback):
    def on_start(self, run):
        pathlib.Path(f"{os.getpid()}.parent").write_text(str(os.getppid()))
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="only there are runs forked")
def test_on_its_own_cluster_each_run_is_a_fresh_fork_and_a_poor_one_is_stopped(commands):
    (commands.folder / "noting.py").write_text(NOTING)
    words = f"sweep {SMALL} run.steps=6000 run.log_seconds=0.1 callbacks=[noting:Note] --grid env.kwargs.level=2,3,0,4"
    output = commands.run([*STAMPEDE, *words.split(), "--dir", "sweep", "--cpus", str(usable_cpus())])
    assert [row[3] for row in ranking(output)] == ["finished"] * 3 + ["stopped early"]
    assert 1800 <= RunFolder(commands.folder / "sweep" / "trial-002-seed-0").read_summary().env_steps < 6000
    parents = [path.read_text() for path in commands.folder.glob("*.parent")]
    assert (len(parents), len(set(parents))) == (4, 1)


@pytest.mark.thorough
def test_a_sweep_on_its_own_cluster_is_interrupted_and_goes_on_with_more_seeds(commands):
    words = [*STAMPEDE, *f"sweep {SMALL} run.steps=40000 --grid env.kwargs.level=1,2 --dir sweep".split()]
    process, folder = commands.start(words), commands.folder / "sweep"
    commands.wait_until(process, lambda: (folder / "trial-000-seed-0" / "metrics.jsonl").exists())
    process.send_signal(signal.SIGINT)
    assert "give the same command with --dir" in commands.finish(process)
    assert 0 < RunFolder(folder / "trial-000-seed-0").read_summary().env_steps < 40_000

    assert "holds a sweep with other settings" in commands.run([*words, "optimizer.lr=1e-4"], status=2)
    assert [row[2:4] for row in ranking(commands.run([*words, "--seeds", "2"]))] == [["2", "finished"]] * 2
    starts = [json.loads((folder / f"trial-000-seed-{seed}" / "run.json").read_text())["starts"] for seed in (0, 1)]
    assert starts == [1, 0]
    assert "0 of its 4 runs to go" in commands.run([*words, "--seeds", "2"])
    assert "env.kwargs.level" in commands.run([*STAMPEDE, "compare", "sweep", "--output", "sweep.png"])


@needs_ray_start
@pytest.mark.thorough
def test_wandb_s_settings_in_the_shell_hold_for_trials_on_a_cluster(commands, ray_head):
    words = f"sweep {SMALL} wandb.mode=auto run.steps=200 --grid env.kwargs.level=1 --dir sweep"
    commands.run([*STAMPEDE, *words.split()], **ray_head, WANDB_MODE="offline", WANDB_PROJECT="mine")
    records = wandb_records(commands.folder / "sweep" / "trial-000-seed-0")
    assert next(record.run.project for record in records if record.HasField("run")) == "mine"


@needs_ray_start
@pytest.mark.thorough
def test_a_sweep_gives_up_a_run_that_hangs_and_goes_on(commands, ray_head):
    words = f"sweep {SMALL} env.factory=tests.envs:Hanging run.patience=10 run.steps=200 --dir sweep"
    output = commands.run([*STAMPEDE, *words.split(), "--grid", "env.kwargs.methods=[],[close]"], **ray_head)
    assert [row[3] for row in ranking(output)] == ["finished", "failed"] and "no progress" in output


@needs_ray_start
@pytest.mark.thorough
def test_results_arrive_from_a_node_without_the_sweep_s_disk_whose_gpus_go_only_to_who_asks(commands, tmp_path_factory):
    hiding = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', str(commands.folder)]
    if subprocess.run(["env", *hiding, "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    (commands.folder / "seeing.py").write_text(
        "import os, tests.envs\n"
        "def make(level):\n"
        "    print('sees', repr(os.environ.get('CUDA_VISIBLE_DEVICES')))\n"
        "    return tests.envs.Dial(level)\n"
    )
    words = f"sweep {SMALL} env.factory=seeing:make wandb.mode=offline run.steps=640 --grid env.kwargs.level=1,2"
    words, first = [*STAMPEDE, *words.split(), "--dir", "sweep"], commands.folder / "sweep" / "trial-000-seed-0"
    with started_head(tmp_path_factory.mktemp("head"), 2, hiding) as head:
        assert [row[3] for row in ranking(commands.run([*words, "--gpus", "0"], **head))] == ["finished"] * 2
        assert "sees ''" in (first / "output.txt").read_text() and wandb_history(first)[-1]["env_steps"] >= 640
        (first / "summary.json").unlink()  # as after a kill
        commands.run([*words, "--gpus", "1"], **head)
        warm = [*words[:-2], "run.init_from=sweep/trial-000-seed-0", "--dir", "warm"]
        assert "Every node of a sweep must reach it" in commands.run(warm, status=1, **head)
    assert re.search(r"checkpoint at update [1-9]", output := (first / "output.txt").read_text())
    assert re.search(r"sees '[01]'", output)
    assert load_config(commands.folder / "sweep" / "best.yaml").env.kwargs == {"level": 2}
    assert "env.kwargs.level" in commands.run([*STAMPEDE, "compare", "sweep"])


WITH_OUTAGES = """
from stampede.service import cli
from stampede.service.comparison.sweep import Sweep
from tests.flaky_store import FlakyStore

report_end = Sweep.report_end
Sweep.report_end = lambda *args: FlakyStore.go_away(8) or report_end(*args)
cli.app()
"""


@pytest.mark.thorough
def test_a_sweep_at_a_uri_that_only_the_driver_can_reach_waits_out_outages(commands):
    words = f"sweep {SMALL} run.steps=640 --grid env.kwargs.level=1,2,3 --dir flaky://bucket/sweep --no-early-stopping"
    output = commands.run([sys.executable, "-c", WITH_OUTAGES, *words.split()])
    assert [row[3] for row in ranking(output)] == ["finished"] * 3
    assert "the store is away" in output and "flaky://bucket/sweep/best.yaml" in output
