"""Finding the user's environment, and making copies of it in any process."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from stampede.envs import atari
from stampede.envs.spec import MASK, Spec, split_keys
from stampede.envs.steppers import LIVES, Env, LoopStepper, NativeEnvs, NativeStepper, Stepper, first_reset
from stampede.envs.team import TeamStepper, is_team, probe_team
from stampede.envs.wrappers import running_statistics, wrapper_for
from stampede.errors import BadInput, nearest
from stampede.importing import check_arguments, import_callable, import_module
from stampede.settings import setting

_EXACTLY_ONE = "Set exactly one of env.id, env.factory and env.vector_factory."


@dataclass
class EnvConfig:
    """The environment."""

    id: str | None = setting(None, "Anything that `gymnasium.make` takes, `module:Id` included.")
    factory: str | None = setting(None, "Instead of an id, `module:callable` that returns an environment or a team.")
    vector_factory: str | None = setting(
        None, "Or `module:callable` that takes `num_envs` and `device`, and returns a whole batch of environments."
    )
    kwargs: dict[str, Any] = setting({}, "Arguments for the environment or the factory.")
    wrappers: list[Any] = setting(
        [], "Applied in order. Each is `module:Wrapper`, or `{module:Wrapper: {argument: value}}`."
    )
    frame_stack: int = setting(1, "Latest observations that the policy sees together.", low=1, high=64)
    clip_reward: bool = setting(False, "Train on rewards clipped to [-1, 1]. Reported returns stay whole.")
    observation_keys: list[str] = setting([], "The keys of a Dict observation that the policy sees; empty is all.")
    critic_keys: list[str] = setting(
        [], "The keys that only the critic sees. With `vector_factory`, empty is `critic` and `privileged_state`."
    )
    terminal_on_life_loss: bool = setting(
        False, "Where `lives` in the info falls, learn as if the episode ended. The game and its score go on."
    )
    atari_preprocessing: bool = setting(True, "Preprocess an Atari game also where ALE's vector class cannot be used.")
    check_seeding: bool = setting(
        True, "Seed the environment's own generators, and refuse one that fixes its seed or follows the order of a set."
    )
    legacy: bool = setting(
        False, "Play the wrappers as they are, score their rewards, and ignore `action_masks()`, as older runs did."
    )

    @property
    def name(self) -> str | None:
        """None if the run has no environment."""
        given = [name for name in (self.id, self.factory, self.vector_factory) if name is not None]
        if len(given) > 1:
            raise BadInput(_EXACTLY_ONE)
        return given[0] if given else None

    def with_kwargs(self, changes: Mapping[str, Any]) -> "EnvConfig":
        return dataclasses.replace(self, kwargs=_merged(self.kwargs, changes))


class Source(Protocol):
    """Where a run's environments come from. It travels to every process that plays."""

    config: EnvConfig
    name: str
    notices: list[str]  # what the user should know of it; `probe` adds to them
    first_observation: Any  # of a single agent, once it is probed

    @property
    def batched(self) -> bool:
        """Whether one object plays many environments. Its episodes may then depend on how many."""

    def probe(self) -> Spec: ...

    def make_stepper(self, spec: Spec, count: int) -> Stepper: ...

    def on(self, device: str) -> "Source":
        """The same, for environments that live on `device` if they can."""

    def rendering(self) -> "Source | None":
        """The same with pictures from `render()`, if it can be asked for them."""


