"""Small PettingZoo games whose right play is known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Game(AECEnv):
    """A subclass's `move` sets the rewards, the ends and whose turn is next."""

    metadata: ClassVar = {}
    fault = None

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.agent_selection, self.moves = self.possible_agents[:], self.possible_agents[0], 0
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return None if self.fault == "stays" else self._was_dead_step(action)
        if self.fault != "never clears":
            self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.moves += 1
        self.move(agent, action)
        self._accumulate_rewards()
        return self._deads_step_first()


class Nim(Game):
    """Players take 1 or 2 of up to 8 stones, and who takes the last wins. The right move leaves a multiple of 3."""

    def __init__(self, stones=(4, 5, 7, 8), order="first second", pay=(1, -1)):
        self.possible_agents, self.heaps, self.pay = order.split(), stones, pay

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(9), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.stones, self.agent_selection = int(self.rng.choice(self.heaps)), "first"

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": np.int8([self.stones >= 1, self.stones >= 2])}

    def move(self, agent, action):
        assert 1 <= action <= self.stones
        self.stones -= int(action)
        self.infos[agent] = {"pairs": action == 2}
        self.agent_selection = other = "second" if agent == "first" else "first"
        if not self.stones:
            self.rewards = {agent: self.pay[0], other: self.pay[1]}
            self.terminations = dict.fromkeys(self.agents, True)


class Script(Game):
    """Three agents see the number of moves so far. Every move pays each agent 2 ** that number, before the move.

    `b` moves twice in a row and leaves early, `a` is cut off at the end, and `c` never gets a move.
    """

    TURNS = "abbaa"

    def __init__(self, fault=None):
        self.possible_agents, self.fault = list("abc"), fault

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.moves])

    def move(self, agent, action):
        self.rewards = dict.fromkeys(self.agents, 2 ** (self.moves - 1))
        if self.moves == 4 and self.fault == "vanishes":
            self.agents.remove("b")
            del self.rewards["b"]
        elif self.moves == 4:
            self.terminations["b"] = True
        if self.moves == len(self.TURNS):
            self.truncations["a"] = self.terminations["c"] = True
        self.agent_selection = (self.TURNS + "a")[self.moves]


class Unequal(ParallelEnv):
    """Three rounds. Each agent is paid for repeating the sign that it sees, in its own spaces and units."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["picker", "driver", "both"]

    def observation_space(self, agent):
        picker = spaces.Dict(sign=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))
        return {"picker": picker, "driver": spaces.Box(900, 1100, (2,)), "both": spaces.Box(-1, 1, ())}[agent]

    def action_space(self, agent):
        both = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(2))
        return {"picker": spaces.Discrete(3, start=5), "driver": spaces.Box(10, 20, (1,)), "both": both}[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.rounds = self.possible_agents[:], 0
        return self._deal(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert actions["picker"] != 7, "a masked action"
        said = actions["picker"] - 5, actions["driver"][0] > 15, actions["both"]["gear"]
        rewards = {agent: float(a == b) for agent, a, b in zip(self.agents, said, self.signs, strict=True)}
        self.rounds += 1
        ended = dict.fromkeys(self.agents, self.rounds == 3)
        self.agents = self.agents * (self.rounds < 3)
        return self._deal(), rewards, ended, dict.fromkeys(ended, False), {agent: {} for agent in ended}

    def _deal(self):
        self.signs = picker, driver, both = self.rng.integers(2, size=3)
        return {
            "picker": {"sign": picker, "action_mask": np.int8([1, 1, 0])},
            "driver": np.float32([1000 + driver, 1000]),
            "both": np.float32(both - 0.5),
        }


def unequal_in_turns():
    from pettingzoo.utils.conversions import parallel_to_aec

    env = Unequal()
    env.render_mode = None
    return parallel_to_aec(env)


class Cards(Game):
    """Each player lays one card of a hand of two to four, and the higher card wins."""

    possible_agents: ClassVar = ["guest", "dealer"]

    def __init__(self, most=4):
        self.most = most

    def observation_space(self, agent):
        return spaces.Sequence(spaces.Box(0, 1, (1,)))

    def action_space(self, agent):
        return spaces.Discrete(self.most)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        sizes = (self.rng.integers(2, self.most + 1) for _ in self.agents)
        self.hands = {agent: self.rng.random((next(sizes), 1), np.float32) for agent in self.agents}

    def observe(self, agent):
        return tuple(self.hands[agent])

    def move(self, agent, action):
        card, self.agent_selection = self.hands[agent][action], "dealer"
        if agent == "dealer":
            self.rewards = {"dealer": (won := np.sign(card - self.laid)[0]), "guest": -won}
            self.terminations = dict.fromkeys(self.agents, True)
        self.laid = card


class BlindCards(Cards):
    """The action is no choice among the rows, so only `env.max_rows` says how many there are."""

    def action_space(self, agent):
        return spaces.Box(0, 1, ())

    def move(self, agent, action):
        super().move(agent, int(action > 0.5))


class Count(Game):
    """There is no chance. Players name numbers in turn, and the higher last number wins. `games` has the moves."""

    possible_agents: ClassVar = ["first", "second"]
    games: ClassVar = []

    def __init__(self, rounds=3, render_mode=None):
        self.rounds, self.render_mode = rounds, render_mode

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.named = []

    def observe(self, agent):
        return np.float32([self.moves])

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def move(self, agent, action):
        self.named.append(int(action))
        self.agent_selection = self.possible_agents[self.moves % 2]
        if self.moves == 2 * self.rounds:
            self.rewards = {"first": (won := np.sign(self.named[-2] - self.named[-1])), "second": -won}
            self.terminations = dict.fromkeys(self.agents, True)
            self.games.append((self.render_mode, self.named))
