"""Policies that are served in the test's own process, with weights that need no training."""

import contextlib
import http.client
import json
import time
import urllib.parse

import torch

import stampede
from stampede.policies.weights import Weights
from stampede.service.files.lone_policy import files_to_carry
from stampede.service.files.policy_file import PolicyFile
from tests.harness import plan_for


def policy_file(folder, preset="ppo", env="Sampled", kwargs=None, seed=0, rewards=None, **overrides):
    plan = plan_for(preset, env, kwargs, **overrides)
    torch.manual_seed(seed)
    plan.policy.shake_weights()
    for moments in plan.policy.observations.moments:
        moments.variance.fill_(1)
    carried, rewards = files_to_carry(plan.config, plan.source.conversion), {"scale": 2.0} | (rewards or {})
    file = PolicyFile(Weights.of(plan.policy, 1, 1), plan.spec, run_files=carried, rewards=rewards)
    path = folder / f"policy-{len(list(folder.iterdir()))}.safetensors"
    path.write_bytes(file.to_bytes())
    return path


@contextlib.contextmanager
def served(source, **options):
    with (
        stampede.serving(source, port=0, **options) as url,
        contextlib.closing(stampede.Client(url, patience=0)) as client,
    ):
        client.url = url
        yield client


def call(url, path, body=None, method="POST", **headers):
    """The status and the answer, of a request that no client has tidied."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=60)) as connection:
        connection.request(method, path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
