"""Finding the user's environment, and making copies of it in any process."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import psutil
from gymnasium.vector import AutoresetMode, VectorEnv

from stampede.envs.batch import EnvBatch
from stampede.envs.batched.flat import FlatBatch
from stampede.envs.batched.gymnasium import GymnasiumBatch
from stampede.envs.config import EXACTLY_ONE, EnvConfig
from stampede.envs.single.copies import Copies
from stampede.envs.single.copy_process import CopyProcess
from stampede.envs.single.making import batch_of_one, kind_of_copy, make_raw, make_wrapped
from stampede.envs.single.processes import CopyProcesses, ProcessSettings
from stampede.envs.single.seeding import first_reset
from stampede.envs.single.team import is_team, probe_team
from stampede.envs.spec import MASK, Spec, split_keys
from stampede.envs.steps.goals import has_goals, why_no_hindsight
from stampede.envs.steps.info import LIVES
from stampede.envs.suites import atari, control_suite
from stampede.envs.suites.atari import Env, NativeEnvs
from stampede.envs.suites.registry import creator_of, look_up, missing_dependency, native_maker, takes_render_mode
from stampede.envs.trials.module_values import changed_values
from stampede.envs.trials.modules import Modules, modules_of
from stampede.envs.trials.random_play import take_one_step
from stampede.envs.trials.timing import StepTime, time_steps
from stampede.envs.trials.used_code import UsedCode, code_used_by
from stampede.envs.wrapping.adjustments import Adjustments, adjustments_for, by_place, check_no_normalizer_is_left
from stampede.envs.wrapping.conversion import Conversion, conversion_for
from stampede.envs.wrapping.effects import effects_of
from stampede.envs.wrapping.layers import names_of, wrapped, wrapper_for
from stampede.envs.wrapping.masks import has_masks_method, with_masks
from stampede.errors import BadInput
from stampede.importing import check_arguments, import_callable


class Source(ABC):
    """Where a run's environments come from. It travels to every process that plays."""

    batched = False  # whether one object plays many environments, whose episodes may then depend on how many
    takes_threads = False  # whether `with_threads` can give its emulators more threads
    processes: ProcessSettings | None = None  # if each copy has a process of its own
    makers: Sequence[Callable[..., Any]] = ()  # the factory and the wrappers

    # `probe` finds these:
    code: Sequence[tuple[str, str]] = ()  # the module and the name of each class and function that it is made of
    shows_generators = False  # whether its random generators are Python objects in this process
    step_time = StepTime()
    why_lanes_wait = ""  # if its lanes never all move at once, a name for the cause, such as "a turn-based game"
    why_no_hindsight = "that needs single environments of Gymnasium"  # empty if its goals can be relabelled

    def __init__(self, config: EnvConfig) -> None:
        if config.name is None:
            raise BadInput(EXACTLY_ONE)
        self.config, self.name = config, config.name
        self.notices: list[str] = []  # what the user should know of it
        self.adjustments, self.conversion = Adjustments(), Conversion()

    @abstractmethod
    def probe(self) -> Spec: ...

    @abstractmethod
    def make_batch(self, spec: Spec, count: int) -> EnvBatch: ...

    def small_batch_maker(self, spec: Spec) -> Callable[[], EnvBatch]:
        """A function that makes as few environments as will do, and that a check can send to a new process."""
        return functools.partial(self.make_batch, spec, 2)

    def used_code(self) -> UsedCode:
        named = [getattr(each, "__module__", "") for each in self.makers] + [module for module, _ in self.code]
        return code_used_by([self.makers, self.code, self.config.kwargs], named)

    def changed_values(self, code: object) -> list[str] | None:
        """Those that a script has changed in the simulator's files. None if a new process cannot load `code`."""
        used = self.used_code() if self.config.check_values else UsedCode([], set())
        return changed_values(code, used, self.probe)

    def for_a_trial(self, count: int) -> tuple["Source", int]:
        """A source and a number of environments with which a check can play, where it would like `count` of them."""
        return self, count

    def on(self, device: str) -> Self:
        """This source with its environments on `device`, if they can live there."""
        return self

    def with_threads(self, count: int) -> Self:
        return self

    def rendering(self) -> Self | None:
        """This source with pictures from `render()`, if it can be asked for them."""
        return None

    def close(self) -> None:  # noqa: B027
        """Closes any environments that `probe` has kept, and that nobody has taken since."""


