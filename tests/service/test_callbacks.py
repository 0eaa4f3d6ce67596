import json

import numpy as np
import pytest

import stampede
from stampede.envs.calls import EnvCall
from stampede.errors import BadInput, RunFailure
from stampede.service.callbacks import Run, callbacks_of
from stampede.service.config.load import load_config
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsReader
from tests.harness import LocalRun, logged, plan_for, train_briefly

WRAPPED = {"env__wrappers": [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 9}}]}


class Curriculum(stampede.Callback):
    """Adds `step` to the level once at each of `steps`."""

    def __init__(self, steps=(200,), step=2):
        self.steps, self.step = steps, step

    def on_metrics(self, run, row):
        passed = sum(row["env_steps"] >= steps for steps in self.steps)
        if passed > run.state.get("passed", 0):
            run.state["passed"] = passed
            run.call_envs("add_level", np.array([self.step / 2]), times=2)


class Acting(stampede.Callback):
    """Does `action` to the run at its first row past `steps`, or at its start."""

    def __init__(self, action, steps=None):
        self.action, self.steps = action, steps

    def on_start(self, run):
        if self.steps is None:
            self.action(run)

    def on_metrics(self, run, row):
        if self.steps is not None and row["env_steps"] > self.steps:
            self.steps = np.inf
            self.action(run)


def test_a_callback_hears_the_start_every_row_each_written_checkpoint_and_the_end(tmp_path):
    heard, rows = [], []

    class Listener(stampede.Callback):
        def on_start(self, run):
            heard.append(("start", run.resumed, len(rows)))

        def on_metrics(self, run, row):
            rows.append(row)

        def on_checkpoint(self, run):
            heard.append(Checkpoints(RunFolder(run.dir), 2).read_learner().counters.updates)

        def on_end(self, run):
            heard.append(run.summary)

    summary = train_briefly(tmp_path, callbacks=[Listener()], eval__every_steps=200)
    assert heard == [("start", False, 0), summary.updates, summary]
    assert rows == [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert sum("eval/return" in row for row in rows) >= 3


@pytest.mark.parametrize("preset", ["dqn-cartpole", "ppo-cartpole"])
def test_a_curriculum_from_yaml_reaches_every_actor_but_not_evaluation_and_holds_after_a_resume(tmp_path, preset):
    callback = {"tests.service.test_callbacks:Curriculum": {"steps": [200, 1500]}}
    (tmp_path / "run.yaml").write_text(json.dumps({"base": preset, "callbacks": [callback]}))
    run = train_briefly(tmp_path / "run", tmp_path / "run.yaml", actors__count=2, run__steps=1000, **WRAPPED).run_dir
    before = logged(run, "train/info/level")
    assert (before[0], before[-1]) == (1, 3)

    stampede.resume(run, {"run.steps": 2400, "actors.count": 3})
    after = logged(run, "train/info/level")[len(before) :]
    assert (after[0], min(after), after[-1]) == (3, 3, 5)
    assert set(logged(run, "eval/info/level")) == {1}


def test_a_call_at_the_start_holds_from_the_first_episode_and_a_resume_loses_the_callback_only_on_purpose(tmp_path):
    train_briefly(tmp_path, callbacks=[Acting(lambda run: run.call_envs("set_level", 7))])
    with pytest.raises(BadInput, match="had the callback Acting"):
        stampede.resume(tmp_path, {"run.steps": 900})
    stampede.resume(tmp_path, {"run.steps": 900, "callbacks": []})
    assert set(logged(tmp_path, "train/info/level")) == {7}


def test_a_replaced_actor_gets_each_call_once():
    run = LocalRun(plan_for(env="Dial", actors__count=2))
    run.group.env_calls.add(EnvCall("add_level", [[2]], {}))
    run.group.send_env_calls()
    run.group.poll()
    run.replace(run.group.actors[0])
    run.group.send_env_calls()
    assert [copy.env.level for each in run.collectors for copy in each.groups[0].batch.copies] == [3] * 8


def test_a_callback_stops_the_run_with_a_checkpoint_and_an_evaluation(tmp_path):
    summary = train_briefly(tmp_path, callbacks=[Acting(lambda run: run.stop("good enough"), 200)], run__steps=10**6)
    assert (summary.status, summary.reason, summary.interrupted) == ("stopped", "good enough", False)
    assert summary.latest.updates == summary.updates > 0 and summary.env_steps < 1000


def test_a_callback_that_raises_ends_the_run_with_its_traceback_and_a_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        train_briefly(tmp_path, callbacks=[Acting(lambda run: 1 / 0, 200)])
    assert caught.traceback[-1].path.name == "test_callbacks.py"
    assert RunFolder(tmp_path).read_summary().status == "failed"
    assert Checkpoints(RunFolder(tmp_path), 2).read_learner().counters.env_steps > 200


@pytest.mark.parametrize(
    ("call", "message"),
    [(("set_levle", 2), "Dial has no method set_levle. Did you mean set_level"), (("set_level", "x"), "ValueError")],
)
def test_a_call_that_fails_ends_the_run_by_name_and_does_not_fail_its_resume(tmp_path, call, message):
    with pytest.raises(RunFailure, match=f"(?s)call_envs.*{message}"):
        train_briefly(tmp_path, callbacks=[Acting(lambda run: run.call_envs(*call), 200)], **WRAPPED)
    assert Checkpoints(RunFolder(tmp_path), 2).read_learner().counters.env_steps > 200
    assert stampede.resume(tmp_path).status == "finished"


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Curriculum, "must be an instance"),
        (Acting(lambda run: run.call_envs("set_level", object())), "arguments of set_level must be numbers"),
        (Acting(lambda run: run.state.update(levels=[{0: 1}])), "the key 0 is not text"),
    ],
)
def test_what_cannot_be_a_callback_or_be_saved_is_refused(tmp_path, callback, message):
    with pytest.raises(BadInput, match=message):
        train_briefly(tmp_path, callbacks=[callback])