class EnvSource:
    """Makes the configured environment.

    Gymnasium's registry is per process, so the id is looked up once, here, and workers get the result.
    """

    def __init__(self, config: EnvConfig) -> None:
        if config.name is None:
            raise BadInput(_EXACTLY_ONE)
        self.config, self.name = config, config.name
        self._wrappers = [wrapper_for(entry) for entry in config.wrappers]
        self._native: functools.partial[NativeEnvs] | None = None
        self._single: Callable[..., Env]
        self.notices: list[str] = []
        self.first_observation: Any = None
        if config.id is None:
            self._single = import_callable(self.name, "env.factory")
            check_arguments(self._single, self.name, **config.kwargs)
            self._renders = _takes_render_mode(self._single)
        else:
            registered = _look_up(config.id)
            self._single, kwargs = functools.partial(gym.make, registered), config.kwargs
            if not self._wrappers:
                self._native = _native_maker(registered, config.kwargs)
            if atari.is_atari(registered):
                wanted = config.atari_preprocessing and not atari.is_preprocessed_by_user(kwargs, self._wrappers)
                if wanted:
                    self._single, kwargs = functools.partial(atari.make_single, registered), atari.game_keywords(kwargs)
                self.notices += atari.describe(registered, config.kwargs, wanted or self._native is not None)
            if self._native is None:
                of_make = inspect.signature(gym.make).parameters
                own = {name: value for name, value in kwargs.items() if name not in of_make}
                check_arguments(_creator(registered.entry_point), self.name, **registered.kwargs | own)
            entry_point = registered.vector_entry_point if self._native else registered.entry_point
            self._renders = _takes_render_mode(_creator(entry_point))

    @property
    def batched(self) -> bool:
        return self._native is not None

    def on(self, device: str) -> "EnvSource":
        return self

    def rendering(self) -> "EnvSource | None":
        source = copy.copy(self)
        source.config = dataclasses.replace(self.config, kwargs=self.config.kwargs | {"render_mode": "rgb_array"})
        source._native = self._native and functools.partial(self._native, render_mode="rgb_array")
        return source if self._renders else None

    @property
    def takes_threads(self) -> bool:
        """Whether it is ALE's vector class, and the user has left the number of its threads open."""
        is_vector = self._native is not None and self._native.func is atari.make_vector
        return is_vector and "num_threads" not in self.config.kwargs

    def with_threads(self, count: int) -> "EnvSource":
        """With 0, ALE takes one for each game, up to the number of cores."""
        assert self._native and self.takes_threads
        source = copy.copy(self)
        source._native = functools.partial(self._native, num_threads=count)
        return source

    def make(self) -> Env:
        """A copy that shares neither its arguments nor its spaces, with their random generators, with any other."""
        env = self._single(**copy.deepcopy(self.config.kwargs))
        for name in ("observation_space", "action_space") if isinstance(env, gym.Env) else ():
            if isinstance(space := getattr(type(env.unwrapped), name, None), gym.Space):
                vars(env.unwrapped).setdefault(name, copy.deepcopy(space))
        if not (isinstance(env, gym.Env) or is_team(env)):
            raise BadInput(
                f"{self.name} returned a {type(env).__name__}, not a gymnasium.Env or a PettingZoo environment "
                "with `possible_agents` and `observation_space(agent)`. For a batch, use env.vector_factory."
            )
        for wrap in self._wrappers:
            if is_team(env) and isinstance(wrap.func, type) and issubclass(wrap.func, gym.Wrapper):
                raise BadInput(f"env.wrappers: {wrap.func.__name__} is for one agent, but {self.name} is a team.")
            env = wrap.func(env, **copy.deepcopy(wrap.keywords))
        return env

    def make_native(self, count: int) -> NativeEnvs | None:
        """The environment's own vector form, if it has one that hands over final observations as steps."""
        if self._native is None:
            return None
        envs = self._native(num_envs=count, **copy.deepcopy(self._native.keywords))
        if envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def make_stepper(self, spec: Spec, count: int) -> Stepper:
        if native := self.make_native(count):
            return NativeStepper(native, spec)
        envs = [self.make() for _ in range(count)]
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
            raise BadInput(f"{self.name} gives the same environment again and again. Make a new one each time.")
        return TeamStepper(envs, spec) if spec.team else LoopStepper(envs, spec, self.config.terminal_on_life_loss)

    def probe(self) -> Spec:
        """Makes one environment to see its spaces, and resets it to see whether it masks actions."""
        try:
            env = self.make_native(1) or self.make()
        except gym.error.DependencyNotInstalled as error:
            raise _missing_dependency(self.name, error) from None
        config = self.config
        with contextlib.closing(env):
            if is_team(env):
                if config.critic_keys:
                    raise BadInput("env.critic_keys is for a single agent. For a team, see algorithm.critic.")
                return probe_team(env, self.name, config.frame_stack, config.observation_keys)
            if isinstance(env, VectorEnv):
                observations, actions = env.single_observation_space, env.single_action_space
            else:
                observations, actions = env.observation_space, env.action_space
            observations, privileged = split_keys(observations, config.observation_keys, config.critic_keys)
            Spec(observations, actions)  # refuses a space before the environment is asked to sample from it
            match first_reset(env, self.name):
                case (observation, Mapping() as info):
                    self.first_observation = copy.deepcopy(observation)
                    if config.terminal_on_life_loss and LIVES not in info:
                        self.notices.append(f"env.terminal_on_life_loss has no effect: the info has no `{LIVES}`.")
                    self.notices += self._notices(env)
                    return Spec(observations, actions, MASK in info, config.frame_stack, privileged=privileged)
        raise BadInput(f"{self.name}: reset() must return (observation, info), as Gymnasium's does.")

    def _notices(self, env: Env | NativeEnvs) -> Iterator[str]:
        config = self.config
        stacked = (
            config.kwargs.get("stack_num", 1) > 1 if isinstance(env, VectorEnv) else env.has_wrapper_attr("stack_size")
        )
        if stacked and config.frame_stack > 1:
            yield "Warning: the environment stacks frames, and env.frame_stack stacks those again. Set that to 1."
        if config.factory and hasattr(env.unwrapped, "ale"):
            yield "Atari: Stampede adds no preprocessing to an env.factory, so the policy sees what that gives."
        if not isinstance(env, VectorEnv):
            yield from running_statistics(env)


