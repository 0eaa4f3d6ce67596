"""What each step would have paid, had the goal been one that the episode achieved later (Andrychowicz et al. 2017).

That is worked out as the steps are played, since `compute_reward` is the user's numpy, which no captured draw can call.
When a step has achieved a goal, its row looks back, and gets these entries:

    hindsight/reward   [Spec.hindsight]: the rewards under that goal of this step, of the one before it, and so on
    hindsight/end      the same for their ends: `ENDS`, `REACHES` or 0
    hindsight/sign     1 if the step has reached the real goal and terminated, -1 if it has reached it and not, else 0.
                       It is lower if the step shows that several earlier ones were wrongly taken to have reached it
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.spec import Part, Spec
from stampede.envs.steps.observed import Misfit

if TYPE_CHECKING:  # it imports torch, which a copy's own process does without
    from stampede.envs.wrapping.effects import Effect

GOALS = ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
HINDSIGHT = REWARDS, END, SIGN = "hindsight/reward", "hindsight/end", "hindsight/sign"
REACHES, ENDS = 1, 2  # a step that only reaches the goal ends the episode if reaching real goals has done so
LONGEST = 64  # steps from a step to its new goal
_ENOUGH_ENDS = 3  # nearer to the goal than any other step. One or two may be falls that happened near it


def blank_hindsight(spec: Spec, lanes: int) -> Arrays:
    shape = lanes, spec.hindsight
    columns = np.zeros(shape, np.float32), np.zeros(shape, np.int8), np.zeros(lanes, np.float32)
    return dict(zip(HINDSIGHT, columns, strict=True)) if spec.hindsight else {}


def has_goals(observations: Any) -> bool:
    return isinstance(observations, spaces.Dict) and DESIRED in observations.spaces


def goal_parts(spec: Spec) -> list[Part]:
    """The achieved and the desired goal, if the policy sees both as arrays of one shape. Otherwise none."""
    parts = [part for goal in GOALS for part in spec.parts if part.path == (goal,) and not part.in_set]
    return parts if len(parts) == 2 and parts[0].shape == parts[1].shape else []


def why_no_hindsight(env: Any, spec: Spec, wrappers: Sequence[tuple[Any, "Effect"]]) -> str:
    """Empty if the goals of this single environment can be relabelled. `wrappers` begin with its innermost."""
    if not goal_parts(spec):
        return f"the policy does not see an {ACHIEVED} and a {DESIRED} that are arrays of one shape"
    layers = [env.unwrapped, *(wrapper for wrapper, _ in wrappers)]
    owners = [place for place, layer in enumerate(layers) if hasattr(layer, "compute_reward")]
    if not owners:
        return "the environment has no compute_reward(achieved_goal, desired_goal, info)"
    for wrapper, effect in wrappers[owners[-1] :]:
        changes_goals = effect.observations != "same" and not _same_goals(wrapper.env, wrapper)
        if changes_goals or effect.rewards != "same":
            name = type(wrapper).__name__
            return f"{name} changes {'goals' if changes_goals else 'rewards'}, and has no compute_reward of its own"
    return ""


class Hindsight:
    """Keeps the latest steps of one environment's episode, and writes the entries of its `rows`."""

    def __init__(self, env: Any, spec: Spec, rows: Arrays) -> None:
        self._rows, self._length = rows, spec.hindsight
        space = next(part.space for part in spec.parts if part.path == (ACHIEVED,))
        self._reward = _ForMany(env.get_wrapper_attr("compute_reward"))
        has_ends = env.has_wrapper_attr("compute_terminated")
        self._terminated = _ForMany(env.get_wrapper_attr("compute_terminated")) if has_ends else None
        # Place 0 is the latest step under its real goal. The others are the steps, newest first, under the new goal.
        self._achieved = np.zeros((1 + self._length, *(space.shape or ())), space.dtype)
        self._infos = np.empty(1 + self._length, object)
        self._reached = np.zeros(1 + self._length)  # what each step pays if the goal is the one that it has achieved
        self._rest = np.zeros(self._length)  # of each step's reward, which compute_reward does not give
        self._paid_goal, self._tolerance = _PaidGoal(), _Tolerance()

    def begin(self, observation: Any) -> None:
        self._goal, self._steps = np.array(observation[DESIRED]), 0
        self._rows[SIGN][0] = 0

    def add(self, observation: Any, reward: float, terminated: bool, info: Mapping[str, Any]) -> None:
        achieved, infos, rest = self._achieved, self._infos, self._rest
        achieved[2:], infos[2:], rest[1:] = achieved[1:-1], infos[1:-1], rest[:-1]
        newest = slice(2 if self._steps else None)  # an episode's first step also stands in for those before it
        achieved[newest], infos[newest] = observation[ACHIEVED], dict(info)
        goals, count = achieved[:1].repeat(len(achieved), 0), min(self._steps + 2, len(achieved))
        before, self._goal, self._steps = self._goal, np.array(observation[DESIRED]), self._steps + 1
        goals[0] = self._goal

        rewards = self._reward(achieved, goals, infos, count)
        moved = not np.array_equal(before, self._goal)
        earlier = self._reward(achieved[:1], before[None], infos[:1], 1)[0] if moved else rewards[0]
        if not (np.isfinite(rewards).all() and np.isfinite(earlier)):
            raise Misfit(0, "compute_reward gives NaN or infinity for a goal that was achieved")
        if self._paid_goal.is_earlier(float(reward - rewards[0]), float(reward - earlier)):
            goals[0], rewards[0] = before, earlier
        rest[0] = reward - rewards[0]
        if self._terminated:
            ends = ENDS * self._terminated(achieved, goals, infos, count).astype(bool)
        else:
            self._reached[2:], self._reached[:2] = self._reached[1:-1], rewards[1]
            gaps = abs(rewards - self._reached)
            self._rows[SIGN][0] = self._tolerance.add(float(gaps[0]), terminated)
            ends = REACHES * (gaps <= self._tolerance.gap)
        if terminated and ends[0] != ENDS:  # for all that is known, it would have ended under any goal
            ends[1] = ENDS
        self._rows[REWARDS][0], self._rows[END][0] = rewards[1:] + rest, ends[1:]


