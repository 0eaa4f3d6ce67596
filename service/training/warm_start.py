"""Starting a new run from the best policy of another, and from its critics where they fit."""

import copy
import dataclasses
from collections.abc import Callable, Collection

import torch
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.datasets.decisions.files import is_decision_log
from stampede.envs.spaces.resizing import with_rows_of
from stampede.envs.spec import Spec
from stampede.envs.wrapping.conversion import Conversion
from stampede.errors import BadInput
from stampede.importing import is_transient
from stampede.learner.statistics import normalizers_of
from stampede.networks.inputs import input_for
from stampede.networks.moments import Moments
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.rewards.saved import reward_moments, reward_statistics, without_fixed_length, without_scaler
from stampede.policies.actor_critic import ActorCritic
from stampede.policies.base import ModelPolicy, Policy
from stampede.policies.converted import Converted
from stampede.policies.mixture import fitted_weights
from stampede.policies.weights import Weights
from stampede.service.config.schema import Config, keys
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.legacy.versions import apply_versions
from stampede.service.trained.log_units import conversion_for_decision_log
from stampede.service.trained.opening import StoredPolicy
from stampede.service.training.changed_scales import CERTAIN, POSSIBLE, Played, has_changed, refit
from stampede.service.training.imitation import copy_parts, imitate
from stampede.tensors import Tensors

# Besides all settings under `model`, these settings of an algorithm decide what its stored weights mean.
_OF_POLICY = ("dueling", "quantiles", "shared_torso", "critic", "normalize_observations", "zero_margin")
_OF_CRITICS = ("atoms", "critic_width", "layer_norm", "normalize_rewards", "rescale_values")
_MAY_DIFFER = ("model.widen", *(f"algorithm.{name}" for name in ("normalize_observations", *_OF_CRITICS)))

Seen = Tensors | Callable[[Policy, int | None], Played]
"""The rows of some of a dataset's episodes, or else a function that plays a few within a budget of steps.

A run whose environments are clients has neither.
"""


