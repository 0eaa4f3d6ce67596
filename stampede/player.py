"""A trained policy in a user's own loop."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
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

Seen = tuple[Any, Mapping[str, Any] | None]
"""An observation and its info."""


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
        """The checked arrays, [count, ...], and whether they were a batch. A single `final` one needs no mask."""
        spec, columns = self.spec, self.spec.columns
        if columns:
            rows = columns.encode(observation)
            if columns.action_mask and MASK not in (info or {}) and not final:
                info = {MASK: columns.mask(observation, spec.actions)}
            observation = columns.nest(rows if spec.parts[0].shape else rows[..., 0])
        if (count := self._batch_size(observation)) is None:
            return self.read_each({0: (observation, info)}, 1, final), False
        with _as_bad_input():
            self._checks.require(observed := flatten_batch(spec, count, observation, info or {}))
        return observed, True

    def read_each(self, seen: Mapping[int, Seen], count: int, final: bool = False) -> Arrays:
        """The same from single observations, by row. The other rows are as absent agents show them."""
        observed, needs_no_mask = blank(self.spec, count), np.ones(count, bool)
        with _as_bad_input():
            for row, (observation, info) in seen.items():
                write_observation(self.spec, observed, row, observation, info or {})
                needs_no_mask[row] = final
            if final or len(seen) < count:
                observed = self._checks.with_legal_action(observed, needs_no_mask)
            self._checks.require(observed)
        return observed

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

    def __init__(
        self, decider: Decider, agent: int | list[int] = 0, seed: int | np.random.Generator | None = None
    ) -> None:
        self._decider, self._translator = CapturedDecider(decider), Translator(decider.policy.spec)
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
        return self._answer_at(self._decided(observed, with_value), slice(None) if is_batch else 0)

    def _answer_at(self, decided: Arrays, rows: int | slice) -> Answer:
        value = decided["value"][rows] if "value" in decided else None
        return Answer(self._translator.action(decided["command"][rows]), decided["log_probability"][rows], value)

    def _decided(self, observed: Arrays, with_value: bool) -> Arrays:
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
        return decided


class TeamPlayer:
    """Plays for a team, with PettingZoo's dictionaries by agent."""

    def __init__(self, decider: Decider, agents: Sequence[str], seed: int | None = None) -> None:
        self._policy, team, rng = decider.policy, decider.policy.spec.team, np.random.default_rng(seed)
        self._players = {
            agent: Player(decider.of_agent(agent) if team and team.own else decider, index, rng)
            for index, agent in enumerate(agents)
        }
        # If the agents act at once and share their spaces, this player answers them all, with a row for each.
        apart = self._policy.spec.turns or (team and team.own)
        self._of_all = None if apart else Player(decider, list(range(len(agents))), rng)

    @property
    def policy(self) -> Policy:
        """As `Player.policy`."""
        for player in self._every_player():
            player._decider.hand_out_policy()
        return self._policy

    def reset(self) -> None:
        for player in self._every_player():
            player.reset()

    def act(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """An action for each agent in `observations`. One that is left out begins anew when it returns, unless the
        agents take turns: then give only the one whose turn it is.
        """
        return {agent: each.action for agent, each in self._answers(observations, infos or {}, False).items()}

    def decide(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> dict[Any, Answer]:
        """Like `act`, with an `Answer` for each agent."""
        return self._answers(observations, infos or {}, True)

    def _answers(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], with_value: bool
    ) -> dict[Any, Answer]:
        if strangers := [agent for agent in observations if str(agent) not in self._players]:
            raise BadInput(f"The policy plays {', '.join(self._players)}, but not {strangers[0]}.")
        seen = {agent: (observation, infos.get(agent)) for agent, observation in observations.items()}
        spec = self._policy.spec
        if self._of_all and seen and all(batch_size(spec, each) is None for each in observations.values()):
            return self._in_one_batch(self._of_all, seen, with_value)
        if not spec.turns:
            for absent in self._players.keys() - set(map(str, observations)):
                self._players[absent].reset()
            if self._of_all:
                self._of_all.reset()
        return {agent: self._players[str(agent)]._answer(*own, with_value) for agent, own in seen.items()}

    def _in_one_batch(self, player: Player, seen: dict[Any, Seen], with_value: bool) -> dict[Any, Answer]:
        rows = {name: row for row, name in enumerate(self._players)}
        by_row = {rows[str(agent)]: own for agent, own in seen.items()}
        decided = player._decided(player._translator.read_each(by_row, len(rows)), with_value)
        if absent := [row for row in rows.values() if row not in by_row]:
            player.reset(absent)
        return {agent: player._answer_at(decided, rows[str(agent)]) for agent in seen}

    def _every_player(self) -> list[Player]:
        return [*self._players.values(), *filter(None, [self._of_all])]


@contextlib.contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise BadInput(f"The policy cannot act: {misfit.problem}.") from None
