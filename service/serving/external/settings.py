"""What a run's settings must be if its environments are clients."""

from stampede.errors import BadInput
from stampede.service.config.schema import Config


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
