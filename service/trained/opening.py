"""Opening the policy of a finished or running run, and the environment to play it in, without Ray."""

import contextlib
import logging
from collections.abc import Collection

import torch

from stampede.envs.batched.source import source_for
from stampede.envs.source import Source
from stampede.envs.spaces.resizing import with_rows_of
from stampede.envs.spec import Spec
from stampede.envs.steps.costs import excess_over
from stampede.envs.trials.repeatable import check_hash_seed_of_older_run
from stampede.errors import BadInput
from stampede.machine import usable_gpus
from stampede.networks.fitting import is_large
from stampede.policies.base import Policy
from stampede.seeds import derive_seed
from stampede.service.config.named_code import named_code
from stampede.service.config.schema import Config
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.identity import names_from_script
from stampede.service.files.lone_policy import LonePolicy
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.stored import stored_request
from stampede.service.files.trust import check_code, still_named

log = logging.getLogger(__name__)


class StoredPolicy:
    """A run's `best` or `latest` policy, and its settings. Before the first evaluation, the best is the latest."""

    def __init__(self, folder: RunFolder, which: str) -> None:
        if which not in ("best", "latest"):
            raise BadInput(f"The policy must be best or latest, not {which!r}.")
        self.folder, self.request, self._asked = folder, stored_request(folder), which
        self.config = self.request.config()
        self._unchecked = list(named_code(self.config))
        saved = [name for name in dict.fromkeys([which, "latest"]) if folder.exists(PolicyFile.name(name))]
        if not saved:
            raise BadInput(f"{folder.name} has not saved its {which} policy yet.")
        for name in saved:
            self.which, self.file = name, PolicyFile.read(folder, name)
            if self._has_learnt():
                return
        raise BadInput(f"The policy in {folder.name} has had no update, so it is a random network. Resume the run.")

    def check_code(self, prefix: str | tuple[str, ...]) -> None:
        """Refuses untrusted code in the stored settings that begin with `prefix`."""
        check_code(self.folder, (code for code in self._unchecked if code.key.startswith(prefix)))

    def play_under(self, changed: Config, given: Collection[str]) -> None:
        """Takes the environment, evaluation and encoder from `changed`, in which the user has `given` some keys."""
        config, self._unchecked = self.config, still_named(self.config, changed, given)
        config.env, config.eval = changed.env.with_kwargs(changed.eval.env_kwargs), changed.eval
        config.model.encoder, config.model.encoder_kwargs = changed.model.encoder, changed.model.encoder_kwargs
        config.actors.processes = changed.actors.processes

    def check_limits_kept(self) -> None:
        """Refuses to hand over the `best` policy of a run with limits, unless an evaluation has found them kept."""
        limits, known = self.config.constraints, self.file.result.costs if self.file.result else {}
        if self._asked != "best" or not (broken := excess_over(limits, known)):
            return
        costs = " and ".join(f"{key} {known[key]:.4g}, above {limits[key]:g}" for key in broken if key in known)
        name, remedy = self.folder.name, "all the same, add --policy latest, or which='latest' in Python."
        if isinstance(self.folder, LonePolicy):  # a copy from a run's checkpoints, since an export carries no limits
            has = costs or "no measured costs"
            raise BadInput(f"The policy in {name} is not known to keep its limits. It has {has}. To take it {remedy}")
        why = f"The nearest has {costs}" if costs else "None has been evaluated on an episode that came to its end"
        raise BadInput(
            f"No policy of {name} is known to keep its limits. {why}. Resume the run for longer, or with a higher "
            f"limit. To take its latest policy {remedy}"
        )

    def build(self, spec: Spec | None = None) -> Policy:
        """The network with its weights. A `spec` may differ from the stored one in the number of its sets' rows."""
        self.check_code("model.")
        policy = self.config.algorithm.policy(spec or self.file.spec, self.config.model).eval()
        try:
            self.file.weights.copy_into(policy)
        except RuntimeError as error:
            if policy.spec.sets != self.file.spec.sets:  # as with a user's encoder that flattens the rows
                raise BadInput("The policy's weights depend on its number of rows, and here it has another.") from None
            where = self.folder.describe(CONFIG)
            raise BadInput(f"The stored policy does not fit the model in {where}: {error}") from None
        return policy

    def with_environment(self, count: int, device: str = "auto", seed: int = 0) -> tuple[Source, Policy]:
        """The environment, and the policy with as many rows in its sets as that has.

        With `env.vector_factory`, the batch that is inspected has `count` environments, and is the one to be played.
        """
        self.check_code(("env.", "model."))
        env = self.config.env
        if env.name is None:
            raise BadInput("This run learnt from data alone. To play it, give env.id or env.factory.")
        if env.external:
            raise BadInput("This run learnt from its clients. To play it, give env.id or env.factory, or serve it.")
        source = source_for(env, count, derive_seed(seed, "simulators"))
        source = source if device == "auto" else source.on(device if usable_gpus() else "cpu")
        if names := names_from_script(self.folder):
            log.warning(f"The run's script had changed {', '.join(names)}. The policy plays with the present values.")
        spec = source.probe()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(source.close)
            policy = self.build(with_rows_of(self.file.spec, spec, env.max_rows))
            if not spec.fits(trained := policy.spec.with_critic("own")):
                raise BadInput(f"{source.name} has changed. The policy was trained on {trained}, but it is now {spec}.")
            check_hash_seed_of_older_run(source, trained)
            on_failure.pop_all()
        return source, policy

    def threads_for(self, policy: Policy) -> int:
        """A small network gets one thread. More would gain little, and wait for each other on busy cores."""
        return torch.get_num_threads() if is_large(policy, self.config.model) else 1

    def _has_learnt(self) -> bool:
        """Whether the policy has had an update, here or in the run that it started from."""
        if not self.file.counts_updates:  # the first release counted them only in the summary
            summary = self.folder.read_summary()
            return summary is None or summary.updates > 0
        return self.file.weights.updates > 0 or bool(self.config.run.init_from)
