import io
import logging
import pickle
import subprocess
import sys

from stampede.log_relay import detach_logs
from stampede.service.terminal import without_repeats
from tests.harness import train_briefly

log = logging.getLogger("stampede.test")


def test_a_warning_or_a_topic_is_printed_once_in_each_run(capsys):
    for _ in range(2):
        with without_repeats():
            for number in range(3):
                log.warning("the same")
                log.warning("actor %d", number, extra={"topic": "bounds"})
                log.info("news")
        assert capsys.readouterr().out == "Warning: the same\nWarning: actor 0\nnews\nnews\nnews\n"


def test_neither_the_terminal_nor_a_capturing_handler_sees_secrets_or_escape_codes(capsys, caplog):
    log.info("%s \x1b[2J", "postgres://me:made-up-1@host")
    assert [capsys.readouterr().out] == ["postgres://me:***@host \\x1b[2J\n"] == [f"{m}\n" for m in caplog.messages]


def test_a_program_that_prints_log_records_itself_gets_each_once(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    log.warning("careful")
    assert tuple(capsys.readouterr()) == ("", "careful\n")


def test_the_logger_s_level_silences_a_run(tmp_path, capsys, caplog):
    with caplog.at_level(logging.ERROR, "stampede"):
        train_briefly(tmp_path, run__steps=200, optimizer__lr=0.1, eval__episodes=0)
    assert capsys.readouterr().out == ""


def test_records_travel_with_the_answer_of_another_process(capsys):
    script = """
import logging, pickle, sys, stampede.service
from stampede.log_relay import attach_logs, hold_logs
hold_logs()
logging.getLogger("stampede.actors").warning("%s is odd", (lambda: 0).__name__, extra={"topic": "odd"})
logging.getLogger("stampede.actors").info("said again", extra={"topic": "odd"})
pickle.dump([attach_logs(1), attach_logs(2)], sys.stdout.buffer)
"""
    first, second = pickle.loads(subprocess.check_output([sys.executable, "-c", script]))
    with without_repeats():
        assert (detach_logs(first), second) == (1, 2)
    assert capsys.readouterr().out == "Warning: <lambda> is odd\n"


def test_a_full_disk_under_the_output_ends_nothing(monkeypatch):
    attempts = []

    class Full(io.StringIO):
        def write(self, text):
            attempts.append(text)
            raise OSError("No space left on device")

    monkeypatch.setattr("sys.stdout", Full())
    log.info("a line")
    assert attempts == ["a line\n"]
