"""What a script has changed in its simulator's modules, for the processes that import those anew."""

import contextlib
import logging
import pickle
from collections.abc import Collection
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper

from stampede.envs.batched.source import source_for
from stampede.envs.config import EnvConfig
from stampede.envs.trials.module_values import ChangedValues, changed_by_script, digests_of
from stampede.envs.trials.modules import modules_of
from stampede.importing import is_users_module

log = logging.getLogger(__name__)


def values_to_send(env: EnvConfig, imported: Collection[str]) -> ChangedValues:
    """Those in the user's files that the environment uses. Ray's processes import these files anew."""
    if not imported:
        return ChangedValues({})
    source = source_for(env)
    named = (getattr(getattr(each, "func", each), "__module__", "") for each in source.makers)
    modules = [name for name in modules_of(named).own if name in imported and is_users_module(name)]
    values = changed_by_script(modules, digests_of(modules), source.probe)
    sent = {place: value for place, value in values.items() if _can_be_sent(value)}
    for place in values.keys() - sent.keys():
        log.warning(f"{place} has changed since its import, but cannot be sent to the run's other processes.")
    if sent:
        log.info(
            f"The run uses this program's {', '.join(map(str, sent))}, but does not store that. To resume or evaluate "
            "it from another program, pass such values in env.kwargs."
        )
    return ChangedValues(sent)


def _can_be_sent(value: Any) -> bool:
    with contextlib.suppress(Exception):  # each object that cannot be pickled raises an error of its own choice
        return bool(pickle.dumps(CloudpickleWrapper(value)))
    return False
