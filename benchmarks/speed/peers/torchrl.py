"""TorchRL's losses and replay, with the policy and the update compiled and in CUDA graphs as in its own examples.

The environments are stepped directly, which is faster than through its wrappers and collectors. As in those
examples, batches are drawn outside the graph. Replay is uniform, and so less work: its prioritized sampler is an
extension that loads under one version of torch only.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    CudaGraphModule,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl import data, modules, objectives
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarks.speed.meter import Meter, assignment
from benchmarks.speed.peers.envs import vector
from benchmarks.speed.workloads import Workload

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


def fast(function: Callable) -> Callable:
    return CudaGraphModule(torch.compile(function), warmup=5) if GPU else function


def updater(
    loss: objectives.LossModule, after: Callable[[], None] = lambda: None, lr: float = 3e-4, max_norm: float = 0
) -> Callable:
    """One optimizer for the sum of the losses."""
    optimizer = torch.optim.Adam(loss.parameters(), torch.tensor(lr, device=DEVICE), capturable=GPU)

    def update(batch: TensorDict) -> torch.Tensor:
        total = sum(value for key, value in loss(batch).items() if key.startswith("loss"))
        optimizer.zero_grad(set_to_none=True)
        total.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
        optimizer.step()
        after()
        return total.detach()

    return fast(update)


class Pixels(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(*sizes) for sizes in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]]
        self.layers = nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())), nn.Flatten())
        self.layers.extend([nn.Linear(3136, 512), nn.ReLU()])

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU, cache_enabled=False):
            features = self.layers(frames.flatten(0, -4).contiguous(memory_format=torch.channels_last) / 255)
        return features.float().unflatten(0, frames.shape[:-3])


def body(workload: Workload, envs: VectorEnv, activation: type[nn.Module]) -> nn.Module:
    *inner, last = workload.hidden
    inputs = envs.single_observation_space.shape[0]
    return Pixels() if workload.pixels else modules.MLP(inputs, last, None, inner, activation, activate_last_layer=True)


def play(envs: VectorEnv, policy: Callable, meter: Meter) -> Iterator[TensorDict]:
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array.astype(np.float32) if array.dtype == float else array).to(DEVICE, copy=True)

    act = fast(lambda observation: policy(TensorDict(observation=observation, batch_size=envs.num_envs)).to_dict())
    seen, returns = tensor(envs.reset()[0]), np.zeros(envs.num_envs)
    while True:
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            step = TensorDict(act(seen), envs.num_envs).select("action", "action_log_prob", strict=False).clone()
        observation, reward, terminated, truncated, _ = envs.step(step["action"].cpu().numpy())
        done, returns = terminated | truncated, returns + reward
        meter.note(returns[done])
        returns[done] = 0
        outcome = {"reward": reward.astype(np.float32), "terminated": terminated, "done": done}
        step["observation"], seen = seen, tensor(observation)
        step["next"] = {"observation": seen} | {key: tensor(value)[:, None] for key, value in outcome.items()}
        yield step


def dqn(workload: Workload, meter: Meter) -> None:
    envs = vector(workload)
    spec = data.Categorical(int(envs.single_action_space.n), device=DEVICE)
    network = nn.Sequential(body(workload, envs, nn.ReLU), nn.Linear(workload.hidden[-1], spec.n)).to(DEVICE)
    actor = modules.QValueActor(network, spec=spec)
    loss = objectives.DQNLoss(actor, double_dqn=True)
    loss.make_value_estimator(gamma=0.99)
    update = updater(loss, objectives.SoftUpdate(loss, tau=0.02).step)
    replay = data.ReplayBuffer(storage=data.LazyTensorStorage(100_000, device=DEVICE))

    def policy(step: TensorDict) -> TensorDict:
        greedy = actor(step)["action"]
        explores = torch.rand(greedy.shape, device=DEVICE) < 0.05
        return step.set("action", torch.where(explores, torch.randint_like(greedy, spec.n), greedy))

    steps = updates = 0
    for step in play(envs, policy, meter):
        replay.extend(step)
        steps += envs.num_envs
        while updates < (steps - 1000) * workload.samples_per_step / workload.batch_size:
            update(replay.sample(workload.batch_size))
            updates += 1
        meter.count(steps, updates)


def ppo(workload: Workload, meter: Meter) -> None:
    envs, width = vector(workload), workload.hidden[-1]
    space, torso = envs.single_action_space, TensorDictModule(body(workload, envs, nn.Tanh), "observation", "hidden")
    if workload.pixels:
        head, keys, kind = nn.Linear(width, space.n), ["logits"], torch.distributions.Categorical
    else:
        head = nn.Sequential(nn.Linear(width, space.shape[0]), AddStateIndependentNormalScale(space.shape[0]))
        keys, kind = ["loc", "scale"], modules.IndependentNormal
    network = TensorDictSequential(torso, TensorDictModule(head, ["hidden"], keys))
    actor = modules.ProbabilisticActor(network, keys, distribution_class=kind, return_log_prob=True).to(DEVICE)
    if workload.pixels:  # in the loss, the critic reads the features that the actor has just computed
        critic = modules.ValueOperator(nn.Linear(width, 1), ["hidden"]).to(DEVICE)
        value = TensorDictSequential(torso, critic)
    else:
        critic = value = modules.ValueOperator(nn.Sequential(body(workload, envs, nn.Tanh), nn.Linear(width, 1)))
    estimate = objectives.value.GAE(
        gamma=0.99, lmbda=0.95, value_network=value.to(DEVICE), shifted=True, vectorized=False
    )
    update = updater(objectives.ClipPPOLoss(actor, critic, normalize_advantage=True, functional=False))

    played, steps, updates = play(envs, actor, meter), 0, 0
    while True:
        with torch.no_grad():
            rollout = estimate(torch.stack([*itertools.islice(played, 32)], 1))
        rollout = rollout.select("observation", "action", "action_log_prob", "advantage", "value_target").flatten()
        for _ in range(int(workload.samples_per_step)):
            for rows in torch.randperm(len(rollout), device=DEVICE).view(-1, workload.batch_size):
                update(rollout[rows])
                updates += 1
        meter.count(steps := steps + len(rollout), updates)


def cql(workload: Workload, meter: Meter, path: str) -> None:
    logged = {key: torch.tensor(array, device=DEVICE) for key, array in np.load(path).items()}
    ends = logged["terminals"][:, None]
    after = {"observation": logged["next_observations"], "reward": logged["rewards"][:, None]}
    after |= {"done": ends, "terminated": ends}
    table = TensorDict(observation=logged["observations"], action=logged["actions"], next=after, batch_size=len(ends))
    inputs, outputs = table["observation"].shape[1], table["action"].shape[1]

    gaussian = nn.Sequential(modules.MLP(inputs, 2 * outputs, None, workload.hidden, nn.ReLU), NormalParamExtractor())
    bound = torch.ones(outputs, device=DEVICE)
    actor = modules.ProbabilisticActor(
        TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=data.Bounded(-bound, bound),
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": -bound, "high": bound, "safe_tanh": False},
    ).to(DEVICE)
    norms = [{"normalized_shape": width, "elementwise_affine": False} for width in workload.hidden]  # as in the preset
    network = modules.MLP(
        inputs + outputs, 1, None, workload.hidden, nn.ReLU, norm_class=nn.LayerNorm, norm_kwargs=norms
    )
    loss = objectives.CQLLoss(actor, modules.ValueOperator(network, ["observation", "action"]).to(DEVICE))
    loss.make_value_estimator(gamma=0.99)
    update = updater(loss, objectives.SoftUpdate(loss, tau=0.005).step)
    for updates in itertools.count(1):
        total = update(table[torch.randint(len(table), [workload.batch_size], device=DEVICE)])
        if updates % 10 == 0:
            total.item()  # so that the host does not run ahead of the GPU
            meter.count(0, updates)


if __name__ == "__main__":
    workload, meter, options = assignment()
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high")
    torch.distributions.Distribution.set_default_validate_args(False)
    torch.backends.cudnn.benchmark = True
    if options.dataset:
        cql(workload, meter, options.dataset)
    {"dqn": dqn, "ppo": ppo}[workload.algorithm](workload, meter)
