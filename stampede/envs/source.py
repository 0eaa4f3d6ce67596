"""Finding the user's environment, and making copies of it in any process."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from stampede.envs.batch import EnvBatch
from stampede.envs.batched.flat import FlatBatch
from stampede.envs.batched.gymnasium import GymnasiumBatch
from stampede.envs.config import EXACTLY_ONE, EnvConfig
from stampede.envs.single.copies import Copies
from stampede.envs.single.copy_process import CopyProcess
from stampede.envs.single.making import kind_of_copy, make_raw, make_wrapped
from stampede.envs.single.processes import CopyProcesses, ProcessSettings
from stampede.envs.single.seeding import first_reset
from stampede.envs.single.team import is_team, probe_team
from stampede.envs.spec import MASK, Spec, split_keys
from stampede.envs.steps.goals import has_goals, why_no_hindsight
from stampede.envs.steps.info import LIVES
from stampede.envs.suites import atari, control_suite
from stampede.envs.suites.atari import Env, NativeEnvs
from stampede.envs.suites.registry import creator_of, look_up, missing_dependency, native_maker, takes_render_mode
from stampede.envs.trials.hash_order import Recipe
from stampede.envs.trials.modules import Modules, modules_of
from stampede.envs.trials.random_play import take_one_step
from stampede.envs.trials.timing import StepTime, time_steps
from stampede.envs.wrapping.adjustments import Adjustments, adjustments_for, by_place, check_no_normalizer_is_left
from stampede.envs.wrapping.conversion import Conversion, conversion_for
from stampede.envs.wrapping.effects import effects_of
from stampede.envs.wrapping.layers import names_of, wrapped, wrapper_for
from stampede.envs.wrapping.masks import has_masks_method, with_masks
from stampede.errors import BadInput
from stampede.importing import check_arguments, import_callable

__all__ = ["EnvConfig", "EnvSource", "Source"]


class Source(Protocol):
    """Where a run's environments come from. It travels to every process that plays."""

    config: EnvConfig
    name: str
    processes: ProcessSettings | None  # if each copy has a process of its own
    notices: list[str]  # what the user should know of it; `probe` adds to them
    # `probe` finds these:
    adjustments: Adjustments
    conversion: Conversion
    shows_generators: bool  # whether its random generators are Python objects in this process
    step_time: StepTime
    why_no_hindsight: str  # empty if its goals can be relabelled

    @property
    def batched(self) -> bool:
        """Whether one object plays many environments. Its episodes may then depend on how many."""

    def probe(self) -> Spec: ...

    def recipe(self) -> Recipe: ...

    def make_batch(self, spec: Spec, count: int) -> EnvBatch: ...

    def on(self, device: str) -> "Source":
        """The same, for environments that live on `device` if they can."""

    def rendering(self) -> "Source | None":
        """The same with pictures from `render()`, if it can be asked for them."""


