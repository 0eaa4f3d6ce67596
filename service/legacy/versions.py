"""The one place that knows what `model.input_version` and `dataset.input_version` mean.

Each earlier version is a subclass of the settings. It names the parts that take the place of today's.
"""

from typing import Any, ClassVar

from stampede.algorithms import dqn, sac
from stampede.algorithms.iql import IQL
from stampede.algorithms.ppo import PPO
from stampede.datasets.config import DatasetConfig
from stampede.envs.spaces.actions import ActionTree
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.encoders import nature_padding
from stampede.networks.inputs import guessed_input, plain_input
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.rewards.team import for_agents
from stampede.policies.mixture import MixturePolicy
from stampede.service.config.schema import Config
from stampede.service.legacy import algorithms, networks


class ModelV2(ModelConfig):
    finds_padded_sets = False
    policy_statistics: ClassVar[tuple[str, ...]] = ("returns", "reward_sizes")
    replacements: ClassVar[dict[Any, Any]] = {
        guessed_input: networks.input_v2,
        nature_padding: lambda sides: (0, 0, 0, 0),
        ActionTree: networks.ActionTreeV2,
        ObservationNormalizer: networks.NormalizerV2,
        for_agents: lambda make, agents: networks.RootMeanSquare(),
        MixturePolicy: algorithms.MeanCloningPolicy,
        PPO: algorithms.UncentredPPO,
        IQL: algorithms.PlainIQL,
        dqn.standardises: algorithms.dqn_standardises_v2,
    }

    def tracks_statistics(self, has_dataset: bool) -> bool:
        return not has_dataset


class ModelV1(ModelConfig):
    finds_padded_sets = False
    policy_statistics = ("returns",)
    replacements = ModelV2.replacements | {
        guessed_input: plain_input,
        ActionTree: networks.ActionTreeV1,
        ObservationNormalizer: networks.NormalizerV1,
        dqn.standardises: lambda config, model: False,
    }

    def tracks_statistics(self, has_dataset: bool) -> bool:
        return False


class DatasetV2(DatasetConfig):
    refuses_doubts = interprets_keys = drops_blank_rows = compares_float64 = False


def apply_versions(config: Config) -> None:
    """Gives `config.model` and `config.dataset` the classes that their versions ask for."""
    model, dataset, algorithm = config.model, config.dataset, config.algorithm
    config.model = {1: ModelV1, 2: ModelV2, 3: ModelConfig}[model.input_version](**vars(model))
    config.dataset = {2: DatasetV2, 3: DatasetConfig}[dataset.input_version](**vars(dataset))
    if model.input_version == 1 and isinstance(algorithm, sac.Config):
        raise BadInput("SAC needs model.input_version 2 or later.")
    if model.input_version == 1 and isinstance(algorithm, dqn.Config) and algorithm.normalize_observations:
        raise BadInput("DQN standardises observations only with model.input_version 2 or later.")