class WarmStart:
    def __init__(self, run: str) -> None:
        try:
            self._stored = stored = StoredPolicy(folder := RunFolder.of_run(run), "best")
            checkpoints = Checkpoints(folder, 1)
            has_best = stored.which == "best" and checkpoints.has_best
            saved = checkpoints.read_best() if has_best else checkpoints.read_learner()
        except BadInput as error:
            raise BadInput(f"run.init_from: {error}") from None
        self._config, self._weights = stored.config, stored.file.weights.arrays
        self._name, self.spec = folder.name, stored.file.spec
        self.state: Arrays = saved.state if saved else {}
        self._keeps_critics, self._has_own_critic = True, False
        self._budget: int | None = None
        self._changed: set[str] = set()  # the observation parts whose unit or level is new
        self._other_algorithm = self._has_log = False
        self._conversion: Conversion | None = None  # between the earlier policy and a decision log
        self._agreement: float | None = None  # with the earlier policy, if that had to be imitated

    def inherit(self, config: Config, given: Collection[str]) -> None:
        """Takes over the settings that shape the networks, except those that the user has `given`.

        Exploration starts where its schedule would end, or the first steps would be random ones.
        """
        earlier = {key.name: key.value for key in keys(self._config)}
        if "algorithm.layer_norm" in earlier:  # IQL's and CQL's twin critics fit a SAC without atoms
            earlier.setdefault("algorithm.atoms", None)
        if "head.weight" in self._weights:  # and their policies one without a margin
            earlier.setdefault("algorithm.zero_margin", 0.0)
        standardises = any(name.startswith("observations.") for name in self._weights)
        for key in keys(config):
            section, _, name = key.name.partition(".")
            if key.name not in earlier or not (section == "model" or name in _OF_POLICY + _OF_CRITICS):
                continue
            value = standardises if name == "normalize_observations" else earlier[key.name]
            if key.name not in given:
                setattr(getattr(config, section), name, value)
            elif key.value != value and not (is_transient(value) or key.name in _MAY_DIFFER):
                raise self._misfit(f"{key.name} was {value} there, and is {key.value} here. Leave it out")
        if "model.encoder" not in given:
            self._stored.check_code("model.")
        config.model.widen, self._budget = False, config.run.steps
        apply_versions(config)
        config.algorithm.skip_early_exploration(given)

    def prepare_for(self, config: Config) -> None:
        """Notes how the new run differs. Values that were learnt under other settings would mean something else."""
        there, here = vars(self._config.algorithm), vars(config.algorithm)
        self._other_algorithm = there["name"] != here["name"]
        self._has_log = is_decision_log(config.dataset.path)
        logs = None if config.env.name else config.dataset.path
        self._conversion = conversion_for_decision_log(self._stored.folder, logs)
        if any(there[name] != here[name] for name in _OF_CRITICS if name in there and name in here):
            self._keeps_critics, self.state = False, {}

    def spec_for(self, spec: Spec, max_rows: int | None) -> Spec:
        """The earlier run's spec, whose order of agents the weights depend on, with the new bounds where they fit.

        A policy acts between -1 and 1, so a Box of actions may have other finite bounds. Sets may have more rows.
        """
        if self._conversion:
            return spec
        earlier, model = with_rows_of(self.spec, spec, max_rows), self._config.model
        spec = dataclasses.replace(spec, sets=earlier.sets)
        if self._other_algorithm and not (spec.privileged or spec.team):
            earlier = earlier.with_critic("own")
        boxes = [each for each in (spec.actions, earlier.actions) if isinstance(each, spaces.Box) and each.is_bounded()]
        actions = spec.actions if len(boxes) == 2 and boxes[0].shape == boxes[1].shape else earlier.actions
        inputs = [[input_for(part, model) for part in each.parts] for each in (spec, earlier)]
        observations = spec.observations if inputs[0] == inputs[1] and not earlier.columns else earlier.observations
        if not spec.fits(dataclasses.replace(earlier, actions=actions)):
            raise self._misfit(f"its spaces are {earlier}, and here they are {spec}")
        columns = earlier.columns or spec.columns
        return dataclasses.replace(earlier, observations=observations, actions=actions, columns=columns)

    def load_into(self, policy: Policy, seen: Seen | None) -> None:
        """Gives `policy` the earlier weights or, if they are those of another kind of network, the same decisions."""
        can_imitate = self._other_algorithm and not (policy.spec.team or policy.memory_size)
        had_margin = getattr(self._config.algorithm, "zero_margin", 0) and 0 in self.spec.action_tree.low
        differs = self._conversion or (can_imitate and (had_margin or self._misfit_of(policy)))
        if seen is not None and isinstance(policy, ModelPolicy) and differs:
            self._imitate(policy, seen)
        elif misfit := self._misfit_of(policy):
            raise misfit
        else:
            self._take_over(policy, seen)

    def _imitate(self, policy: ModelPolicy, seen: Seen) -> None:
        if not seen:
            raise self._misfit(
                "its network is of another kind, and with env.external there is no play to imitate it on"
            )
        self._keeps_critics, self.state = False, {}
        spec = (self.spec if self._conversion else policy.spec).with_critic("own")
        teacher = self._config.algorithm.policy(spec, policy.model)
        if misfit := self._misfit_of(teacher, may_lack="observations."):  # those that only a critic saw
            raise misfit
        if self._conversion:
            self._load_weights(teacher)
        else:
            if not callable(seen):
                teacher.calibrate(seen)
            self._take_over(teacher, seen)
        copied = copy_parts(policy, teacher, ("torso.",) if self._conversion else ("torso.", "observations."))
        if callable(seen):
            seen = {key: rows.transpose(0, 1).flatten(0, 1) for key, rows in seen(teacher, self._budget).rows.items()}
        teacher = Converted(teacher, self._conversion) if self._conversion else teacher
        self._agreement = imitate(policy, teacher, seen, copied)

    def _take_over(self, policy: Policy, seen: Seen | None) -> None:
        """Loads the earlier weights, and measures anew the statistics of whatever has a new unit or level.

        They are measured on a few episodes. With a dataset, `policy` already has that one's statistics.
        """
        measured, played = copy.deepcopy(normalizers_of(policy)), None
        self._load_weights(policy)
        if callable(seen) and (measured or reward_statistics(self.state)):
            played = self._refit_by_playing(policy, measured, lambda each: seen(each, self._budget))
        elif not self._has_log:  # a served policy has got its observations in the units that it knows
            self._changed = refit(policy, measured, CERTAIN)
        if reward_statistics(self.state):
            self._check_rewards(played.rows if played else None)

    def _refit_by_playing(
        self, policy: Policy, measured: list[ObservationNormalizer], play: Callable[[Policy], Played]
    ) -> Played:
        """Refits what has certainly changed, and the rest only if the policy then earns more. Returns its play."""
        played = play(policy)
        for normalizer in measured:
            normalizer.calibrate(played.rows)
        self._changed = refit(policy, measured, CERTAIN)
        played, trial = play(policy) if self._changed else played, copy.deepcopy(policy)
        if (doubtful := refit(trial, measured, POSSIBLE)) and (tried := play(trial)).mean_return > played.mean_return:
            policy.load_state_dict(trial.state_dict())
            self._changed, played = self._changed | doubtful, tried
        return played

    def _check_rewards(self, rows: Tensors | None) -> None:
        """Drops the earlier statistics of rewards if those have changed. The critics stay, as they are unitless."""
        if not rows or _rewards_have_changed(rows, *reward_moments(self.state)):
            self.state = without_scaler(self.state)
        else:
            self.state = without_fixed_length(self.state)  # the episodes may have another one now

    def _misfit_of(self, policy: Policy, may_lack: str = "clock.") -> BadInput | None:
        """The error, if the earlier weights do not give `policy` the same decisions. PPO's critic may be left over."""
        own = Weights.of(policy, 0).arrays
        earlier = fitted_weights(self._weights, own)
        names = {*own, *(name for name in earlier if not name.startswith((may_lack, *ActorCritic.critic_prefixes)))}
        acting = [name for name in names if not name.startswith(("clock.", *policy.critic_prefixes))]
        if not (misfits := _misfits(acting, own, earlier)):
            return None
        name, shapes = misfits[0], [arrays.get(misfits[0]) for arrays in (earlier, own)]
        there, here = ("missing" if array is None else f"of shape {list(array.shape)}" for array in shapes)
        return self._misfit(
            f"the network's {name} is {there} in its {self._config.algorithm.name} policy, and {here} here"
        )

    def _load_weights(self, policy: Policy) -> None:
        own = Weights.of(policy, 0)
        earlier = fitted_weights(self._weights, own.arrays)
        of_critic = {name for name in own.arrays | earlier if name.startswith(policy.critic_prefixes)}
        acting = {name for name in own.arrays if not name.startswith("clock.")} - of_critic
        self._has_own_critic = bool(of_critic) and self._keeps_critics and not _misfits(of_critic, own.arrays, earlier)
        taken = acting | (of_critic if self._has_own_critic else set())
        dataclasses.replace(own, arrays=own.arrays | {name: earlier[name] for name in taken}).copy_into(policy)

    def describe(self) -> str:
        refitted = f" The unit or level of {', '.join(sorted(self._changed))} has changed, and is measured anew."
        described = f"It starts from the best policy of {self._name}, with that run's network and normalisers."
        if self._agreement is not None:
            described += f" It has learnt to imitate that policy, and agrees in {self._agreement:.1%} of states."
        return described + refitted * bool(self._changed)

    def describe_critics(self, taken: bool) -> str:
        """`taken` says whether the learner found critics that fit it in `state`."""
        kept = taken or self._has_own_critic
        return " It starts with the earlier critics." if kept else " No earlier critic fits, so any critic starts anew."

    def _misfit(self, problem: str) -> BadInput:
        return BadInput(f"run.init_from: {self._name} does not fit this run: {problem}.")


def _rewards_have_changed(rows: Tensors, means: Array, variances: Array) -> bool:
    rewards, played = (values.reshape(-1, len(means)).T for values in (rows["reward"], ~rows["final"]))
    for reward, counted, mean, variance in zip(rewards, played, *map(torch.tensor, (means, variances)), strict=True):
        (now := Moments(())).add_winsorized(reward, counted)
        if has_changed(mean, variance.sqrt(), now.mean, now.std, CERTAIN):
            return True
    return False


def _misfits(names: Collection[str], own: Arrays, earlier: Arrays) -> list[str]:
    return sorted(
        name for name in names if not (name in own and name in earlier and own[name].shape == earlier[name].shape)
    )
