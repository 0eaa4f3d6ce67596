"""A batch of environments for the rollout loop on the host, which evaluates and records."""

import numpy as np
import torch

from stampede.arrays import Array, Arrays
from stampede.envs.batched.base import BatchedEnv
from stampede.envs.batched.observed import Reader
from stampede.envs.calls import EnvCall
from stampede.envs.info import Measures, mean_measures, measures_at
from stampede.envs.spec import Spec
from stampede.envs.steppers import TimeStep
from stampede.tensors import select, to_host


class BatchStepper:
    """Plays one episode in each environment after each reset. Most batches cannot hold an environment back for a
    step, so one whose episode has ended stays `absent`.
    """

    def __init__(self, env: BatchedEnv, spec: Spec, count: int, device: torch.device) -> None:
        self._env, self._device, self._agents = env, device, spec.agents
        self._reader = Reader(spec, count * spec.agents, device, env.gives_blanks)
        self.absent = np.zeros(count * spec.agents, bool)

    @torch.no_grad()
    def reset(self, seed: int, first: int = 0) -> Arrays:
        self.absent = np.zeros_like(self.absent)
        observed = self._reader.observed(self._env.reset(seed + first))
        self._shown = {key: value.clone() for key, value in observed.items()}
        return to_host(self._reader.with_team(self._shown))

    @torch.no_grad()
    def step(self, commands: Array) -> TimeStep:
        step = self._env.step(torch.tensor(commands, device=self._device))
        stepped, playing = self._reader.stepped(step), torch.tensor(~self.absent, device=self._device)
        restarted = (stepped["terminated"] | stepped["truncated"]) & self._env.same_step
        final, _ = self._reader.final(stepped, self._shown)
        for key, before in self._shown.items():
            self._shown[key] = select(playing, select(restarted, final[key], stepped[key]), before)
        outcome = to_host({key: stepped[key] for key in ("reward", "score", "terminated", "truncated")})
        reward, score = (np.where(self.absent, 0.0, outcome[key].astype(float)) for key in ("reward", "score"))
        terminated, truncated = outcome["terminated"] & ~self.absent, outcome["truncated"] & ~self.absent
        self.absent = self.absent | terminated | truncated
        self._info = step.last_info
        return TimeStep(to_host(self._reader.with_team(self._shown)), reward, terminated, truncated, score=score)

    def measures(self, env: int) -> Measures:
        lanes = range(env * self._agents, (env + 1) * self._agents)
        return mean_measures(measures_at(self._info, len(self.absent), lane) for lane in lanes)

    def call(self, call: EnvCall) -> None:
        call.apply(self._env.env)

    @property
    def first_env(self) -> object:
        return self._env.env

    def render(self) -> None:
        return None

    def close(self) -> None:
        self._env.close()
