"""Secrets and escape codes stay out of what is shown and handed on."""

import pytest

from stampede import redaction
from stampede.errors import BadInput
from stampede.redaction import printable, redacted
from stampede.service.config.load import load_config


@pytest.fixture(autouse=True)
def forgetting():
    redaction._known.clear()
    yield
    redaction._known.clear()


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("password", "abc", "***"),
        ("dbPassword2", 123456, "***"),
        ("hf_token", "made-up-text", "***"),
        ("aws_secret_access_key", "made-up-text", "***"),
        ("openai_key", "made-up-123", "***"),
        ("headers", {"X-Api-Key": "made-up", "Accept": "text/csv"}, {"X-Api-Key": "***", "Accept": "text/csv"}),
        ("auth", ["me", "made-up-text"], ["me", "***"]),
        ("credentials", {"value": "made-up-text"}, {"value": "***"}),
        ("url", "postgres://me:p@ss/w0rd@db:5432/x", "postgres://me:***@db:5432/x"),
        ("url", "redis://:abc@db", "redis://:***@db"),
        ("url", "https://madeup0123456789abc@host/x", "https://***@host/x"),
        ("url", "https://host/x?page=2&access_token=made-up&n=1", "https://host/x?page=2&access_token=***&n=1"),
        ("dsn", "Server=db;Uid=me;Pwd={a;b c};Port=1", "Server=db;Uid=me;Pwd={***};Port=1"),
        ("dsn", "host=db password='a b' user=me", "host=db password='***' user=me"),
        ("dsn", "me:made-up@tcp(db:3306)/x", "me:***@tcp(db:3306)/x"),
        ("command", "sim --fast --password made-up", "sim --fast --password ***"),
        ("args", ["--fast", "--token", "made-up", "level"], ["--fast", "--token", "***", "level"]),
        ("variables", [{"name": "DB_PASSWORD", "value": "abc"}], [{"name": "DB_PASSWORD", "value": "***"}]),
        ("headers", ["Authorization: Basic bWFkZQ==", "X-Api-Key: a"], ["Authorization: Basic ***", "X-Api-Key: ***"]),
        ("db_pass", 123456, "***"),
        ("server", "me:made-up@10.0.0.1:21", "me:***@10.0.0.1:21"),
        ("notify", "https://hooks.slack.com/services/T0/B0/made-up", "https://hooks.slack.com/services/***"),
        ("openai", "sk-" + "made-up" * 3, "***"),
        ("pem", "-----BEGIN PRIVATE KEY-----\nbWFk\nZQ==\n-----END", "-----BEGIN PRIVATE KEY-----\n***-----END"),
        ("body", '{"token": "made-up-text"}', '{"token": "***"}'),
    ],
)
def test_a_secret_is_found_by_its_name_or_its_surroundings(name, value, shown):
    assert redacted({"env": {"kwargs": {name: value}}}) == {"env": {"kwargs": {name: shown}}}
    assert redacted({name: shown}) == {name: shown}


def test_other_settings_stay_as_they_are():
    settings = {"token": "X", "secret": 7, "max_tokens": 100, "reward_key": "profit", "has_password": True}
    settings |= {"url": "http://host:80/a@b", "tokenizer": "bert-base", "passengers": "commuters", "pwd": None}
    settings |= {"obs_key": "camera0", "factory": "__main__:make@abcd0123", "model": "team/net@main"}
    assert redacted(settings) == settings


def test_a_configs_secret_is_hidden_in_any_later_message():
    load_config("ppo-cartpole", ["env.kwargs.password=test", "env.kwargs.url=db://me:made%20up@db"])
    assert str(BadInput("the latest login, test or made up, failed")) == "the latest login, *** or ***, failed"


@pytest.mark.parametrize("password", ["*made-up", "!made-up"])
def test_a_password_that_yaml_cannot_read_is_not_quoted(password):
    with pytest.raises(BadInput, match=r"env\.kwargs\.password") as refusal:
        load_config("ppo-cartpole", [f"env.kwargs.password={password}"])
    assert "made-up" not in str(refusal.value)


def test_control_characters_are_spelt_out():
    assert printable("é\x1b[2J\x9b\r\u202e\tb\n") == "é\\x1b[2J\\x9b\\r\\u202e\tb\n"
    assert "\x1b" not in str(BadInput("the cell \x1b[2J"))
