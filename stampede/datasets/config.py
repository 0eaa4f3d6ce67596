"""Which logged data a run learns from, and for how long."""

from dataclasses import dataclass, field
from typing import ClassVar

from stampede.settings import setting


@dataclass
class ColumnsConfig:
    """Which columns of a CSV or Parquet table hold what. Each row is one decision."""

    episode: list[str] = setting([], "The column, or the columns, that name the episode.")
    observations: list[str] = setting([], "What was known before the decision: numbers, flags or text.")
    action: list[str] = setting(
        [], "What was decided. Several columns make a Dict action, or a Box if all are numbers."
    )
    reward: str | None = setting(None, "What the decision earned.")
    time: str | None = setting(None, "Numbers or dates that order an episode's rows; `null` keeps the file's order.")
    terminal: str | None = setting(
        None, "True where nothing can follow. Without it, an episode's last row is truncated."
    )
    timeout: str | None = setting(None, "True where the episode was truncated.")
    categories: list[str] = setting([], "Observations or actions that hold codes, whatever they look like.")
    action_mask: list[str] = setting(
        [], "A column that lists the allowed actions, or a column of flags for each action."
    )


@dataclass
class DatasetConfig:
    """Logged data, for any algorithm but PPO."""

    path: str | None = setting(
        None,
        "A CSV or Parquet table (a file, folder, pattern or URI), a decision log's folder, a Minari id or folder, or a "
        "D4RL-layout file.",
    )
    offline_updates: int | None = setting(
        None, "Updates on the dataset alone before actors start; `null` never starts them.", low=0
    )
    share: float = setting(0.5, "From then on, the share of each batch that is the dataset's.", low=0, high=1)
    holdout: float | None = setting(
        None,
        "The share of episodes kept from training, for estimates; `null` is 0.25, or 0 with an environment.",
        low=0,
        high=0.5,
    )
    clip_actions: bool = setting(False, "Clip logged actions to their bounds instead of refusing them.")
    timeouts_win: bool = setting(False, "A row with both `timeouts` and `terminals` set was truncated, not terminated.")
    action_count: int | None = setting(None, "For a file without an environment: Discrete actions.", low=1)
    action_low: list[float] = setting([], "Or the lower bounds of Box actions: one number, or one for each.")
    action_high: list[float] = setting([], "Their upper bounds.")
    observation_count: int | None = setting(
        None, "Without an environment: the size of a Discrete observation space; `null` is a Box.", low=1
    )
    endings: str | None = setting(
        None,
        "Whether episodes whose last step has no next observation are `terminated` or `truncated`; `null` derives it.",
        choices=("terminated", "truncated"),
    )
    log_events: list[str] = setting(
        [], "A new run notes here how long each file of a decision log is, so that it can resume while the log grows."
    )
    input_version: int = setting(3, "The rules for reading logs. A stored run keeps its own.", low=2, high=3)
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)

    # A stored run's settings may be of a subclass from `service.legacy`, which turns these rules off.
    refuses_doubts: ClassVar = True  # refuse what is probably a mistake, such as `#DIV/0!` among names
    interprets_keys: ClassVar = True  # the episodes `a` and `A` are one, and the time `2024.10` may be a date
    drops_blank_rows: ClassVar = True  # leave out the zeros at the end of a buffer that was not filled
    compares_float64: ClassVar = True  # tell a next observation from the next row's beyond float32's digits
