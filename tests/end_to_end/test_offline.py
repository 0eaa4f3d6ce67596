import shutil

from stampede.service.api import load_policy
from tests.harness import saved_run
from tests.logs import clean_log, saved


def test_record_then_offline_then_online(commands, tmp_path):
    saved_run(tmp_path / "teacher", "ppo-pendulum")
    commands.here("record teacher --steps 1e3 --output logged --noise 0.3")
    words = "dataset.path=logged dataset.offline_updates=150 run.updates=400 algorithm.gap_threshold=5"
    output = commands.train_here(f"cql-pendulum {words} run.log_seconds=0.02 eval.episodes=2 model.hidden=[16]")

    assert "Dataset: 1,000 steps, 5 finished episodes" in output
    assert (commands.summary["updates"], commands.summary["env_steps"] >= 2000) == (400, True)
    assert all(row["env_steps"] == 0 for row in commands.rows if row["updates"] < 150)
    assert commands.column("learner/dataset_share")[0] == 1
    assert commands.column("learner/dataset_share")[-1] == 0.5
    assert all(commands.column(f"learner/{name}") for name in ("q", "gap", "multiplier"))
    assert {"eval/return", "dataset/return"} <= set(commands.rows[-1])
    assert commands.rows[-1]["dataset/return"] == commands.summary["dataset_return"] < 0


def test_training_and_saving_need_no_simulator(commands, tmp_path):
    shutil.move(saved(tmp_path, clean_log(discrete=True)), tmp_path / "log")
    assert "must be a .npz" in commands.train_here("cql-cartpole dataset.path=log", status=2)
    saved(tmp_path, clean_log(discrete=True))
    commands.train_here("cql-cartpole env.id=null dataset.path=log.npz dataset.action_count=3 run.updates=100")
    assert (commands.summary["updates"], commands.summary["eval_return"]) == (100, None)
    assert load_policy(commands.run_dir).act([0, 7, 0, 0]) in (0, 1)  # action 2 exists, but was never logged
    assert "from data alone" in commands.here(f"eval '{commands.run_dir}'", status=2)
