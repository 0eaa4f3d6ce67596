"""A trained policy in a user's own loop."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.envs.spec import AGENT, MASK, Spec
from stampede.envs.steps.checks import Checks
from stampede.envs.steps.observed import Misfit, batch_size, blank, flatten_batch, stack_frames, write_observation
from stampede.errors import BadInput
from stampede.policies.base import Policy
from stampede.policies.captured_decider import CapturedDecider
from stampede.policies.decider import MEMORY, Decider


class Answer(NamedTuple):
    """What a player has decided. For a batch, each entry has a row for each observation."""

    action: Any
    log_probability: Any
    """Of that action. It is 0 if the player always plays the best, and a log-density if real amounts were drawn."""
    value: Any
    """The discounted return that the policy expects from here on. None if it has no values of its own."""

    @property
    def probability(self) -> Any:
        return np.exp(self.log_probability)


class Translator:
    """Between the policy's flat arrays, and observations and actions as a user's program has them."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec.with_critic("own")
        self._checks = Checks(self.spec)

    def read(self, observation: Any, info: Mapping[str, Any] | None, final: bool = False) -> tuple[Arrays, bool]:
        """The checked arrays, [count, ...], and whether they were a batch. A `final` observation needs no mask."""
        spec, columns = self.spec, self.spec.columns
        if columns:
            rows = columns.encode(observation)
            if columns.action_mask and MASK not in (info or {}) and not final:
                info = {MASK: columns.mask(observation, spec.actions)}
            observation = columns.nest(rows if spec.parts[0].shape else rows[..., 0])
        count = self._batch_size(observation)
        try:
            if count is None:
                write_observation(spec, observed := blank(spec, 1), 0, observation, info or {})
            else:
                observed = flatten_batch(spec, count, observation, info or {})
            if final:
                observed = self._checks.with_legal_action(observed, np.ones(count or 1, bool))
            self._checks.require(observed)
        except Misfit as misfit:
            raise BadInput(f"The policy cannot act: {misfit.problem}.") from None
        return observed, count is not None

    def action(self, commands: Array) -> Any:
        """The user's form of one command, or of a batch of them."""
        action, columns = self.spec.action_tree.nest(commands), self.spec.columns
        return columns.as_logged(action) if columns else action

    def _batch_size(self, observation: Any) -> int | None:
        return batch_size(self.spec, observation)


class Player:
    """Plays the best action, unless it was loaded to draw them.

    It stacks frames and keeps memory itself, so call `reset` before each episode.
    """

    def __init__(self, policy: Policy | Decider, agent: int = 0, seed: int | np.random.Generator | None = None) -> None:
        decider = policy if isinstance(policy, Decider) else Decider(policy)
        self._decider, self._translator = CapturedDecider(decider, decider is policy), Translator(decider.policy.spec)
        self._agent, self._rng, self._memory_size = agent, np.random.default_rng(seed), decider.policy.memory_size
        self.reset()

    @property
    def policy(self) -> Policy:
        """The network. Once you have asked for it, the player calls it at every step, which is slower."""
        return self._decider.hand_out_policy()

    def reset(self, rows: Any = None) -> None:
        """Begins new episodes: in a batch, only in the `rows` that a boolean mask or a list of indices names."""
        if rows is None:
            self._obs: Arrays = {}
        elif (given := np.asarray(rows)).dtype != bool and len(np.unique(given)) < given.size:
            raise BadInput("reset takes numbers for indices, but these repeat. Give flags as booleans, not as 0 and 1.")
        elif self._obs:
            self._obs["step"][rows] = -1

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The action for what the environment returned. `info` is needed if the action mask is in it.

        A batch, as a vector environment gives it, gets a batch of actions. A policy that learnt from a table also
        takes a row or a DataFrame by column names, with the columns of its mask, and gives text actions by their names.
        """
        return self._answer(observation, info, with_value=False).action

    def decide(self, observation: Any, info: Mapping[str, Any] | None = None) -> Answer:
        """Like `act`, and in its place, but also gives the action's probability and the observation's value."""
        return self._answer(observation, info, with_value=True)

    def _answer(self, observation: Any, info: Mapping[str, Any] | None, with_value: bool) -> Answer:
        observed, is_batch = self._translator.read(observation, info)
        spec, memory_size, count = self._translator.spec, self._memory_size, len(next(iter(observed.values())))
        if self._obs and len(self._obs["step"]) != count:
            if memory_size or spec.frames > 1:
                raise BadInput(f"The policy remembers {len(self._obs['step'])} episodes, not {count}. Call reset().")
            self.reset()
        if not self._obs:
            self._memory = {MEMORY: np.zeros((count, memory_size), np.float32)} if memory_size else {}
        step = self._obs["step"] + 1 if self._obs else np.zeros(count, np.int32)
        self._obs = stack_frames(spec, observed | {AGENT: np.full(count, self._agent)}, step, self._obs)
        decided = self._decider.decide(self._obs | self._memory, self._rng, with_value)
        self._memory = {key: decided[key] for key in self._memory}
        own = decided if is_batch else {key: values[0] for key, values in decided.items()}
        return Answer(self._translator.action(own["command"]), own["log_probability"], own.get("value"))


class TeamPlayer:
    """Plays for a team, with PettingZoo's dictionaries by agent."""

    def __init__(self, policy: Policy | Decider, agents: Sequence[str], seed: int | None = None) -> None:
        decider, rng = policy if isinstance(policy, Decider) else Decider(policy), np.random.default_rng(seed)
        self._policy, team = decider.policy, decider.policy.spec.team
        self._players = {
            agent: Player(decider.of_agent(agent) if team and team.own else decider, index, rng)
            for index, agent in enumerate(agents)
        }
        if decider is not policy:
            self._hand_out_policy()

    @property
    def policy(self) -> Policy:
        """As `Player.policy`."""
        self._hand_out_policy()
        return self._policy

    def reset(self) -> None:
        for player in self._players.values():
            player.reset()

    def act(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """An action for each agent in `observations`. One that is left out begins anew when it returns, unless the
        agents take turns: then give only the one whose turn it is.
        """
        players, infos = self._present(observations), infos or {}
        return {agent: player.act(observations[agent], infos.get(agent)) for agent, player in players.items()}

    def decide(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> dict[Any, Answer]:
        """Like `act`, with an `Answer` for each agent."""
        players, infos = self._present(observations), infos or {}
        return {agent: player.decide(observations[agent], infos.get(agent)) for agent, player in players.items()}

    def _hand_out_policy(self) -> None:
        for player in self._players.values():
            player._decider.hand_out_policy()

    def _present(self, observations: Mapping[Any, Any]) -> dict[Any, Player]:
        if strangers := [agent for agent in observations if str(agent) not in self._players]:
            raise BadInput(f"The policy plays {', '.join(self._players)}, but not {strangers[0]}.")
        for absent in () if self._policy.spec.turns else self._players.keys() - set(map(str, observations)):
            self._players[absent].reset()
        return {agent: self._players[str(agent)] for agent in observations}
