"""What is changed in each copy of a user's environment, so that a saved policy and its scores mean what they say.

Gymnasium's normalisers are taken out, because their statistics would not be saved, and the policy has its own.
The score is taken from beneath wrappers that scale or clip rewards. A mask from `action_masks()` goes into the info.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gymnasium import wrappers

from stampede.envs.single.generators import held_by
from stampede.envs.steps.info import SCORE
from stampede.envs.wrapping.layers import OF_OBSERVATIONS, OF_REWARDS, layers_of
from stampede.envs.wrapping.masks import with_masks
from stampede.envs.wrapping.proxy import Proxy
from stampede.errors import BadInput

if TYPE_CHECKING:  # it imports torch, which a copy's own process does without
    from stampede.envs.wrapping.effects import Effect

_NORMALIZERS = {
    wrappers.NormalizeObservation: "observations",
    wrappers.vector.NormalizeObservation: "observations",
    wrappers.NormalizeReward: "rewards",
    wrappers.vector.NormalizeReward: "rewards",
}
_IN_ANY_UNITS = (
    *(wrappers.FrameStackObservation, wrappers.FlattenObservation, wrappers.ReshapeObservation),
    *(wrappers.TimeAwareObservation, wrappers.DelayObservation, wrappers.MaxAndSkipObservation),
    *(wrappers.vector.FlattenObservation, wrappers.vector.ReshapeObservation),
)

Place = tuple[str, int]  # a wrapper's class name, and how many of that name are beneath it


@dataclass
class Adjustments:
    removed: dict[Place, str] = field(default_factory=dict)  # with what each worked on: observations or rewards
    scored_beneath: Place | None = None
    masks: bool = False

    def __bool__(self) -> bool:
        return bool(self.removed or self.scored_beneath or self.masks)

    def apply(self, env: Any) -> Any:
        layers = by_place(env)
        for place in self.removed.keys() & layers.keys():
            gone = layers[place]
            for outer in [layer for layer in layers.values() if layer.env is gone]:
                outer.env = gone.env
            env = gone.env if env is gone else env
        if self.scored_beneath in layers:
            env = _with_score(env, layers[self.scored_beneath])
        return with_masks(env) if self.masks else env

    def describe(self) -> Iterator[str]:
        for kind in ("observations", "rewards"):
            if names := [name for (name, _), of in self.removed.items() if of == kind]:
                raw = " Give the trained policy raw observations." * (kind == "observations")
                yield f"Left out: {', '.join(names)}. Stampede scales {kind} itself, and saves the statistics.{raw}"
        if self.scored_beneath:
            yield f"Returns are the task's own, from before {self.scored_beneath[0]}. Learning uses that one's rewards."
        if self.masks:
            yield "The action mask comes from action_masks()."


def adjustments_for(env: Any, effects: Sequence["Effect"]) -> Adjustments:
    """Refuses what cannot be adjusted. `effects` are those of the environment's wrappers."""
    adjustments = Adjustments()
    normalizers: dict[str, str] = {}  # the names of those that are taken out, by what they worked on
    running = None  # the name of a wrapper of rewards that keeps statistics, and stays
    for (place, layer), effect in zip(by_place(env).items(), effects, strict=True):
        name = place[0]
        if (kind := _NORMALIZERS.get(type(layer))) and layer.update_running_mean:
            adjustments.removed[place], normalizers[kind] = kind, name
            continue
        if effect.observations == "running":
            raise unsaved_statistics(name)
        if "observations" in normalizers and effect.observations != "same" and type(layer) not in _IN_ANY_UNITS:
            if effect.observations != "clipped" or not isinstance(layer, OF_OBSERVATIONS):
                raise depends_on_normalizer(name, normalizers["observations"])
            adjustments.removed[place] = "observations"
        if effect.rewards == "changed":  # so this wrapper says what the task is
            if beneath := normalizers.get("rewards", running):
                raise depends_on_normalizer(name, beneath)
            adjustments.scored_beneath = None
        elif effect.rewards != "same" and "rewards" in normalizers:
            if not isinstance(layer, OF_REWARDS):
                raise depends_on_normalizer(name, normalizers["rewards"])
            adjustments.removed[place] = "rewards"
        elif effect.rewards != "same":
            adjustments.scored_beneath = adjustments.scored_beneath or place
            running = name if effect.rewards == "running" else running
    return adjustments


def check_no_normalizer_is_left(env: Any) -> None:
    """A normaliser may be out of reach, inside an environment that holds another without being a wrapper."""
    for layer in held_by(env, tuple(_NORMALIZERS)):
        if layer.update_running_mean:
            raise unsaved_statistics(type(layer).__name__)


def unsaved_statistics(name: str) -> BadInput:
    return BadInput(
        f"{name} keeps statistics of the episodes that it has seen. They would not be saved with the policy, which "
        "would then see other values than it has learnt from. Remove it: Stampede scales observations and rewards "
        "itself, and saves those statistics. If it should remember only the current episode, clear it in reset()."
    )


def depends_on_normalizer(name: str, normalizer: str) -> BadInput:
    return BadInput(
        f"{name} works on what {normalizer} gives, whose running statistics would not be saved. Remove {normalizer}, "
        f"and have {name} take the raw values: Stampede scales observations and rewards itself."
    )


def by_place(env: Any) -> dict[Place, Any]:
    """The wrappers by their `Place`. An index would not do: copies may differ, as when only one records videos."""
    counts: Counter[str] = Counter()
    layers = {}
    for layer in layers_of(env):
        name = type(layer).__name__
        layers[name, counts[name]] = layer
        counts[name] += 1
    return layers


def _with_score(env: Any, layer: Any) -> Any:
    """Has the info of each of `env`'s steps tell what the environment beneath its wrapper `layer` paid during it."""
    inner = layer.env
    total: Any = None

    def counted_step(*args: Any, **kwargs: Any) -> Any:
        nonlocal total
        result = inner.step(*args, **kwargs)
        total = _plus(total, result[1])
        return result

    def scored_step(action: Any) -> Any:
        nonlocal total
        total = None
        *result, info = env.step(action)
        return *result, {**info, SCORE: result[1] if total is None else total}

    layer.env = Proxy(inner, step=counted_step)
    return Proxy(env, step=scored_step)


def _plus(total: Any, reward: Any) -> Any:
    """A new object, since a wrapper may change the reward in place. A team's is a dictionary by agent."""
    if not isinstance(reward, Mapping):
        return reward + (0.0 if total is None else total)
    total = total or {}
    return total | {agent: _plus(total.get(agent), paid) for agent, paid in reward.items()}
