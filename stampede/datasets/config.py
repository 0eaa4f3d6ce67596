"""Which logged data a run learns from, and for how long."""

from dataclasses import dataclass

from stampede.settings import setting


@dataclass
class DatasetConfig:
    """Logged data, for CQL or DQN."""

    path: str | None = setting(None, "A Minari id or folder, or a D4RL-layout `.npz` or `.hdf5` file.")
    offline_updates: int | None = setting(
        None, "Updates on the dataset alone before actors start; `null` never starts them.", low=0
    )
    share: float = setting(0.5, "From then on, the share of each batch that is the dataset's.", low=0, high=1)
    clip_actions: bool = setting(False, "Clip logged actions to their bounds instead of refusing them.")
    timeouts_win: bool = setting(False, "A row with both `timeouts` and `terminals` set was cut, not terminated.")
    action_count: int | None = setting(None, "For a D4RL file without an environment: Discrete actions.", low=1)
    action_low: list[float] = setting([], "Or the lower bounds of Box actions: one number, or one for each.")
    action_high: list[float] = setting([], "Their upper bounds.")
    observation_count: int | None = setting(None, "The same for Discrete observations; otherwise a Box.", low=1)
