"""Rare forms of tables that the last release read. A run that learnt from one must find the same steps in it."""

import pytest
from gymnasium import spaces

from stampede.envs.spaces.columns import Columns
from stampede.envs.spec import Spec
from stampede.service.legacy.versions import DatasetV2
from tests.datasets.reading import read

COLUMNS = {"episode": ["id"], "time": "t", "observations": ["x"], "action": ["a"], "reward": "r"}


def steps_of(folder, text, names=None):
    """Each step's observation and reward. `names` are the categories that the release found."""
    (folder / "logs.csv").write_text(text, encoding="utf-8")
    columns = Columns(["x"], ["a"], {"x": names} if names else {})
    trained = Spec(columns.space, spaces.Discrete(1), columns=columns)
    rows = read(folder / "logs.csv", COLUMNS, trained, DatasetV2, endings="terminated")[1]
    return rows["observation.categories" if names else "observation"].ravel().tolist(), rows["reward"].tolist()


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("23-12", "24-01"), ("2024-01-30T09+02", "2024-01-30T08Z"), ("1/30/2024 8:5", "1/30/2024 8:15:2")],
)
def test_times(tmp_path, earlier, later):
    assert steps_of(tmp_path, f"id,t,x,a,r\n1,{later},0,0,2\n1,{earlier},0,0,1\n")[1] == [1, 2]


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("__HIVE_DEFAULT_PARTITION__", "__HIVE_DEFAULT_PARTITION__"),
        ('"big" box', "big box"),
        (' "sun"', '"sun"'),
        ("\ufeff", "\ufeff"),
        ("08:00:00", "08:00:00.000"),  # as the release spelt a Parquet time
    ],
)
def test_names(tmp_path, cell, name):
    assert steps_of(tmp_path, f"id,t,x,a,r\n1,1,other,0,0\n1,2,{cell},0,0\n", ["other", name])[0] == [0, 1]


def test_an_episode_s_name_with_a_wide_space_after_it(tmp_path):
    assert steps_of(tmp_path, "id,t,x,a,r\na,2,0,0,2\na\u2003,1,0,0,1\n")[1] == [1, 2]


def test_an_exponent_after_three_decimals_and_the_largest_float32(tmp_path):
    assert steps_of(tmp_path, "id;t;x;a;r\n1;1;1.234e5;0;0\n1;2;3.402e38;0;0\n")[0] == [1.234e5, 3.402e38]


def test_a_header_with_more_semicolons_than_commas(tmp_path):
    assert steps_of(tmp_path, "id,t,x,a,r,b;c;d;e;f;g;h\n1,1,5,0,3,note\n") == ([5], [3])
