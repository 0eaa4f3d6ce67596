"""Whether logs are from before or after a run's `env.wrappers`, and what then stands between them and its policy."""

import numpy as np

from stampede.datasets.config import DatasetConfig
from stampede.datasets.dataset import open_dataset
from stampede.datasets.decisions.files import is_decision_log, logged_spec
from stampede.datasets.decisions.reader import has_units_of
from stampede.datasets.minari import MinariReader
from stampede.envs.spaces.spec_json import spec_from_json
from stampede.envs.spec import Spec
from stampede.envs.wrapping.conversion import Conversion
from stampede.errors import BadInput
from stampede.service.files.folder import WRAPPERS, RunFolder
from stampede.service.files.wrappers_file import read_conversion, recorded_form
from stampede.service.trained.opening import StoredPolicy
from stampede.working_folder import located


def conversion_for_logs(stored: StoredPolicy, logs: DatasetConfig, wrapped: bool | None) -> Conversion | None:
    """None if the policy takes the logs as they are. `wrapped` is what the user says of them, if anything."""
    if not stored.folder.exists(WRAPPERS):
        if wrapped is False and stored.config.env.wrappers:
            raise BadInput("An earlier release trained this policy, so it takes only logs from after its env.wrappers.")
        return None
    conversion = read_conversion(stored.folder)
    if wrapped and conversion.left_out:
        raise BadInput(
            f"The policy learnt without {', '.join(conversion.left_out)}, so it needs logs without that too."
        )
    if not (conversion.outside or conversion.raw_spec):
        return None
    if _are_wrapped(stored, logs, conversion) if wrapped is None else wrapped:
        return None
    if conversion.outside:
        raise BadInput(
            f"The logs are from before env.wrappers, but the policy learnt through {', '.join(conversion.outside)}, "
            "which Stampede cannot apply to logs. Apply env.wrappers to them yourself, and add --wrapped."
        )
    return conversion


def conversion_for_decision_log(run: RunFolder, path: str | None) -> Conversion | None:
    """For a warm start on the dataset at `path`. A decision log needs one if clients sent and got raw units."""
    if not (path and is_decision_log(path) and run.exists(WRAPPERS)):
        return None
    conversion = read_conversion(run)
    is_raw = conversion.raw_spec and has_units_of(spec_from_json(conversion.raw_spec), logged_spec(path))
    return conversion if is_raw else None


def _are_wrapped(stored: StoredPolicy, logs: DatasetConfig, conversion: Conversion) -> bool:
    """Refuses logs that do not tell. Their numbers cannot, since raw and wrapped ones may lie in the same range."""
    own, spec = stored.config.dataset.path, stored.file.spec.with_critic("own")
    if own and located(own) == located(str(logs.path)):
        return True
    declared, wrappers = _declared(logs, spec)
    if wrappers in (recorded_form([]), recorded_form(stored.config.env.wrappers)):
        return wrappers != recorded_form([])
    if conversion.raw_spec:
        if _only_clips(conversion):
            return False
        raw = spec_from_json(conversion.raw_spec)
        if declared and has_units_of(raw, declared) != has_units_of(spec, declared):
            return has_units_of(spec, declared)
    elif not conversion.keeps_shapes:  # so raw logs are refused when they are read
        return not declared or has_units_of(spec, declared)
    raise BadInput(
        f"The policy learnt through env.wrappers that change observations or actions, and {logs.path} does not tell "
        "whether it is from before or after them. Add --wrapped if it is from after them, and otherwise --no-wrapped. "
        "In Python, that is wrapped=True or False."
    )


def _declared(logs: DatasetConfig, trained: Spec) -> tuple[Spec | None, str | None]:
    """The spaces that the logs state, and the wrappers that they were recorded through."""
    if logs.path and is_decision_log(logs.path):
        return logged_spec(logs.path), None
    with open_dataset(logs, trained) as reader:
        return (reader.spec(trained.frames), reader.wrappers) if isinstance(reader, MinariReader) else (None, None)


def _only_clips(conversion: Conversion) -> bool:
    """Whether the conversion keeps every value that is within the environment's bounds."""
    steps = conversion.observations + conversion.actions
    return all(np.all(np.equal(factor, 1)) and not np.any(offset) for factor, offset in steps)