def test_a_resume_from_the_best_policy_takes_state_calls_and_progress_back_too(tmp_path):
    settings = {"eval__objective": "info/cost", "eval__minimize": True, "eval__every_steps": 100, "eval__sample": True}
    settings |= {"algorithm__epsilon__steps": 500, "eval__episodes": 20, "run__steps": 1000, "replay__slack": 64}
    best = train_briefly(tmp_path, callbacks=[Curriculum([650])], **settings).best
    assert best.env_steps < 600 and logged(tmp_path, "train/info/level")[-1] == 3

    seen, rows = [], len(logged(tmp_path, "train/info/level"))
    stampede.resume(tmp_path, {}, "best", [Acting(lambda run: seen.extend([dict(run.state), run.progress]))])
    assert seen == [{}, pytest.approx(best.env_steps / 1000)]
    assert set(logged(tmp_path, "train/info/level")[rows:]) == {1}


class Misspelling(stampede.Callback):
    """Raises the level once, at the first row with `key`. The run's last row is the only one with eval/return."""

    def __init__(self, method, key):
        self.method, self.key = method, key

    def on_metrics(self, run, row):
        if self.key in row and not run.state.get("raised"):
            run.state["raised"] = True
            run.call_envs(self.method, 5)


@pytest.mark.parametrize("key", ["train/return", "eval/return"])
def test_a_misspelt_call_is_never_saved_and_the_mended_callback_makes_it_again(tmp_path, key):
    with pytest.raises(RunFailure, match="no method set_levle"):
        train_briefly(
            tmp_path, callbacks=[Misspelling("set_levle", key)], checkpoint__every_seconds=1e-6, run__steps=200
        )
    stampede.resume(
        tmp_path, {"run.steps": 600, "checkpoint.every_seconds": 60}, "latest", [Misspelling("set_level", key)]
    )
    assert RunFolder(tmp_path).read_json("callbacks.json")["calls"] == [["set_level", [5], {}]]


