"""Finding out what each wrapper does to observations, rewards and actions.

The environment takes one real step. Then each wrapper is tried alone, on made-up steps that are shaped like the real
one, so a slow simulator costs no more time than a quick one.
"""

import contextlib
import copy
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import VectorActionWrapper

from stampede.arrays import Array
from stampede.envs.wrapping.layers import OF_OBSERVATIONS, OF_REWARDS, layers_of
from stampede.envs.wrapping.proxy import Proxy
from stampede.seeds import own_random_state, seed_globals

_OF_ACTIONS = gym.ActionWrapper | VectorActionWrapper

_REWARDS = (0, -0.5, 0.5, -3, 3, -1000, 2000, 0)  # of a made-up episode's steps; a bonus for its end shows in the last
_WILD_PAY = 1e4  # a wild episode pays so many times those rewards
_COMPARED = 2  # so many last steps of two ordinary episodes are compared, by when a memory of 16 steps has passed
_MOST_EPISODES, _SECONDS = 128, 0.2  # limits on the episodes that are played before those two
_MOST_INNER_STEPS = 100  # a wrapper may step its environment so often in one of its own steps

Change = Callable[[Any, int], Any]  # of a real observation, at a step


class Effect(NamedTuple):
    """`running` is a result that depends on the values of earlier episodes. `scaled` rewards keep their signs."""

    observations: Literal["same", "clipped", "changed", "running"] = "same"
    rewards: Literal["same", "scaled", "changed", "running"] = "same"
    changes_actions: bool = False


_HARMLESS = (
    *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.RecordVideo, wrappers.HumanRendering, wrappers.RenderCollection, wrappers.StickyAction),
    *(wrappers.vector.RecordEpisodeStatistics, wrappers.vector.RecordVideo, wrappers.vector.HumanRendering),
)
_OF_FRAMES = (
    *(wrappers.AtariPreprocessing, wrappers.MaxAndSkipObservation, wrappers.FrameStackObservation),
    *(wrappers.GrayscaleObservation, wrappers.ResizeObservation),
)
_KNOWN: dict[type, Effect] = dict.fromkeys(_HARMLESS, Effect()) | dict.fromkeys(_OF_FRAMES, Effect("changed"))


def effects_of(env: Any, take_one_step: Callable[[Any], None]) -> list[Effect]:
    """The effect of each of `layers_of(env)`. `take_one_step` gets a proxy of `env`, which is then unfit to train."""
    layers = layers_of(env)
    if all(type(layer) in _KNOWN for layer in layers):
        return [_KNOWN[type(layer)] for layer in layers]
    calls: list[dict[str, Any]] = [{} for _ in range(len(layers) + 1)]
    effects: list[Effect] = []
    with own_random_state(), warnings.catch_warnings(action="ignore"):
        with contextlib.ExitStack() as stack:
            for layer, inner in zip(layers, calls, strict=False):
                stack.enter_context(mock.patch.object(layer, "env", _keeping_first_calls(layer.env, inner)))
            with contextlib.suppress(Exception):  # the actors will meet the same fault, and report it properly
                take_one_step(_keeping_first_calls(env, calls[-1]))
        for layer, (inner, outer) in zip(layers, itertools.pairwise(calls), strict=True):
            on_scaled_rewards = any(effect.rewards in ("scaled", "running") for effect in effects)
            effects.append(_KNOWN.get(type(layer)) or _effect(layer, inner, outer, on_scaled_rewards))
    return effects


def _keeping_first_calls(env: Any, calls: dict[str, Any]) -> Proxy:
    """Keeps copies of the first `action` that `env` is given, and of the first results of its `reset` and `step`."""

    def kept(name: str, value: Any) -> Any:
        calls.setdefault(name, _copy(value))
        calls.setdefault(f"original {name}", value)
        return value

    return Proxy(
        env,
        reset=lambda *args, **kwargs: kept("reset", env.reset(*args, **kwargs)),
        step=lambda action: kept("step", env.step(kept("action", action))),
    )


class _Step(NamedTuple):
    """Each field is a pair: what a wrapper got and what it made of that, as flat numbers."""

    observation: tuple[Array, Array]
    reward: tuple[Array, Array]
    action: tuple[Array, Array]


