"""How many of `dqn-atari`'s batches a replay actor serves each second, to a learner that only copies them."""

import contextlib
import time

import numpy as np
import torch

from benchmarks.result_file import ResultFile, parser_for
from stampede.actors.replay_actor import ReplayActor, Request
from stampede.replay.chunks import dummy_chunk
from stampede.replay.step_budget import StepBudget
from stampede.replay.store import LearnerStatus
from stampede.service.config.load import load_config
from stampede.service.launchers.base import Launcher, Process
from stampede.service.launchers.on_ray import RayBackend
from stampede.service.training.plan import Plan, plan_run
from stampede.service.training.task import inspect_task
from stampede.tensors import to_device

SETTINGS = "actors.count=1 replay.capacity=50_000 replay.warmup=1 replay.samples_per_insert=1000 learner.batch_size=512"


def filled(plan: Plan, launcher: Launcher) -> Process:
    experience, server = plan.learner.experience, launcher.launch_server(ReplayActor, 0)
    sizes = experience.sizes
    chunk = dummy_chunk(plan.learner.make_policy(), sizes.chunk, sizes.width, np.random.default_rng(0))
    server.call(ReplayActor.open, experience.make_store, StepBudget(None, sizes.rows)).result(60)
    server.call(ReplayActor.attach, LearnerStatus()).result(60)
    for _ in range(experience.buffer.depth // sizes.chunk):
        server.call(ReplayActor.next_permit, Request(0, 0, 0), chunk).result(60)
    return server


def batches_per_second(server: Process, seconds: float = 5) -> float:
    """Asks one ahead, as the learner does."""
    batches, began, asked = 0, time.monotonic(), server.call(ReplayActor.next_message)
    while time.monotonic() < began + seconds:
        message, asked = asked.result(60), server.call(ReplayActor.next_message)
        to_device(message.parts[0], "cpu")
        batches += message.updates
    return batches / (time.monotonic() - began)


def main() -> None:
    results = ResultFile(parser_for("serve", __doc__).parse_args())
    torch.set_num_threads(1)
    config = load_config("dqn-atari", SETTINGS.split())
    with contextlib.ExitStack() as stack:
        backend = RayBackend(stack)
        plan = plan_run(config, inspect_task(config), backend.resources)
        server = filled(plan, stack.enter_context(backend.start()))
        results.add({"batches_per_second": [round(batches_per_second(server)) for _ in range(4)]})
