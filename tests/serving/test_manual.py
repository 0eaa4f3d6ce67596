"""The pages on serving and on external simulators, block by block, but on a free port and with small budgets."""

import json
import re
import shlex
import signal
import socket

import pytest

import stampede
from tests.end_to_end.commands import LOCAL, QUIET, ROOT, STAMPEDE, Commands
from tests.harness import train_briefly


def blocks_of(page):
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = (ROOT / "docs" / page).read_text().replace("8000", str(free.getsockname()[1]))
    return [code for _, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)]


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.delenv("STAMPEDE_TOKEN", raising=False)
    return Commands(tmp_path)


def test_serving(commands):
    train_briefly(
        commands.folder / "runs" / "first", "ppo", None, env__id="Acrobot-v1", eval__max_steps=20, run__steps=100
    )
    serve, play, curl, shown, change = blocks_of("serving.md")
    server, names = commands.start([*STAMPEDE, *shlex.split(serve)[1:]]), {}
    try:
        exec(play + change, names)
        answers = [json.loads(commands.run(shlex.split(line), no_proxy="*")) for line in curl.splitlines()]
    finally:
        server.send_signal(signal.SIGINT)
    assert names["episode"].steps > 50 and "Serving version" in commands.finish(server)
    assert answers[1].keys() == json.loads(shown).keys() and round(answers[1]["probability"], 3) in (0.933, 0.033)
    assert answers[::2] + answers[3:] == [{"episode": "one"}, {"step": 0}, {"steps": 1}]


def test_simulators_that_call_the_run(commands, capsys):
    spaces, train, play = blocks_of("external.md")
    (commands.folder / "balance.py").write_text(spaces)
    small = [LOCAL, QUIET, "run.steps=300", "actors.envs=4", "learner.batch_size=64", "eval.episodes=2"]
    trainer = commands.start([*STAMPEDE, *shlex.split(train)[1:], *small])
    try:
        exec(play, {})
    except BaseException:
        trainer.kill()
        raise
    assert "Finished (run.steps)" in commands.finish(trainer) and capsys.readouterr().out == "The run has ended.\n"
    assert stampede.load_policy(commands.folder / "runs" / "balance").act([0, 0, 0, 0]) in (0, 1)