class _Trial:
    """Plays a wrapper on made-up steps, each time from the state in which it was found."""

    def __init__(self, layer: Any, inner: dict[str, Any], outer: dict[str, Any]) -> None:
        self.layer, self._real, self._action = layer, inner, outer["action"]
        self._shared = [layer, layer.env, getattr(layer, "unwrapped", None), *layers_of(layer.env)]
        self._state, self._episodes = self._copied(vars(layer)), 0

    def play(self, change: Change, pay: float, then: Change | None = None) -> list[_Step]:
        """Plays many episodes with changed observations and `pay` times the rewards, and returns two that follow.

        Those are ordinary, or changed by `then`. The time that the first call takes decides how many come before them.
        """
        with self._started_over():
            deadline = time.monotonic() + _SECONDS
            for episode in range(1, (self._episodes or _MOST_EPISODES) + 1):
                self._episode(change, pay, ("terminated", "truncated")[episode % 2], noted=False)
                if not self._episodes and time.monotonic() > deadline:
                    break
            self._episodes = episode
            return [step for end in ("truncated", "terminated") for step in self._episode(then or _ordinary, 1, end)]

    def play_once(self, change: Change, pay: float = 1, end: str | None = None) -> list[_Step]:
        with self._started_over():
            return self._episode(change, pay, end)

    @contextlib.contextmanager
    def _started_over(self) -> Iterator[None]:
        vars(self.layer).update(self._copied(self._state))
        seed_globals(0)
        if isinstance(self.layer, gym.Env):
            self.layer.np_random = np.random.default_rng(0)
        made_up = Proxy(self.layer.env, reset=self._inner_reset, step=self._inner_step)
        with mock.patch.object(self.layer, "env", made_up), torch.no_grad():
            yield

    def _episode(self, change: Change, pay: float, end: str | None, noted: bool = True) -> list[_Step]:
        real, steps = self._real["step"][0], []
        self._make_up(real, 0, None)  # for a wrapper that steps while it resets
        self.layer.reset(seed=0)
        for step, reward in enumerate(_REWARDS, 1):
            self._make_up(observation := change(real, step), pay * reward, end if step == len(_REWARDS) else None)
            seen, paid, *_ = self.layer.step(_copy(self._action))
            if noted:
                rewards = np.full_like(_flat(paid), pay * reward * len(self._inner_actions)), _flat(paid)
                actions = _flat(self._action), _flat(self._inner_actions[-1])
                steps.append(_Step((_flat(observation), _flat(seen)), rewards, actions))
        return steps

    def _make_up(self, observation: Any, reward: float, end: str | None) -> None:
        """The step that the inner environment gives from now on."""
        _, rewards, flags, _, info = self._real["step"]
        terminated = _mapped(flags, lambda flag: (flag == flag) & (end == "terminated"))
        truncated = _mapped(flags, lambda flag: (flag == flag) & (end == "truncated"))
        self._result = observation, _mapped(rewards, lambda real: real * 0.0 + reward), terminated, truncated, info
        self._inner_actions: list[Any] = []

    def _inner_reset(self, *_: Any, **__: Any) -> Any:
        return _copy(self._real["reset"])

    def _inner_step(self, action: Any) -> Any:
        self._inner_actions.append(action)
        if len(self._inner_actions) > _MOST_INNER_STEPS:
            raise RuntimeError("The wrapper waits for something that made-up steps never bring.")
        return _copy(self._result)

    def _copied(self, state: dict[str, Any]) -> dict[str, Any]:
        """What cannot be copied, such as an open file, is shared."""
        copied = dict(state)
        for name, value in state.items():
            with contextlib.suppress(Exception):
                copied[name] = copy.deepcopy(value, {id(each): each for each in self._shared})
        return copied


def _effect(layer: Any, inner: dict[str, Any], outer: dict[str, Any], on_scaled_rewards: bool) -> Effect:
    """Finds one wrapper's effect by trials. If a trial fails, the real step and the wrapper's base class decide."""
    of_rewards, of_actions = isinstance(layer, OF_REWARDS), isinstance(layer, _OF_ACTIONS)
    given, made = inner.get("original step"), outer.get("original step")
    passes_observation = given and made and given[0] is made[0] and not isinstance(layer, OF_OBSERVATIONS)
    passes_both = given and made and passes_observation and given[1] is made[1] and not of_rewards
    same = passes_observation or of_rewards or of_actions
    effect = Effect("same" if same else "changed", "changed" if of_rewards else "same", of_actions)
    with contextlib.suppress(Exception):  # a wrapper need not take values that its environment never gives
        trial = _Trial(layer, inner, outer)
        effect = _plain_effect(layer, trial.play_once(_ordinary))
        if passes_both and effect[:2] == ("same", "same") and not on_scaled_rewards:
            return effect  # no episode has ended, so a wrapper that logs episodes has written nothing
        if effect.rewards != "changed":
            effect = effect._replace(rewards=_effect_on_rewards(trial.play_once(_ordinary, 1, "terminated")))
        plain, wild = [trial.play(_ordinary, 1) for _ in range(2)], trial.play(_wild(layer.env), _WILD_PAY)
        if _drifts("reward", plain, wild):
            effect = effect._replace(rewards="running")
        # Noise may look like a drift once, but hardly twice.
        suspect = _drifts("observation", plain, wild)
        if suspect and _drifts("observation", plain, trial.play(_wild(layer.env), _WILD_PAY)):
            effect = effect._replace(observations="running")
        elif not _leaves(step.observation for step in plain[0] + trial.play_once(_wild(layer.env))):
            clipped = _leaves(step.observation for step in trial.play(_small, 1, _small))
            effect = effect._replace(observations="clipped" if clipped else "changed")
    return effect


