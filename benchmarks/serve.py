"""How many of `dqn-atari`'s batches a replay actor serves each second, to a learner that only copies them."""

import time

import numpy as np
import ray
import torch

from actors.chunks import Chunk, made_up_rows
from actors.remote import Replay
from actors.replay.store import Standing
from actors.tensors import to_device
from service import cluster
from service.config.load import load_config
from service.plan import Plan, plan_run
from service.task import inspect_task

SETTINGS = "actors.count=1 replay.capacity=50_000 replay.warmup=1 replay.samples_per_insert=1000 learner.batch_size=512"


def filled(plan: Plan) -> ray.actor.ActorHandle:
    table, exchange = plan.learner.experience, ray.remote(Replay).remote()
    rows = made_up_rows(plan.learner.make_policy(), table.chunk, table.width, np.random.default_rng(0))
    ray.get(exchange.open.remote(plan.make_store(), 0, None))
    ray.get(exchange.serve.remote(Standing()))
    for _ in range(table.depth // table.chunk):
        ray.get(exchange.pour.remote(Chunk(0, 0, table.chunk * table.width, rows)))
    return exchange


def batches_per_second(exchange: ray.actor.ActorHandle, seconds: float = 5) -> float:
    """Asks one ahead, as the learner does."""
    batches, began, asked = 0, time.monotonic(), exchange.next_delivery.remote()
    while time.monotonic() < began + seconds:
        delivery, asked = ray.get(asked), exchange.next_delivery.remote()
        to_device(delivery.batches, "cpu")
        batches += delivery.updates
    return batches / (time.monotonic() - began)


if __name__ == "__main__":
    torch.set_num_threads(1)
    config, machine = load_config("dqn-atari", SETTINGS.split()), cluster.machine()
    with cluster.embedded(machine):
        exchange = filled(plan_run(config, inspect_task(config), machine))
        print(*(f"{batches_per_second(exchange):.0f}" for _ in range(4)), "batches/s")