class EnvSource(Source):
    """Makes the environment of `env.id` or `env.factory`.

    Gymnasium's registry is per process, so the id is looked up once, here, and workers get the result.
    """

    modules = Modules([], [])

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self._wrappers = [wrapper_for(entry) for entry in config.wrappers]
        self._native: functools.partial[NativeEnvs] | None = None
        self._single: Callable[..., Env]
        if config.id is None:
            self._single = import_callable(self.name, "env.factory")
            check_arguments(self._single, self.name, **config.kwargs)
            creator = self._single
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
            creator = creator_of(entry_point)
        self._renders, self.makers = takes_render_mode(creator), [creator, *self._wrappers]
        self.batched = self._native is not None
        is_ale_s_vector_class = self._native is not None and self._native.func is atari.make_vector
        self.takes_threads = is_ale_s_vector_class and "num_threads" not in self.config.kwargs

    def rendering(self) -> Self | None:
        source = self._with_native(render_mode="rgb_array")
        source.config, source.processes = self.config.with_kwargs({"render_mode": "rgb_array"}), None
        return source if self._renders else None

    def with_threads(self, count: int) -> Self:
        """With 0, ALE takes a thread for each game, up to the number of cores."""
        return self._with_native(num_threads=count) if self.takes_threads else self

    def one_by_one(self, processes: ProcessSettings | None = None) -> Self:
        """This source without the environment's own vector class, and perhaps with a process for each copy."""
        source = copy.copy(self)
        source._native, source.batched, source.takes_threads, source.processes = None, False, False, processes
        return source

    @property
    def make(self) -> Callable[[], Env]:
        """Makes one copy. It can be sent to a process that has not imported torch."""
        return functools.partial(make_wrapped, self._make_raw, self._wrappers, self.adjustments)

    @functools.cached_property
    def why_a_new_process_differs(self) -> str | None:
        changed = self.changed_values(self.make)
        if changed is None:
            return "it cannot be loaded in another process"
        return f"{changed[0]} would have another value in another process" if changed else None

    def small_batch_maker(self, spec: Spec) -> Callable[[], EnvBatch]:
        return functools.partial(batch_of_one, self.make, spec, self.config)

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
        children = psutil.Process().children()
        try:
            raw: Any = self.make_native(1) or self._make_raw()
        except gym.error.DependencyNotInstalled as error:
            raise missing_dependency(self.name, error) from None
        with contextlib.closing(env := wrapped(raw, self._wrappers)):
            self.shows_generators = not isinstance(env, VectorEnv)
            self.code = names_of(env, self._single, self._wrappers)
            self.modules = modules_of(module for module, _ in self.code)
            spec, info = self._spec_of(env)
            self.why_lanes_wait = "a turn-based game" if spec.turns else ""
            if self.shows_generators and not self.config.legacy:
                spec = self._adjust(raw, env, spec, children)
            self.notices += [*self.adjustments.describe(), *(() if spec.team else self._notices(env, info))]
        return spec

    def _adjust(self, raw: Env, env: Env, spec: Spec, children: list[psutil.Process]) -> Spec:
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
        self.step_time = time_steps(Copies(kind_of_copy(spec), [env], spec, config), spec, children)
        return spec

    def _spec_of(self, env: Any) -> tuple[Spec, Mapping[str, Any]]:
        """The environment's spec, and the info of its first reset, which is empty for a team."""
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

    def _with_native(self, **kwargs: Any) -> Self:
        source = copy.copy(self)
        source._native = self._native and functools.partial(self._native, **kwargs)
        return source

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