def _merged(values: Any, changes: Any) -> Any:
    if not (isinstance(values, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**values, **{key: _merged(values.get(key), change) for key, change in changes.items()}}


def _look_up(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module, "env.id")
    if name not in gym.registry and importlib.util.find_spec("ale_py"):
        import_module("ale_py", "env.id")  # registers the Atari games
    if name in gym.registry:
        return gym.registry[name]
    if versions := [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]:
        return max(versions, key=lambda spec: spec.version or 0)
    if name.startswith("ALE/") and not importlib.util.find_spec("ale_py"):
        raise BadInput(f"{name} needs the atari extra: pip install 'stampede-rl[atari]'")
    raise BadInput(f"env.id: there is no environment {name}.{nearest(name, gym.registry)}")


def _creator(entry_point: Any) -> Any:
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except gym.error.DependencyNotInstalled as error:
        raise _missing_dependency(entry_point, error) from None
    except ModuleNotFoundError as error:
        if not entry_point.startswith("gymnasium."):
            raise
        raise _missing_dependency(entry_point, error) from None


def _missing_dependency(name: str, error: Exception) -> BadInput:
    if "mujoco" in f"{name} {error}".lower():
        return BadInput(f"{name} needs the mujoco extra: pip install 'stampede-rl[mujoco]'")
    return BadInput(f"{name} lacks a dependency: {error}")


def loses_steps(vector_class: Any) -> bool:
    """In this class of Gymnasium 1.4.0, each reset of one environment makes all the others lose a step."""
    names = [kind.__name__ for kind in getattr(vector_class, "__mro__", ())]
    return "FunctionalJaxVectorEnv" in names and gym.__version__ == "1.4.0"


def _native_maker(registered: EnvSpec, kwargs: dict[str, Any]) -> functools.partial[NativeEnvs] | None:
    """Makes the registered vector class, unless there is none or it does not take `kwargs`."""
    if registered.vector_entry_point is None or registered.additional_wrappers:
        return None
    creator = _creator(registered.vector_entry_point)
    if loses_steps(creator) or not set(kwargs) <= set(inspect.signature(creator).parameters):
        return None
    if atari.is_atari(registered):
        return functools.partial(atari.make_vector, registered, **kwargs)
    return functools.partial(gym.make_vec, registered, **kwargs)


def _takes_render_mode(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
