"""Datasets that Minari wrote, and recordings that Minari reads."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from stampede.errors import BadInput
from stampede.service.api import record
from tests.envs import NESTED, Constant
from tests.harness import LocalRun, plan_for, saved_run

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def create(data_format="hdf5", rewards=(1.0, 2.0, 3.0)):
    space = spaces.Dict(position=spaces.Box(-99, 99, (2,), np.float64), gear=spaces.Discrete(3, start=1))
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"position": np.arange(8.0).reshape(4, 2) + 10 * number, "gear": np.array([1, 2, 3, 1])},
            actions=np.array([-1, 0, -1]),
            rewards=list(rewards),
            terminations=[False, False, number == 0],
            truncations=[False, False, number == 1],
            infos={},
        )
        for number in range(2)
    ]
    actions = spaces.Discrete(4, start=-1)
    minari.create_dataset_from_buffers(
        "test/logged-v0", episodes, observation_space=space, action_space=actions, data_format=data_format
    )


def plan_with(path, **overrides):
    return plan_for("cql-cartpole", dataset__path=str(path), **{"env__id": None} | overrides)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("form", ["id", "folder", "data folder"])
def test_dict_observations_load_with_their_final_row_and_no_padding(root, data_format, form):
    create(data_format)
    paths = {"id": "test/logged-v0", "folder": root / "test/logged-v0", "data folder": root / "test/logged-v0/data"}
    plan = plan_with(paths[form])
    (rows,) = plan.dataset.pieces
    assert rows["observation.position"][:8, 0, 0].tolist() == [0, 2, 4, 6, 10, 12, 14, 16]
    assert rows["step"][:8, 0].tolist() == [0, 1, 2, 3] * 2
    assert rows["action"][:3, 0].tolist() == [0, 1, 0]
    assert (rows["terminated"].nonzero()[0].tolist(), rows["truncated"].nonzero()[0].tolist()) == ([2], [6])
    assert (plan.dataset.steps, plan.dataset.mean_return, plan.spec.choices) == (6, 6, (4,))


def test_a_nan_is_refused_with_episode_and_row():
    create(rewards=(1.0, np.nan, 1.0))
    with pytest.raises(BadInput, match="episode 0: rewards, row 1: nan"):
        plan_with("test/logged-v0")


def test_data_from_another_environment_is_refused():
    create()
    with pytest.raises(BadInput, match=r"has the actions Discrete\(4, start=-1\), but the environment Discrete\(2\)"):
        plan_with("test/logged-v0", env__id="CartPole-v1")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_cut_off_dataset_is_refused(root, data_format):
    create(data_format)
    largest = max((path for path in root.rglob("*.*") if path.suffix != ".json"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:500])
    with pytest.raises(BadInput, match="may be cut off"):
        plan_with("test/logged-v0")


def test_a_dataset_of_a_newer_minari_asks_for_an_upgrade(root):
    create("hdf5")
    path = next(root.rglob("metadata.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"minari_version": "99.0.0", "data_format": "new"}))
    with pytest.raises(BadInput, match=r"written by Minari 99\.0\.0.*pip install --upgrade minari"):
        plan_with("test/logged-v0")


def test_the_code_that_a_dataset_names_is_not_run(root, tmp_path):
    create("hdf5")
    path, marker = next(root.rglob("metadata.json")), tmp_path / "marker"
    named = EnvSpec("Marker-v0", "os:mkdir", kwargs={"path": str(marker)})
    metadata = {key: value for key, value in json.loads(path.read_text()).items() if key != "action_space"}
    path.write_text(json.dumps(metadata | {"env_spec": named.to_json()}))
    with pytest.raises(BadInput, match="does not state its spaces"):
        plan_with("test/logged-v0")
    assert not marker.exists()


def test_an_action_that_its_mask_forbids_is_refused(tmp_path):
    saved_run(tmp_path / "run", "dqn-cartpole", "Masked", {"where": "info"})
    folder = record(tmp_path / "run", 12, tmp_path / "data")
    with pytest.importorskip("h5py").File(folder / "data" / "main_data.hdf5", "a") as file:
        masks = file["episode_1/infos/action_mask"]
        masks[2] = 1 - masks[2]
    with pytest.raises(BadInput, match=r"episode 1: actions, row 2: \d is forbidden"):
        plan_with(folder)


def test_an_unknown_id_is_not_downloaded():
    with pytest.raises(BadInput, match="no file, folder or local Minari dataset test/absent-v0"):
        plan_with("test/absent-v0")


def test_minari_opens_a_recording_of_exactly_the_steps_that_were_played(tmp_path):
    kwargs = {"length": 5, "start": -1, "reward": 7.0}
    saved_run(tmp_path / "run", "dqn-cartpole", "Echo", kwargs, env__clip_reward=True, env__frame_stack=2)
    record(tmp_path / "run", 73, "echo/mine-v0", epsilon=[1])
    recorded = minari.load_dataset("echo/mine-v0")
    episodes = list(recorded)
    assert (recorded.id, recorded.total_steps, recorded.action_space) == (
        "echo/mine-v0",
        73,
        spaces.Discrete(3, start=-1),
    )
    assert [len(episode) for episode in episodes] == [5] * 14 + [3]
    assert [(episode.terminations[-1], episode.truncations[-1]) for episode in episodes[-2:]] == [(1, 0), (0, 1)]
    for episode in episodes:
        assert episode.observations[1:, 3].tolist() == episode.actions.tolist()
        assert set(episode.rewards) == {7}
    assert set(np.concatenate([episode.actions for episode in episodes])) == {-1, 0, 1}
    assert plan_with("echo/mine-v0").dataset.mean_return == 35  # without the stub


class Uneven(Constant):
    """An episode is long once in five."""

    steps = 0

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.length = 100 if self.np_random.random() < 0.2 else 2
        return super().reset()

    def step(self, action):
        Uneven.steps += 1
        return super().step(action)


@pytest.mark.parametrize("steps", [20, 1000])
def test_a_recording_plays_few_steps_that_it_does_not_keep_and_cuts_only_its_last_episode(tmp_path, steps):
    saved_run(tmp_path / "run", env__factory=f"{__name__}:Uneven", eval__envs=20)
    Uneven.steps = 0
    lengths = [len(each) for each in minari.MinariDataset(record(tmp_path / "run", steps, tmp_path / "data") / "data")]
    assert sum(lengths) == steps and set(lengths[:-1]) <= {2, 100}
    assert Uneven.steps < 1.5 * steps + 100


def test_episodes_take_turns_through_the_epsilons_and_noise_has_its_size(tmp_path):
    saved_run(tmp_path / "run", "ppo-pendulum", optimizer__lr=1e-9)  # untrained, so its best action is near 0
    mixed = minari.MinariDataset(record(tmp_path / "run", 800, tmp_path / "mixed é", epsilon=[0, 1]) / "data")
    assert [episode.actions.std() for episode in mixed] == pytest.approx([0, 4 / 12**0.5] * 2, abs=0.2)
    noisy = minari.MinariDataset(record(tmp_path / "run", 200, tmp_path / "noisy", noise=0.3) / "data")
    assert noisy.recover_environment().spec.id == "Pendulum-v1"
    assert noisy[0].actions.std() == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [("Masked", {"where": "info"}), ("Masked", {"where": "observation"}), ("Sampled", {"observations": "nested"})],
)
def test_a_recording_trains_cql_with_or_without_its_environment(tmp_path, env, kwargs):
    played, _ = saved_run(tmp_path / "run", "dqn-cartpole", env, kwargs)
    folder = record(tmp_path / "run", 60, tmp_path / "data", epsilon=[0.5])
    assert plan_with(folder).spec.fits(played.plan.spec)
    run = LocalRun(plan_for("cql-cartpole", env, kwargs, dataset__path=str(folder), run__updates=5))
    run.learn()
    assert run.learner.algorithm.optimizer.steps == 5
    assert env == "Masked" or minari.MinariDataset(folder / "data").observation_space == NESTED


class Gambling(gym.RewardWrapper):
    def reward(self, _):
        return np.random.random()


def test_the_seed_of_a_recording_reaches_a_simulator_s_global_generator(tmp_path):
    saved_run(tmp_path / "run", "dqn-cartpole", "Dial", env__wrappers=[Gambling])
    folders = [
        record(tmp_path / "run", 4, tmp_path / name, seed=seed) for name, seed in zip("abc", [1, 1, 2], strict=True)
    ]
    first, again, other = (minari.MinariDataset(folder / "data")[0].rewards.tolist() for folder in folders)
    assert first == again != other


def test_a_recording_overwrites_nothing_and_a_failed_one_leaves_nothing(tmp_path):
    _, folder = saved_run(tmp_path / "run", "dqn-cartpole", "Faulty", {"fault": "none"})
    with pytest.raises(BadInput, match="already exists"):
        record(tmp_path / "run", 10, tmp_path / "run")
    folder.write("config.yaml", folder.read("config.yaml").replace(b"fault: none", b"fault: raise"))
    with pytest.raises(ZeroDivisionError):
        record(tmp_path / "run", 10, tmp_path / "out" / "data")
    assert list((tmp_path / "out").iterdir()) == []
