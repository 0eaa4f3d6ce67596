"""A trained policy at work: the best action or a drawn one, with its probability and the value of the observation."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import AGENT
from stampede.errors import BadInput
from stampede.networks.actions import ActionDecoder
from stampede.networks.distributions import Categorical
from stampede.networks.per_agent import own
from stampede.policies.base import Policy
from stampede.policies.one_agent import OneAgent
from stampede.tensors import Tensors, to_device

MEMORY = "memory"


class Decider(nn.Module):
    """Plays the best action, but a uniform one in the share `explore` of its decisions. With `sample` it draws from the
    policy's own distribution instead. All chance comes from the noise that it is given, so that it can be exported.

    `as_returns` turn the policy's own values, and the steps that they are of, into the units of the rewards. There is
    one for all agents, or one for each.
    """

    def __init__(
        self,
        policy: Policy,
        explore: float = 0.0,
        sample: bool = False,
        as_returns: Sequence[Callable[[Tensor, Tensor], Tensor]] = (),
    ) -> None:
        super().__init__()
        if not 0 <= explore <= 1:
            raise BadInput(f"explore is the share of random actions, from 0 to 1, not {explore}.")
        if explore and sample:
            raise BadInput("explore and sample are two ways to draw actions. Choose one.")
        if sample and not policy.draw_size:
            raise BadInput("This policy has no distribution of its own to sample from. Use explore.")
        self.policy, self.sample, self.as_returns = policy.eval(), sample, as_returns if policy.has_value else ()
        self.random = RandomActions(policy.spec.action_tree, explore) if explore else None
        self.noise_size = self.random.noise_size if self.random else policy.draw_size * sample

    def of_agent(self, name: str) -> "Decider":
        """The same for one agent of a team with unequal spaces, in that agent's own spaces."""
        agent = OneAgent(self.policy, name)
        as_returns = [self.as_returns[agent.index]] if len(self.as_returns) > 1 else self.as_returns
        return Decider(agent, self.random.share if self.random else 0, self.sample, as_returns)

    def forward(self, obs: Tensors, memory: Tensor | None, noise: Tensor, with_value: bool = False) -> Tensors:
        """`noise` [B, noise_size] is standard normal. Gives the `command` and its `log_probability`, the `best`
        command, and any `memory` and `value`.
        """
        policy = self.policy
        if self.sample:
            action, log_prob, next_memory = policy.draw(obs, memory, noise)
        else:
            (action, next_memory), log_prob = policy.mode(obs, memory), noise.new_zeros(noise.shape[0])
        command = policy.command(action)
        best = policy.command(policy.mode(obs, memory)[0]) if self.sample else command
        if self.random:
            command, log_prob = self.random(command, policy.spec.allowed(obs), noise)
        decided = {"command": command, "best": best, "log_probability": log_prob}
        if with_value and self.as_returns:
            value = policy.state_value(obs, memory)
            values = torch.stack([as_return(value, obs["step"]) for as_return in self.as_returns], -1)
            decided["value"] = (own(values[..., None], obs[AGENT]) if len(self.as_returns) > 1 else values)[..., 0]
        return decided if next_memory is None else decided | {MEMORY: next_memory}

    def decide(self, obs: Arrays, rng: np.random.Generator, with_value: bool = False) -> Arrays:
        """The same for numpy's arrays on the CPU. `obs` also has any `memory`."""
        return self.decide_with(obs, self.noise(len(obs["step"]), rng), with_value)

    def noise(self, rows: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((rows, self.noise_size), np.float32)

    @torch.inference_mode()
    def decide_with(self, obs: Arrays, noise: Array, with_value: bool) -> Arrays:
        tensors = to_device(obs, "cpu")
        decided = self.forward(tensors, tensors.pop(MEMORY, None), torch.from_numpy(noise), with_value)
        return {key: values.numpy() for key, values in decided.items()}


class RandomActions(nn.Module):
    """Replaces a `share` of commands by ones that are uniform among those allowed."""

    def __init__(self, tree: ActionTree, share: float) -> None:
        super().__init__()
        self.share, self.widths = share, [1, sum(tree.choices), tree.amounts]
        self.noise_size, self.decoder = sum(self.widths), ActionDecoder(tree)
        self.choices = Categorical(tree.choices) if tree.choices else None
        reach = tree.reach
        self.reach = nn.Buffer(torch.tensor(reach / np.where(tree.radius > 0, tree.radius, 1), dtype=torch.float32))
        self.log_volume = float(np.log(2 * reach[reach > 0]).sum())
        self.countable = not (tree.radius * ~tree.integer).any()  # or else a random command never equals the best

    def forward(self, best: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The commands and their log-probabilities. That of a random command with real amounts is a density."""
        chance, for_choices, for_amounts = noise.split(self.widths, -1)
        encoded = self.reach * (for_amounts / math.sqrt(2)).erf()
        log_uniform = torch.full_like(chance[:, 0], math.log(self.share) - self.log_volume)
        if self.choices:
            indices = self.choices.best(for_choices, mask)
            log_uniform = log_uniform + self.choices.log_prob(torch.zeros_like(for_choices), mask, indices)
            encoded = torch.cat([indices.float(), encoded], -1) if self.widths[2] else indices
        explores = (chance / math.sqrt(2)).erf() >= 1 - 2 * self.share
        flat = best.reshape(best.shape[0], -1)
        command = torch.where(explores, self.decoder(encoded).reshape(flat.shape).to(flat.dtype), flat)
        of_best = 1 - self.share + (log_uniform.exp() if self.countable else torch.zeros_like(log_uniform))
        is_best = (command == flat).all(-1) if self.countable else ~explores[:, 0]
        return command.reshape(best.shape), torch.where(is_best, of_best.log(), log_uniform)
