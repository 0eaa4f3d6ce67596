"""A policy that can copy logged actions with several parts.

Each choice depends on the choices before it, and the amounts depend on all of them. Parts that were decided
independently could join the gear of one logged action with the speed of another.
"""

import numpy as np
import torch
from torch import Tensor, nn

from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput
from stampede.networks.actions import ActionFeatures
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import Categorical
from stampede.networks.sets import ActionHead
from stampede.networks.torso import Torso
from stampede.policies.base import Decision, ModelPolicy
from stampede.policies.mixture import Mixture, MixtureHead, mean_and_spread
from stampede.tensors import Tensors


class Choices(nn.Module):
    """What the earlier choices add to the logits of each choice, and what the masks of the later ones add."""

    def __init__(self, spec: Spec, model: ModelConfig, width: int, of_action: ActionFeatures) -> None:
        super().__init__()
        self.order = _order_of(spec)
        self.of_features, self.of_earlier = nn.Linear(width, width), nn.Linear(of_action.width, width, bias=False)
        self.of_mask = nn.Linear(len(of_action.flags), width) if spec.masked and len(of_action.flags) else None
        self.head = ActionHead(spec, model, width, sum(spec.choices))
        turns = np.r_[np.argsort(self.order), [len(self.order)] * spec.action_tree.amounts]  # of each element
        turn = np.arange(len(self.order))[:, None]
        self.flags = nn.Buffer(torch.tensor(of_action.flags), persistent=False)
        self.sees = nn.Buffer(torch.tensor(turns[of_action.elements] < turn), persistent=False)  # [turn, feature]
        self.owns = nn.Buffer(torch.tensor(turns[: len(turn)].repeat(spec.choices) == turn), persistent=False)

    def forward(self, features: Tensor, obs: Tensors, action: Tensor, turns: slice = slice(None)) -> Tensor:
        """[B, logit], with zeros but for the choices in those `turns`. `action` has been through `ActionFeatures`."""
        shared = self.of_features(features)
        if self.of_mask:
            shared = shared + self.of_mask(obs[MASK][:, self.flags].float())
        hidden = shared[:, None] + self.of_earlier(action[:, None] * self.sees[turns])
        return (self.head.outputs(hidden.relu(), obs) * self.owns[turns]).sum(1)


class AutoregressivePolicy(ModelPolicy):
    """`actor` alone learns each choice's own probabilities. It has PPO's name, so that PPO can start from it."""

    def __init__(self, spec: Spec, model: ModelConfig, normalize: bool) -> None:
        super().__init__(spec, model, normalize)
        if not self.action_tree.bounded.all():
            raise BadInput(f"Only PPO takes infinite action bounds. Give each Box in {spec.actions} finite ones.")
        self.torso, self.of_action = Torso(spec, model), ActionFeatures(spec, model)
        width, self.count, self.amounts = self.torso.width, len(spec.choices), self.action_tree.amounts
        self.draw_size = sum(spec.choices) + 2 * self.amounts
        if self.count:
            self.distribution = Categorical(spec.choices)
            self.actor = ActionHead(spec, model, width, self.distribution.width)
        self.given = Choices(spec, model, width, self.of_action) if self.count > 1 else None
        if self.amounts:
            self.with_choices = nn.Sequential(nn.Linear(width + self.of_action.width - self.amounts, width), nn.ReLU())
            self.head, self.mixture = nn.Linear(width, 2 * self.amounts), MixtureHead(width, self.amounts)

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        noise = torch.randn(len(rank), self.draw_size, device=rank.device)
        return Decision({"action": self._decide(obs, noise)[0]}, {}, None)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self._decide(obs, None)[0], None

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return *self._decide(obs, noise), None

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        features = self.torso(obs := self.observations(obs), None, bf16)[0]
        choices, logged, terms = action[:, : self.count].long(), self.of_action(obs, action), []
        if self.count:
            own, allowed = self.actor.outputs(features, obs), self.spec.allowed(obs)
            versions = [own, own.detach() + self.given(features, obs, logged)] if self.given else [own]
            terms += [-self.distribution.log_prob(logits, allowed, choices) for logits in versions]
        if self.amounts:
            terms.append(self.mixture.loss(*self._of_amounts(features, logged), action[:, self.count :]))
        return torch.stack(terms).sum(0)

    def _decide(self, obs: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The action that `noise` gives, and its log-prob. Without noise, it takes the best of each part in turn."""
        features, logits = self.torso(obs := self.observations(obs), None)[0], sum(self.spec.choices)
        action = features.new_zeros(features.shape[0], self.count + self.amounts)
        log_prob = features.new_zeros(features.shape[0])
        if self.count:
            outputs, allowed = self.actor.outputs(features, obs), self.spec.allowed(obs)
            for turn in range(self.count):
                if self.given:
                    outputs = outputs + self.given(features, obs, self.of_action(obs, action), slice(turn, turn + 1))
                if noise is None:
                    chosen = self.distribution.best(outputs, allowed)
                else:
                    chosen = self.distribution.sample(outputs, allowed, noise[:, :logits])
                action = nn.functional.pad(chosen.float(), (0, self.amounts))  # the later choices are not final yet
            log_prob = self.distribution.log_prob(outputs, allowed, chosen)
        if not self.amounts:
            return chosen, log_prob
        summary = self._of_amounts(features, self.of_action(obs, action))
        if noise is None:
            amounts = self.mixture.choose(*summary, Mixture.best)
        else:
            amounts, of_amounts = self.mixture.draw(*summary, noise[:, logits:])
            log_prob = log_prob + of_amounts - self.log_radius
        return torch.cat([action[:, : self.count], amounts], -1), log_prob

    def _of_amounts(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.with_choices(torch.cat([features, action[:, : -self.amounts]], -1))
        return features, *mean_and_spread(self.head, features)


def _order_of(spec: Spec) -> list[int]:
    """Choices that are known to be restricted come first, so that the others can follow what they were left."""
    restricted = {choice for rows in spec.sets for choice in rows.choices}
    restricted |= {part["element"] for part in (spec.columns.parts if spec.columns else ()) if part["action_mask"]}
    return sorted(range(len(spec.choices)), key=lambda choice: choice not in restricted)