def test_a_misspelt_call_that_an_earlier_release_saved_fails_only_one_resume(tmp_path):
    train_briefly(tmp_path, run__steps=100)
    RunFolder(tmp_path).write_json("callbacks.json", {"calls": [["set_level", [3], {}], ["set_levle", [5], {}]]})
    with pytest.raises(RunFailure, match="no method set_levle"):
        stampede.resume(tmp_path, {"run.steps": 300})
    stampede.resume(tmp_path, {"run.steps": 300})
    assert logged(tmp_path, "train/info/level")[-1] == 3


def test_a_run_is_not_done_until_every_on_end_has_returned(tmp_path):
    class Upload(stampede.Callback):
        def on_end(self, run):
            heard.append(run.summary.status)
            if len(heard) < 5:
                raise OSError("no connection")

    class Tidy(stampede.Callback):
        def on_end(self, run):
            heard.append("tidy")

    def train(*callbacks):
        return train_briefly(tmp_path, callbacks=callbacks, run__steps=100, run__resume=True)

    heard = []
    for _ in range(2):
        with pytest.raises(OSError, match="no connection"):
            train(Upload(), Tidy())
        assert RunFolder(tmp_path).read_summary().status == "failed"
    with pytest.raises(BadInput, match="on_end has not been completed"):
        train()
    rows = logged(tmp_path, "updates")
    assert train(Upload(), Tidy()) == train(Upload(), Tidy()) == RunFolder(tmp_path).read_summary()
    assert heard == ["finished", "tidy"] * 3 and logged(tmp_path, "updates") == rows


def test_a_callback_s_own_numbers_are_logged_at_the_run_s_step_from_every_method(tmp_path):
    class Charting(stampede.Callback):
        def on_start(self, run):
            run.log({"phase": 0})

        def on_metrics(self, run, row):
            run.log({"mine/twice": np.int64(2 * row["env_steps"]), "mine/flag": True, "mine/none": np.nan})

        def on_end(self, run):
            run.log({"phase": np.float32([1.5])})

    summary = train_briefly(tmp_path, callbacks=[Charting()])
    rows = list(MetricsReader(RunFolder(tmp_path)).tail())
    assert [(row["env_steps"], row["phase"]) for row in rows if "phase" in row] == [(0, 0), (summary.env_steps, 1.5)]
    own = [row for row in rows if "mine/twice" in row]
    assert len(own) == len(rows) // 2 - 1 and not logged(tmp_path, "mine/none")
    assert all((row["mine/twice"], row["mine/flag"]) == (2 * row["env_steps"], 1) for row in own)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"level": "3"}, "level must be a single number"),
        ({"level": np.ones(2)}, "level must be a single number"),
        ({3: 1}, "a name is text"),
        ({"eval/return": 1}, "the run's own"),
        ({"env_steps": 1}, "the run's own"),
        ({f"n{number}": 1 for number in range(300)}, "at most 256"),
        (1.0, "takes a dictionary"),
    ],
)
def test_what_cannot_be_charted_is_refused(tmp_path, metrics, message):
    with pytest.raises(BadInput, match=message):
        Run(None, RunFolder(tmp_path), False, None, {}).log(metrics)


@pytest.mark.parametrize("name", ["on_metric", "_on_step"])
def test_a_method_that_would_never_be_called_is_refused(name):
    scope = {"Callback": stampede.Callback}
    exec(f"class Mine(Callback):\n    def {name}(self, run): pass", scope)
    with pytest.raises(BadInput, match=f"Mine.{name} would never be called"):
        stampede.train("ppo-cartpole", {}, [scope["Mine"]()])
    exec(f"class Calling(Mine):\n    def on_start(self, run): self.{name}(run)", scope)
    assert len(callbacks_of(load_config("ppo-cartpole"), [scope["Calling"]()])) == 1
