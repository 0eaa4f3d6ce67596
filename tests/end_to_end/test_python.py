"""Training from a notebook, from a process that is on Ray already, and from a trial of Ray Tune."""

import json
import sys
import time

import pytest
from jupyter_client.manager import start_new_kernel

from tests.end_to_end.commands import needs_ray_start

OWN_CODE = """
import gymnasium, stampede, torch

class Corridor(gymnasium.Env):
    observation_space, action_space, pay = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2), 1

    def set_pay(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [0], {}

    def step(self, action):
        self.time += 1
        return [self.time], float(action), False, self.time == 5, {"pay": self.pay}

class Encoder(torch.nn.Identity):
    pass

class Raise(stampede.Callback):
    def on_metrics(self, run, row):
        if row.get("train/info/pay") == 1:
            run.call_envs("set_pay", 2)
        elif row.get("train/info/pay") == 2:
            run.stop("raised")

settings = {"env.factory": Corridor, "model.encoder": Encoder, "run.steps": None, "run.log_seconds": 0.1}
settings |= {"eval.episodes": 2, "wandb.mode": "disabled", "actors.count": 1}
"""


class Notebook:
    def __init__(self, commands):
        self.kernel, self.client = start_new_kernel(cwd=commands.folder, env=commands.environment)

    def run(self, code, interrupt_at=None):
        """The cell's text, and what its progress bar showed."""
        text, bars, deadline = "", [], time.monotonic() + 200
        self.client.execute(code)
        while True:
            message = self.client.get_iopub_msg(timeout=deadline - time.monotonic())
            content = message["content"]
            assert message["msg_type"] != "error", "\n".join(content["traceback"])
            text += content.get("text", "")
            if "data" in content:
                bars.append((message["msg_type"], content["data"]["text/html"]))
                if interrupt_at and interrupt_at in bars[-1][1]:
                    interrupt_at = self.kernel.interrupt_kernel()
            if content.get("execution_state") == "idle" and message["parent_header"]["msg_type"] == "execute_request":
                return text, bars


@pytest.fixture
def notebook(commands):
    notebook = Notebook(commands)
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel()


@pytest.mark.thorough
@pytest.mark.parametrize("again", ["local", "ray"])
def test_a_notebook_trains_its_own_class_with_a_bar_is_interrupted_and_trains_again(notebook, again):
    notebook.run(OWN_CODE)
    text, bars = notebook.run(
        "first = stampede.train('ppo', settings); print(first.interrupted)", interrupt_at="train "
    )
    assert text.endswith("True\n") and "give env.factory again" in text and "\x1b" not in text
    assert [kind for kind, _ in bars[:2]] == ["display_data", "update_display_data"][: len(bars)]
    assert bars[-1][1].startswith("<progress")

    resume = f"stampede.resume(first.run_dir, {{'run.backend': '{again}'}}, callbacks=[Raise()])"
    text, _ = notebook.run(f"second = {resume}; print(second.reason, second.interrupted)")
    assert "It goes on from the checkpoint" in text and text.endswith("raised False\n")


ON_RAY = """
import json, ray
ray.init()
free, reasons = ray.available_resources()["CPU"], []
for _ in range(2):
    reasons.append(stampede.train("ppo", settings, [Raise()]).reason)
print(json.dumps([reasons, ray.available_resources()["CPU"] == free, ray.get(ray.put("still connected"))]))
"""
IN_TUNE = """
import json, os
from ray import tune

def trial(config):
    tune.report({"reason": stampede.train("ppo", settings | config, [Raise()]).reason})

space, place = {"seed": tune.grid_search([0, 1])}, tune.RunConfig(storage_path=os.getcwd(), verbose=0)
print(json.dumps([each.metrics["reason"] for each in tune.Tuner(trial, param_space=space, run_config=place).fit()]))
"""


@needs_ray_start
@pytest.mark.thorough
def test_a_process_on_ray_trains_there_twice_and_keeps_its_connection_and_its_cpus(commands, ray_head):
    output = commands.run([sys.executable, "-c", OWN_CODE + ON_RAY], **ray_head)
    assert json.loads(output.splitlines()[-1]) == [["raised"] * 2, True, "still connected"]


@needs_ray_start
@pytest.mark.thorough
def test_trials_of_tune_train_on_ray_although_they_hold_every_cpu(commands, ray_head):
    output = commands.run([sys.executable, "-c", OWN_CODE + IN_TUNE], **ray_head)
    assert '["raised", "raised"]' in output