class _PaidGoal:
    """Tells whether a step in which the goal moved was paid for the goal after it, or for the one before it.

    Gymnasium-Robotics asks for the first, but some tasks draw a new goal once they have paid for the old one. Under the
    wrong goal, the rest of the reward varies with the goal, and so it is less steady than under the right one.
    """

    def __init__(self) -> None:
        self._last, self._count = 0.0, 1  # a rest of 0 is expected at first
        self._means, self._squares = [0.0, 0.0], [0.0, 0.0]

    def is_earlier(self, *rests: float) -> bool:
        """Takes each step's rest under the goal after it, and under the one before it."""
        self._count += 1
        for place, rest in enumerate(rests):
            deviation = rest - self._means[place]
            self._means[place] += deviation / self._count
            self._squares[place] += deviation * (rest - self._means[place])
        same = [abs(rest - self._last) < 1e-6 for rest in rests]
        earlier = same[1] if same[0] != same[1] else self._squares[1] < self._squares[0]
        self._last = rests[earlier]
        return earlier


class _Tolerance:
    """Learns from real steps how near is near enough to end an episode, which a shaped reward does not say.

    A step's gap is how far its reward is from what it would have paid exactly at the goal.
    """

    def __init__(self) -> None:
        self.gap = 0.0  # the widest that reaches a goal
        self._miss = np.inf  # the narrowest after which an episode went on
        self._ends = deque[float](maxlen=100)  # the narrower ones, after which it terminated

    def add(self, gap: float, terminated: bool) -> int:
        """Returns the step's `hindsight/sign`."""
        sign = 0
        if gap < self._miss:
            if not terminated:
                self._miss, refuted = gap, [end for end in self._ends if end >= gap]
                sign = -len(refuted) if len(self._ends) >= _ENOUGH_ENDS else 0
                for end in refuted:
                    self._ends.remove(end)
            elif gap:
                self._ends.append(gap)
                sign = int(len(self._ends) >= _ENOUGH_ENDS)
            self.gap = (max(self._ends) + self._miss) / 2 if len(self._ends) >= _ENOUGH_ENDS else 0
        return sign if gap else sign + (1 if terminated else -1)


class _ForMany:
    """Calls the user's function once with a batch or, if it turns out to take none, for each of the first `count`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._takes_batches = function, True

    def __call__(self, achieved: Array, goals: Array, infos: Array, count: int) -> Array:
        if self._takes_batches:
            try:
                return np.array(self._function(achieved.copy(), goals.copy(), infos), float).reshape(len(infos))
            except Exception:  # any fault that is not about batches is raised again below
                self._takes_batches = False
        results, single = np.zeros((len(infos), 1)), zip(achieved[:count].copy(), goals.copy(), infos, strict=False)
        results[:count] = np.reshape([self._function(*arguments) for arguments in single], (count, 1))
        return results[:, 0]


def _same_goals(inner: Any, outer: Any) -> bool:
    before, after = (env.reset(seed=0)[0] for env in (inner, outer))
    return isinstance(before, Mapping) and all(np.array_equal(before.get(goal, ()), after[goal]) for goal in GOALS)
