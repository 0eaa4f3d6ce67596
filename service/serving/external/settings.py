"""What a run's settings must be if its environments are clients."""

from stampede.algorithms import ppo
from stampede.errors import BadInput
from stampede.service.config.schema import Config

_SHARE_FOR_EVALUATION = 0.3  # of the clients' steps


def check_for_clients(config: Config) -> None:
    env, evaluation = config.env, config.eval
    given = {
        "env.wrappers": env.wrappers,
        "env.critic_keys": env.critic_keys,
        "env.terminal_on_life_loss": env.terminal_on_life_loss,
        "eval.env_kwargs": evaluation.env_kwargs,
        "eval.video_seconds": evaluation.video_seconds is not None,
        "eval.objective": evaluation.objective != "return",
        "constraints": config.constraints,
        "run.lockstep": config.run.lockstep,
        "actors.count": (config.actors.count or 1) > 1,
        "actors.processes": config.actors.processes,
        "actors.overlap": config.actors.overlap,
    }
    if key := next((key for key, value in given.items() if value), None):
        raise BadInput(f"{key} does not go with env.external, whose simulators are the clients' own. Leave it out.")


def fit_to_clients(config: Config) -> None:
    """Fills in what the user has left open."""
    config.actors.count = 1  # which is quicker than the driver's server, through which all clients come
    config.eval.share = config.eval.share or _SHARE_FOR_EVALUATION
    if isinstance(config.algorithm, ppo.Config):  # clients wait, since lag would cost more of their steps
        config.algorithm.max_lag = config.algorithm.max_lag or 0
