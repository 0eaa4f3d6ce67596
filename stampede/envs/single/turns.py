"""The adapter for PettingZoo's turn-based (AEC) environments.

A step is one move. Afterwards only the lane of the agent whose turn has come is `ready`, with those whose episodes have
ended. An agent's step therefore lasts from its move to its next turn, and has all the rewards that came in between.
"""

import math
from collections import defaultdict
from typing import Any

from stampede.arrays import Array
from stampede.envs.single.team import TeamCopy
from stampede.envs.steps.costs import COST, costs_in
from stampede.envs.steps.info import SCORE
from stampede.envs.steps.observed import Misfit, scalar

# PettingZoo's wrappers that only catch a player's mistakes, which a masked policy never makes. They take a third of the
# time of a move in its board games.
_CHECKING = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper")


class TurnCopy(TeamCopy):
    """An agent is `absent` until its first turn, and after its last. Every lane is ready when the episode is over."""

    def _begin(self, _: None) -> None:
        self._game = _beneath_checks(self.env)
        self._clear()
        self.rows["absent"][:], self.rows["length"][:] = True, 0
        self._owed = defaultdict[Any, float](float)  # each agent's rewards since its latest turn
        self._add_rewards()
        if self._pass_turn():
            raise Misfit(0, "no agent plays")

    def _play(self, commands: Array) -> bool:
        self._game.step(self._action(self._mover, commands))
        self.rows["length"] += 1
        self._add_rewards()
        return self._pass_turn()

    def _add_rewards(self) -> None:
        for agent, reward in self._game.rewards.items():
            self._owed[agent] += scalar(reward, self._lane_of(agent))

    def _pass_turn(self) -> bool:
        """Retires the agents who have ended, up to the next who has a move. Returns whether there is none."""
        env, rows = self._game, self.rows
        rows["ready"][:], rows["reward"][:], rows["score"][:], self.infos = False, 0, 0, {}
        while env.agents:
            lane = self._lane_of(agent := env.agent_selection)
            if rows["ready"][lane]:
                raise Misfit(lane, "it has ended, but has another turn. Its step(None) must call _was_dead_step")
            observation, reward, terminated, truncated, info = env.last()
            self._write(lane, observation, info)
            self._pay(agent, scalar(reward, lane), info)
            rows["terminated"][lane], rows["truncated"][lane] = terminated, truncated
            rows["ready"][lane], rows["absent"][lane], self.infos[lane] = True, terminated or truncated, info
            self._write_state()
            if not (terminated or truncated):
                self._mover = lane
                return False
            env.step(None)
        if not rows["absent"].all():
            raise Misfit(int(rows["absent"].argmin()), "it left `agents` without a last turn in which it has ended")
        rows["ready"][:] = True
        return True

    def _pay(self, agent: Any, reward: float, info: Any) -> None:
        """An environment keeps its rewards twice, and either would be learnt from wrongly if the two disagreed."""
        lane, owed = self._lanes[agent], self._owed.pop(agent, 0)
        if math.isfinite(reward) and not math.isclose(reward, owed, rel_tol=1e-3, abs_tol=1e-5):
            raise Misfit(
                lane,
                f"last() pays it {reward:g}, but its `rewards` since its latest turn sum to {owed:g}. Each step() must "
                "set the mover's `_cumulative_rewards` to 0, set all `rewards` anew, and call _accumulate_rewards",
            )
        self.rows["reward"][lane], self.rows["score"][lane] = reward, info.get(SCORE, reward)
        if self.spec.costs:
            self.rows[COST][lane] = costs_in(info, self.spec.costs, lane)


def _beneath_checks(env: Any) -> Any:
    while type(env).__module__.startswith("pettingzoo.") and type(env).__name__ in _CHECKING:
        env = env.env
    return env