class EnvSource:
    """Makes the configured environment.

    Gymnasium's registry is per process, so the id is looked up once, here, and workers get the result.
    """

    processes: ProcessSettings | None = None
    step_time, modules = StepTime(), Modules([], [])
    why_no_hindsight = "that needs single environments of Gymnasium"

    def __init__(self, config: EnvConfig) -> None:
        if config.name is None:
            raise BadInput(EXACTLY_ONE)
        self.config, self.name = config, config.name
        self._wrappers = [wrapper_for(entry) for entry in config.wrappers]
        self._native: functools.partial[NativeEnvs] | None = None
        self._single: Callable[..., Env]
        self.notices: list[str] = []
        self.adjustments, self.conversion, self.shows_generators = Adjustments(), Conversion(), False
        self._names: list[tuple[str, str]] = []
        if config.id is None:
            self._single = import_callable(self.name, "env.factory")
            check_arguments(self._single, self.name, **config.kwargs)
            self._renders = takes_render_mode(self._single)
        else:
            if task := control_suite.look_up(config.id, config.pixels):
                self.notices += control_suite.describe(config.pixels, config.kwargs)
            registered = task or look_up(config.id)
            if atari.is_atari(registered) and not config.legacy:
                self.config = config = _with_whole_scores(config)
            self._single, kwargs = functools.partial(gym.make, registered), config.kwargs
            has_masks = not config.legacy and hasattr(creator_of(registered.entry_point), "action_masks")
            if not (self._wrappers or has_masks):
                self._native = native_maker(registered, config.kwargs)
            if atari.is_atari(registered):
                wanted = config.atari_preprocessing and not atari.is_preprocessed_by_user(kwargs, self._wrappers)
                if wanted:
                    self._single, kwargs = functools.partial(atari.make_single, registered), atari.game_keywords(kwargs)
                self.notices += atari.describe(registered, config.kwargs, wanted or self._native is not None)
            if self._native is None:
                of_make = inspect.signature(gym.make).parameters
                own = {name: value for name, value in kwargs.items() if name not in of_make}
                check_arguments(creator_of(registered.entry_point), self.name, **registered.kwargs | own)
            entry_point = registered.vector_entry_point if self._native else registered.entry_point
            self._renders = takes_render_mode(creator_of(entry_point))

    @property
    def batched(self) -> bool:
        return self._native is not None

    def on(self, device: str) -> "EnvSource":
        return self

    def rendering(self) -> "EnvSource | None":
        source = copy.copy(self)
        source.config = dataclasses.replace(self.config, kwargs=self.config.kwargs | {"render_mode": "rgb_array"})
        source.processes = None
        source._native = self._native and functools.partial(self._native, render_mode="rgb_array")
        return source if self._renders else None

    def one_by_one(self) -> "EnvSource":
        """The same without the environment's own vector class."""
        source = copy.copy(self)
        source._native = None
        return source

    def recipe(self) -> Recipe:
        return Recipe(self._single, self.config.kwargs, self._wrappers, self._names)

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

    def in_processes(self, settings: ProcessSettings) -> "EnvSource":
        """The same with a process for each copy, and so without the environment's own vector class."""
        source = self.one_by_one()
        source.processes = settings
        return source

    @property
    def make(self) -> Callable[[], Env]:
        """Makes one copy. It can be sent to a process that has not imported torch."""
        return functools.partial(make_wrapped, self._make_raw, self._wrappers, self.adjustments)

    def make_native(self, count: int) -> NativeEnvs | None:
        """The environment's own vector form, if it has one that hands over final observations as steps."""
        if self._native is None:
            return None
        envs = self._native(num_envs=count, **copy.deepcopy(self._native.keywords))
        if envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def make_batch(self, spec: Spec, count: int) -> EnvBatch:
        if native := self.make_native(count):
            return FlatBatch(GymnasiumBatch(native), spec, self.config, count, device=None)
        if self.processes:
            process = CopyProcess(kind_of_copy(spec), self.make, self.modules.libraries, spec, self.config)
            return CopyProcesses(process, count, self.processes)
        envs = [self.make() for _ in range(count)]
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
            raise BadInput(f"{self.name} gives the same environment again and again. Make a new one each time.")
        return self._copies(envs, spec)

    def probe(self) -> Spec:
        """Makes one environment, to see its spaces, whether it masks actions, and what its wrappers do."""
        try:
            raw: Any = self.make_native(1) or self._make_raw()
        except gym.error.DependencyNotInstalled as error:
            raise missing_dependency(self.name, error) from None
        with contextlib.closing(env := wrapped(raw, self._wrappers)):
            self.shows_generators = not isinstance(env, VectorEnv)
            self._names = names_of(env, self._single, self._wrappers)
            self.modules = modules_of(module for module, _ in self._names)
            spec, info = self._spec_of(env)
            if self.shows_generators and not self.config.legacy:
                spec = self._adjust(raw, env, spec)
            self.notices += [*self.adjustments.describe(), *(() if spec.team else self._notices(env, info))]
        return spec

    def _adjust(self, raw: Env, env: Env, spec: Spec) -> Spec:
        """Decides what is changed in each copy, times a few steps, and returns the spaces after the changes."""
        if masks := has_masks_method(env, spec):
            spec = self._spec_of(with_masks(env))[0]
        effects = effects_of(
            env, lambda same: take_one_step(self._copies([with_masks(same) if masks else same], spec), spec)
        )
        self.adjustments = dataclasses.replace(adjustments_for(env, effects), masks=masks)
        self.conversion = conversion_for(raw, env, effects, self.adjustments.removed, spec)
        if has_goals(spec.observations) and not spec.team:
            layers = zip(by_place(env).items(), effects, strict=True)
            kept = [(layer, effect) for (place, layer), effect in layers if place not in self.adjustments.removed]
            self.why_no_hindsight = why_no_hindsight(env, spec, kept)
        check_no_normalizer_is_left(env := self.adjustments.apply(env))
        spec = self._spec_of(env)[0] if self.adjustments.removed else spec
        config = dataclasses.replace(self.config, check_seeding=False)  # which would cost a second reset
        self.step_time = time_steps(Copies(kind_of_copy(spec), [env], spec, config), spec)
        return spec

    def _spec_of(self, env: Any) -> tuple[Spec, Mapping[str, Any]]:
        """With the first info of a single agent."""
        config = self.config
        if is_team(env):
            if config.critic_keys:
                raise BadInput("env.critic_keys is for a single agent. For a team, see algorithm.critic.")
            return probe_team(env, self.name, config.frame_stack, config.observation_keys), {}
        if isinstance(env, VectorEnv):
            observations, actions = env.single_observation_space, env.single_action_space
        else:
            observations, actions = env.observation_space, env.action_space
        observations, privileged = split_keys(observations, config.observation_keys, config.critic_keys)
        Spec(observations, actions)  # refuses a space before the environment is asked to sample from it
        match first_reset(env, self.name):
            case (_, Mapping() as info):
                return Spec(observations, actions, MASK in info, config.frame_stack, privileged=privileged), info
        raise BadInput(f"{self.name}: reset() must return (observation, info), as Gymnasium's does.")

    @property
    def _make_raw(self) -> Callable[[], Env]:
        return functools.partial(make_raw, self.name, self._single, self.config.kwargs)

    def _copies(self, envs: list[Env], spec: Spec) -> Copies:
        return Copies(kind_of_copy(spec), envs, spec, self.config)

    def _notices(self, env: Env | NativeEnvs, info: Mapping[str, Any]) -> Iterator[str]:
        config = self.config
        if config.terminal_on_life_loss and LIVES not in info:
            yield f"env.terminal_on_life_loss has no effect: the info has no `{LIVES}`."
        stacked = (
            config.kwargs.get("stack_num", 1) > 1 if isinstance(env, VectorEnv) else env.has_wrapper_attr("stack_size")
        )
        if stacked and config.frame_stack > 1:
            yield "The environment stacks frames, and env.frame_stack stacks those again. Set that to 1 to save time."
        if config.factory and hasattr(env.unwrapped, "ale"):
            yield "Atari: Stampede adds no preprocessing to an env.factory, so the policy sees what that gives."


def _with_whole_scores(config: EnvConfig) -> EnvConfig:
    kwargs = {name: value for name, value in config.kwargs.items() if name not in atari.SETTINGS_FOR_KEYWORDS}
    settings: Any = {key: True for name, key in atari.SETTINGS_FOR_KEYWORDS.items() if config.kwargs.get(name)}
    return dataclasses.replace(config, kwargs=kwargs, **settings)
