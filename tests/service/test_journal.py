import pytest

from actors.evaluation import Score
from actors.policies.weights import Weights
from learner.remote import Progress
from service.display import Display
from service.journal import Journal
from service.policy_file import read_policy
from service.run_folder import RunFolder
from tests.bench import plan_for
from tests.logs import clean_log, saved


@pytest.fixture
def run(tmp_path):
    path = saved(tmp_path, clean_log())  # rewards up to 11
    plan = plan_for("cql-pendulum", dataset__path=path, run__dir=str(tmp_path / "run"), wandb__mode="disabled")
    folder = RunFolder.claim(plan.config)
    return Journal(plan, folder, Display(), began=0), folder, plan.learner.initial.arrays


def test_the_best_policy_is_the_best_evaluated_and_the_latest_never_goes_back(run):
    journal, folder, arrays = run
    for version, score in enumerate([1, 5, 3]):
        journal.add_evaluation(Score(score, 0, 1, 1, 0), Weights(version, arrays))
    for version in (9, 8):
        journal.save("latest", Weights(version, arrays))
    assert [read_policy(folder.policy(which))[0].version for which in ("best", "latest")] == [1, 9]
    summary = journal.close("finished", "run.updates")
    assert (summary.eval_return, summary.best_eval_return) == (3, 5)


def test_values_that_no_return_could_reach_are_warned_of_once(run, capsys):
    for updates, q in enumerate([-1100, 3000, -4000, 1e9]):
        run[0].add_learner(Progress(updates=updates, metrics={"q": q}))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Warning: Q on the data is -4,000 at update 2")
