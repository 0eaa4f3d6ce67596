"""What `stampede.envs.wrapping.adjustments` does for wrappers, for the transforms of a TorchRL environment."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stampede.envs.wrapping.adjustments import Adjustments, depends_on_normalizer, unsaved_statistics
from stampede.errors import BadInput

_CLIPS = ("ClipTransform", "RewardClipping")
_IN_ANY_UNITS = ("CatFrames", "CatTensors", "DoubleToFloat", "FlattenObservation", "RewardSum", "UnsqueezeTransform")


def take_out_normalizers(env: Any) -> Adjustments:
    """Removes `VecNorm` and the clipping after it. The result only describes what was done, and where the score is."""
    done, keys, removed = Adjustments(), set[Any](), []
    for index, transform in enumerate(transforms := _transforms(env)):
        name, read = type(transform).__name__, set(transform.in_keys or ())
        if _is_running(transform):
            if read != set(transform.out_keys):
                raise unsaved_statistics(name)
            keys |= read
        elif not read & keys or name in _IN_ANY_UNITS:
            continue
        elif not (read <= keys and (name in _CLIPS or _scales_rewards(transform))):
            raise depends_on_normalizer(name, "VecNorm")
        removed.append(index)
        done.removed[name, index] = "rewards" if all("reward" in key for key in read) else "observations"
    if removed:
        kept = (each.clone() for index, each in enumerate(transforms) if index not in removed)
        env.transform = importlib.import_module("torchrl.envs").Compose(*kept)
    of_rewards = [each for each in _transforms(env) if env.reward_key in (each.out_keys or ())]
    if of_rewards and all(map(_scales_rewards, of_rewards)):
        done.scored_beneath = type(of_rewards[0]).__name__, 0
    return done


def check_transforms(env: Any, make_again: Callable[[], Any]) -> None:
    """Refuses statistics that cannot be taken out, and rewards that are scaled inside a batch's workers."""
    base = env.base_env if _transforms(env) else env
    for make in vars(base).get("create_env_fn", ())[:1]:
        with _closing(make(**base.create_env_kwargs[0])) as single:
            for transform in _transforms(single):
                if _is_running(transform) or _scales_rewards(transform):
                    raise BadInput(
                        f"{type(transform).__name__} is inside each environment of the batch, where it would falsify "
                        "the scores or the saved policy. Remove it, or append it to the whole batch instead."
                    )
    if measured := list(_measured(env)):
        with _closing(make_again()) as other:
            if not all(map(torch.equal, measured, _measured(other))):
                raise unsaved_statistics("ObservationNorm")


@contextlib.contextmanager
def _closing(env: Any) -> Iterator[Any]:
    try:
        yield env
    finally:
        env.close(raise_if_closed=False)  # a batch counts as closed until its first reset


def _transforms(env: Any) -> list[Any]:
    if not any(kind.__name__ == "TransformedEnv" for kind in type(env).__mro__):
        return []
    return list(getattr(env.transform, "transforms", [env.transform]))


def _is_running(transform: Any) -> bool:
    return type(transform).__name__.startswith("VecNorm") and not transform.frozen


def _scales_rewards(transform: Any) -> bool:
    name = type(transform).__name__
    if name == "RewardScaling":
        return bool((transform.loc == 0).all() and (transform.scale > 0).all())
    return name in (*_CLIPS, "SignTransform", "BinarizeReward") and transform.in_keys == ["reward"]


def _measured(env: Any) -> Iterator[torch.Tensor]:
    """The statistics of each `ObservationNorm`. After `init_stats`, they differ from copy to copy."""
    for transform in _transforms(env):
        if type(transform).__name__ == "ObservationNorm":
            yield from (transform.loc, transform.scale)