def _plain_effect(layer: Any, steps: list[_Step]) -> Effect:
    observations, actions = (_declares_same(layer, name) for name in ("observation_space", "action_space"))
    return Effect(
        "same" if observations and _leaves(step.observation for step in steps) else "changed",
        _effect_on_rewards(steps),
        isinstance(layer, _OF_ACTIONS) or not (actions and _leaves(step.action for step in steps)),
    )


def _declares_same(layer: Any, name: str) -> bool:
    """Whether a wrapper declares the same space as what it wraps. Bounds may differ, since they change no value."""
    own, inner = getattr(layer, name), getattr(layer.env, name)
    boxes = isinstance(own, gym.spaces.Box) and isinstance(inner, gym.spaces.Box)
    return bool(own.shape == inner.shape if boxes else callable(own) or own == inner)


def _effect_on_rewards(steps: list[_Step]) -> Literal["same", "scaled", "changed"]:
    if _leaves(step.reward for step in steps):
        return "same"
    given, made = (np.sign(np.concatenate(each)) for each in zip(*(step.reward for step in steps), strict=True))
    known = ~np.isnan(made)  # a root or a logarithm is not meant for negative rewards
    return "scaled" if made[known].any() and ((made == given) | (made == 0))[known].all() else "changed"


def _leaves(pairs: Iterator[tuple[Array, Array]]) -> bool:
    return all(given.shape == made.shape and np.allclose(given, made, 1e-6, 0) for given, made in pairs)


def _drifts(name: str, plain: list[list[_Step]], wild: list[_Step]) -> bool:
    """Whether wild episodes change the end of the ordinary one by far more than two plain trials differ."""
    first, usual, after = (
        np.concatenate([getattr(s, name)[1] for s in steps[-_COMPARED:]]) for steps in (*plain, wild)
    )
    return bool(np.isfinite(usual).all()) and not np.allclose(after, usual, 1e-6, 10 * np.abs(first - usual).max())


def _ordinary(observation: Any, step: int) -> Any:
    return _mapped(observation, lambda x: x / (1 + step % 2) if _is_float(x) else x)


def _small(observation: Any, step: int) -> Any:
    return _mapped(observation, lambda x: (-1) ** step * (abs(x) + 1) / (abs(x) + 2) if _is_float(x) else x)


def _wild(env: Any) -> Change:
    """Floats become huge, and whole numbers are drawn from their space."""
    space = copy.deepcopy(env.observation_space) if isinstance(env.observation_space, gym.Space) else None
    if space is not None:
        space.seed(0)

    def change(observation: Any, step: int) -> Any:
        if space is not None and not any(_is_float(x) or torch.is_tensor(x) for x in _values(observation)):
            return space.sample()
        return _mapped(observation, lambda x: (100, -300)[step % 2] * (abs(x) + 1) if _is_float(x) else x)

    return change


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or "float" in str(getattr(value, "dtype", ""))


def _copy(value: Any) -> Any:
    return _mapped(value, lambda array: array)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested arrays, with `function` applied to each."""
    if isinstance(value, dict):
        return {key: _mapped(entry, function) for key, entry in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(entry, function) for entry in value)
    return function(value.clone() if torch.is_tensor(value) else value.copy() if type(value) is np.ndarray else value)


def _values(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    return [leaf for entry in value for leaf in _values(entry)] if isinstance(value, tuple | list) else [value]


def _flat(value: Any) -> Array:
    arrays = (x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in _values(value))
    return np.concatenate([array.ravel() for array in arrays if array.dtype.kind in "biuf"], dtype=float)
