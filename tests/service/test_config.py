import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stampede.errors import BadInput
from stampede.service.config.load import Request, load_config, presets, to_yaml
from stampede.service.config.reference import reference
from stampede.service.config.schema import ALGORITHMS, defaults, keys

CLEAN = "base: dqn-cartpole\nrun:\n  steps: 1000000\n  dir: données\nlearner:\n  compile: false\n  device: cpu\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "my run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize("word", ["run.steps=1e6", "run.steps=1_000_000", "--run.steps=1000000", "run.steps=1.0E+6"])
def test_a_million_can_be_written_as_people_write_it(word):
    steps = load_config("dqn-cartpole", [word]).run.steps
    assert (steps, type(steps)) == (1_000_000, int)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1000000", '"1e6"'),
        CLEAN.replace("false", "off"),
        CLEAN.replace("false", "FALSE").replace("cpu", "CPU").replace("dqn", "DQN"),
        f"---\n# a comment\n\n{CLEAN}model:\n#  memory: lstm\neval: {{}}\n",
        CLEAN.replace("run:\n  steps", "run.steps").replace("  dir", "run.dir"),
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


def test_overrides_beat_the_file_which_beats_its_base(load):
    config = load(CLEAN, "run.steps=null", "model.hidden=[8,4]", "env.kwargs.a.b=1e-3")
    assert (config.name, config.run.steps, config.run.dir) == ("my run", None, "données")
    assert (config.model.hidden, config.env.id, config.env.kwargs) == ([8, 4], "CartPole-v1", {"a": {"b": 0.001}})


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("run.stpes=5", r"no setting run\.stpes\. Did you mean run\.steps\?"),
        ("run.seed=1", r"Did you mean seed\?"),
        ("lr=0.1", r"Did you mean optimizer\.lr\?"),
        ("algorithm.epochs=3", r"no setting algorithm\.epochs"),
        ("algorithm.name=dnq", r"no algorithm dnq\. Did you mean dqn\?"),
        ("algorithm.name=json", "no class Config"),
        ("algorithm.gamma=1.5", r"algorithm\.gamma must be a number, at least 0 and at most 1, not '1\.5'"),
        ("optimizer.lr=nan", r"optimizer\.lr must be a number, above 0"),
        ("run.target_return=inf", "must be a number"),
        ("run.steps=1.5", "must be a whole number"),
        ("run.steps=1,000", "must be a whole number"),
        ("run.steps=1e999999999", "must be a whole number"),
        ("actors.envs=null", "must be a whole number"),
        ("learner.bf16=maybe", "must be true or false"),
        ("wandb.mode=off", "must be one of auto, online, offline, disabled, not 'off'"),
        ("model.hidden=[64,0]", "must be a list in brackets, at least 1"),
        ("model.hidden=64,64", "must be a list"),
        ("model.hidden=[64", "broken YAML"),
        ("run.steps", "not key=value"),
        ("algorithm.name=ppo", "which ppo does not have. Start from a preset for ppo"),
        ("env.wrappers.TimeLimit=3", "begin with a dash"),
        ("env.kwargs.mode=None", "ambiguous. Write null for no value"),
        ("env.kwargs=${oc.env:HOME}", "must be a mapping"),
        ("run=5", "run is a section"),
        ("env.kwargs..=1", r"env\.kwargs has no keys inside it"),
    ],
)
def test_a_bad_override_is_named(word, message):
    with pytest.raises(BadInput, match=message):
        load_config("dqn-cartpole", [word])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run:\n\tsteps: 5\n", "line 2: broken YAML.*not tabs"),
        ("run: [1\nseed: 2\n", "line 2: broken YAML"),
        ("seed: 1\nrun:\n  stesp: 5\n", r"line 3: There is no setting run\.stesp"),
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("base: dqn-cartpol\n", r"no preset dqn-cartpol\. Did you mean dqn-cartpole\?"),
        ("", "must hold `key: value` lines"),
        ("name: caf\xe9".encode("latin-1"), "not UTF-8"),
        ("env: {kwargs: {a: !!python/object/apply:os.getcwd []}}", "broken YAML"),
        ("a: &a [1]\nb: *a\n", "alias"),
        pytest.param("a: " + "[" * 100_000, "deeper than 20", id="deep"),
        pytest.param(f"? env.kwargs{'.a' * 5000}\n: 1", "deeper than 20", id="dotted"),
        pytest.param(f"env.kwargs{'.a' * 10}: {'[' * 10}{']' * 10}", "deeper than 20", id="dotted and deep"),
        pytest.param(f"env.kwargs.a: [{'1,' * 9900}]", "would save it, has more than 10,000", id="long once saved"),
        pytest.param("#" * 1_000_001, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_named(load, content, message):
    with pytest.raises(BadInput, match=message):
        load(content)


@settings(max_examples=30)
@given(st.text("${}\\:#a1e.[]'\" \né?-", min_size=1) | st.sampled_from(["${oc.env:HOME}", "off", "010", "1e3", "???"]))
def test_text_stays_text_through_overrides_and_the_saved_config(tmp_path_factory, text):
    config = load_config("dqn-cartpole", [f"wandb.group={text}"])
    assert config.wandb.group == text
    config.env.kwargs = {"note": text, "notes": [text]}
    path = tmp_path_factory.getbasetemp() / "config.yaml"
    path.write_text(to_yaml(config), encoding="utf-8")
    assert load_config(path) == config


def test_python_values_work_as_overrides():
    config = load_config("ppo-cartpole", {"run.dir": Path("a b"), "seed": np.int64(3), "model": {"hidden": (8,)}})
    assert (config.run.dir, config.seed, config.model.hidden) == ("a b", 3, [8])


def test_another_environment_drops_the_presets_target_and_factory():
    assert load_config("dqn-cartpole", ["env.id=Acrobot-v1"]).run.target_return is None
    assert load_config("dqn-cartpole", ["env.id=CartPole-v1"]).run.target_return == 500
    assert load_config("dqn-cartpole", ["run.target_return=-90", "env.id=Acrobot-v1"]).run.target_return == -90
    assert load_config("r2d2-memory", ["env.id=Acrobot-v1"]).env.factory is None


def test_another_environment_keeps_the_users_own_settings(load):
    own = "base: dqn-cartpole\nenv: {kwargs: {price: 9}}\neval: {objective: info/cost}"
    config = load(own, "env.factory=sim:V2")
    assert (config.env.id, config.env.kwargs, config.eval.objective) == (None, {"price": 9}, "info/cost")
    assert config.run.target_return is None


def test_a_saved_config_does_not_count_its_presets_settings_as_the_users(tmp_path):
    (tmp_path / "saved.yaml").write_text(to_yaml(load_config("ppo", ["replay.capacity=777"])))
    request = Request.read(tmp_path / "saved.yaml", ["learner.bf16=true"])
    assert set(request.chosen(request.config())) == {"name", "replay.capacity", "learner.bf16"}


@pytest.mark.parametrize("name", presets())
def test_a_printed_preset_loads_to_the_same_config(name, load):
    assert dataclasses.asdict(load(to_yaml(load_config(name)))) == dataclasses.asdict(load_config(name))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_is_documented(algorithm):
    assert [key.name for key in keys(defaults(algorithm)) if not key.setting.doc] == []


def test_the_reference_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs" / "configuration.md"
    assert page.read_text(encoding="utf-8") == reference(), "run `make docs`"


def test_a_colour_on_the_command_line_is_no_comment():
    assert load_config("dqn", ["env.kwargs.colour=#fff"]).env.kwargs == {"colour": "#fff"}


def test_a_time_of_day_is_text(load):
    assert load("env: {kwargs: {opens: 12:30, lap: 1:02.5}}").env.kwargs == {"opens": "12:30", "lap": "1:02.5"}


def test_leading_zeros_and_upper_case_names_change_nothing():
    typed = load_config("ppo-cartpole", ["algorithm.name=PPO", "model.hidden=[064, 64]"])
    assert typed == load_config("ppo-cartpole")


def test_base_among_the_overrides_is_sent_to_the_file():
    with pytest.raises(BadInput, match="only in a YAML file"):
        load_config("iql", ["base=bc"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("BASE: dqn-cartpole", "Did you mean base"),
        ("run:\n  steps:5000\n  seconds: 3", "lack its space"),
        ("env: {kwargs: {a: {b: 1, b: 2}}}", "set twice"),
        ("env: {kwargs: {a: {null: 1}}}", "env.kwargs.a cannot be set"),
        ("env: {kwargs: {a: !!bool x}}", "env.kwargs.a: broken YAML"),
        ("env: {kwargs: {a: !!int ''}}", "env.kwargs.a: broken YAML"),
        ("algorithm: {name: [a]}", r"no algorithm \['a'\]"),
        ("\xa0seed: 1", r"no setting \\xa0seed"),
        pytest.param(f"model: {{hidden: [{'1,' * 400_000}]}}", "more than 10,000 keys and values", id="long"),
    ],
)
def test_a_slip_in_a_file_is_explained(tmp_path, content, message):
    (tmp_path / "slip.yaml").write_text(content, encoding="utf-8")
    with pytest.raises(BadInput, match=message):
        load_config(tmp_path / "slip.yaml")


def test_a_file_s_settings_hold_for_the_environment_that_is_first_named_after_it(load):
    config = load("base: ppo\nenv: {kwargs: {g: 3}}\nrun: {target_return: -200}", "env.id=Pendulum-v1")
    assert (config.env.kwargs, config.run.target_return) == ({"g": 3}, -200)


@pytest.mark.parametrize("key", ["seed", "env.kwargs.size", "optimizer.lr"])
@pytest.mark.parametrize("number", ["0x" + "f" * 5000, "9" * 5000], ids=["hexadecimal", "decimal"])
def test_a_huge_number_is_refused(tmp_path, key, number):
    (tmp_path / "big.yaml").write_text(f"base: ppo\n{key}: {number}")
    for source, words in ((tmp_path / "big.yaml", []), ("ppo", [f"{key}={number}"])):
        with pytest.raises(BadInput):
            to_yaml(load_config(source, words))


@pytest.mark.parametrize(
    "overrides", [{"seed": 16**5000}, [f"env.kwargs.a=!!int '0x{'f' * 5000}'"]], ids=["from Python", "tagged"]
)
def test_so_is_one_from_python_or_with_a_tag(overrides):
    with pytest.raises(BadInput, match="digits"):
        load_config("dqn", overrides)


@pytest.mark.parametrize("overrides", ["CartPole-v1", object(), {"env.factory": object()}])
def test_an_environment_in_place_of_settings_or_of_a_factory_is_told_what_to_give(overrides):
    with pytest.raises(BadInput, match=r"env\.factory"):
        load_config("ppo", overrides)
