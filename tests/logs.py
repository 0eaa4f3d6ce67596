"""Small logged datasets."""

import numpy as np


def clean_log(lengths=(4, 3, 5), endings=("terminals", "timeouts", "timeouts"), size=3, discrete=False):
    """For Pendulum's spaces, or CartPole's if `discrete`. The first number observed is 100 * episode + step."""
    rng, total = np.random.default_rng(0), sum(lengths)
    episodes = [rng.uniform(-1, 1, (length + 1, size + discrete)).astype(np.float32) for length in lengths]
    for number, observations in enumerate(episodes):
        observations[:, 0] = 100 * number + np.arange(len(observations))
        observations[:, 1] = 7  # a constant column
    actions = rng.integers(2, size=total) if discrete else rng.uniform(-3, 3, (total, 1)).clip(-2, 2).astype(np.float32)
    log = {
        "observations": np.concatenate([observations[:-1] for observations in episodes]),
        "next_observations": np.concatenate([observations[1:] for observations in episodes]),
        "actions": actions,
        "rewards": np.arange(total, dtype=np.float32) % 13,
        "terminals": np.zeros(total, bool),
        "timeouts": np.zeros(total, bool),
    }
    for last, ending in zip(np.cumsum(lengths) - 1, endings, strict=True):
        log[ending][last] = True
    return log


def saved(folder, log, name="log.npz", save=np.savez):
    path = folder / name
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            save(file, **log)
    else:
        import h5py

        with h5py.File(path, "w") as file:
            for key, values in log.items():
                file[key] = values
    return str(path)
