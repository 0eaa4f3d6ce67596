"""A sweep: its folder, its runs and their ranking. Each of its runs is an ordinary run that can resume."""

import contextlib
import copy
import dataclasses
import logging
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from stampede.envs.batched.source import VectorSource
from stampede.errors import BadInput, RunFailure
from stampede.importing import import_extra
from stampede.networks.fitting import is_large
from stampede.redaction import redacted
from stampede.service.callbacks import callbacks_of
from stampede.service.comparison.groups import SWEEP, kept_curve, mean_and_spread
from stampede.service.comparison.search import Search
from stampede.service.config.load import Request, read_overrides
from stampede.service.config.named_code import named_code
from stampede.service.config.schema import Config, keys
from stampede.service.dashboard.readouts import figure, table
from stampede.service.files.folder import RunFolder, Summary
from stampede.service.files.storage import Outages
from stampede.service.files.stored import stored_request, write_config
from stampede.service.files.trust import vouch_for
from stampede.service.launchers.embedded import address_to_join
from stampede.service.objective import Objective
from stampede.service.terminal import without_repeats
from stampede.service.training.site import Site
from stampede.service.training.task import Task, check_names, inspect_task
from stampede.service.training.watchdog import Watchdog

log = logging.getLogger(__name__)

BEST = "best.yaml"
BY_SWEEP = "the sweep"  # the `reason` in the summary of a run that the sweep has stopped
_ABOVE = "above a limit"
_EVALUATIONS = 10  # in each run, unless the user sets their interval


@dataclass(frozen=True)
class SweptRun:
    trial: str
    seed: int  # counted from the config's
    name: str
    folder: str
    words: list[str]  # the trial's settings, as `key=value`
    request: Request

    def __str__(self) -> str:
        return f"{self.name} ({' '.join(redacted(self.words))})" if self.words else self.name

    def vouch(self) -> None:
        """Notes on this machine that the run's code is the user's own, even if another machine trains it."""
        with contextlib.suppress(OSError):  # without the note, the run is checked like anyone else's
            vouch_for(named_code(self.request.config()))


class Sweep:
    """A trial is one choice of settings, with a run for each seed."""

    def __init__(self, request: Request, search: Search, folder: str | None, stops_early: bool) -> None:
        self._request, config = request, request.config()
        words = search.trials(config)
        self.trials = {f"trial-{number:03}": own for number, own in enumerate(words)}
        self.objective, self.stops_early = Objective(config.eval), stops_early
        configs = [self._with(words).config() for words in self.trials.values()]
        task = self._inspect(configs)
        devices = {role.device for each in configs for role in (each.learner, each.actors, each.eval)}
        gains = is_large(task.policy, config.model) or isinstance(task.source, VectorSource)
        self.needs_gpu, self._gains_from_gpu = "cuda" in devices, gains and config.learner.device != "cpu"
        # A store that fails at the first try is probably mistyped, so only later calls wait out an outage.
        self.folder = RunFolder(folder) if folder else RunFolder.new(f"sweep-{config.name}")
        self._given_up, self._errors = self._read_given_up(), dict[str, str]()
        self._outages = Outages(config.run.patience)
        self.folder = RunFolder(self.folder.name, self._outages)
        self.runs = [self._run(trial, seed) for seed in range(search.seeds) for trial in self.trials]

    def run(self, cpus: float, gpus: float | None = None) -> None:
        """Returns when every run has ended, or a signal has stopped them. `cpus` and `gpus` are for each run."""
        if gpus == 0 and self.needs_gpu:
            raise BadInput("--gpus 0 gives the runs no GPU, but a device is set to cuda. Leave out one of the two.")
        if gpus is None and not (self.needs_gpu or self._gains_from_gpu):
            gpus = 0
        import_extra("ray.tune", "sweep")
        from stampede.service.launchers.on_tune import run_on_tune

        with self.folder.locked(), without_repeats():
            self._save()
            unfinished = [run for run in self.runs if not self.is_given_up(run) and not self._is_finished(run)]
            for run in unfinished:
                run.vouch()
            log.info(f"The sweep in {self.folder.name} has {len(unfinished)} of its {len(self.runs)} runs to go.")
            if unfinished and (signal := run_on_tune(self, unfinished, cpus, gpus)):
                log.info(f"Stopped ({signal}). To go on, give the same command with --dir {self.folder.name}")

    def is_given_up(self, run: SweptRun) -> bool:
        return self.stops_early and run.trial in self._given_up

    def give_up(self, run: SweptRun, best: float) -> None:
        """Stops the run's trial with all its seeds. `best` is the run's best objective so far."""
        self._given_up.append(run.trial)
        with contextlib.suppress(OSError):  # the trial would then only go on with the next command
            self._save()
        log.info(f"{run} is behind the others at {figure(best)}, and stops early.")

    def report_end(self, run: SweptRun, error: str | None) -> None:
        if error:
            self._errors[run.trial] = error
            log.info(f"{run} failed: {error}")
        elif (summary := self._summary(run)) and summary.latest:
            score = figure(summary.latest.objective)
            log.info(f"{run} {summary.status}: {self.objective.name} {score}")

    def report(self) -> Iterator[str]:
        """Ranks the trials by their last evaluations, because their best ones would favour the noisiest trial."""
        results = {trial: self._result(trial) for trial in self.trials}
        ranked = sorted(results, key=lambda trial: self._rank(*results[trial]))
        names = [word.partition("=")[0] for word in self.trials[ranked[0]]]
        rows = [["trial", f"last {self.objective.name}", "seeds", "status", *names]]
        for trial in ranked:
            status, scores = results[trial]
            values = [redacted(word).partition("=")[2] for word in self.trials[trial]]
            rows.append([trial, mean_and_spread(scores), str(len(scores)), status, *values])
        yield table(rows)
        status, scores = results[best := ranked[0]]
        if status == "finished" and scores:
            write_config(self.folder, self._trained_config(best), BEST)
            yield f"Best: {self._words[best] or best}. The whole config is in {self.folder.describe(BEST)}."
            if len(ranked) > 1:
                yield "Luck helps the top of a ranking, so train it again with other seeds before you trust its score."
        elif any(status == _ABOVE for status, _ in results.values()):
            yield f"No trial has kept its limits on every seed, so there is no {BEST}. Raise run.steps, or a limit."
        elif self._errors:
            raise RunFailure(f"No trial finished. The first failed with: {next(iter(self._errors.values()))}")

    def _inspect(self, configs: list[Config]) -> Task:
        """Refuses a bad sweep. Returns the task of the first trial whose environment can be made."""
        errors = []
        if any(
            (each.eval.objective, each.eval.minimize) != (self.objective.name, self.objective.sign < 0)
            for each in configs
        ):
            raise BadInput("Trials are ranked by one objective, so it cannot be searched.")
        if configs[0].run.dir or configs[0].env.name is None:
            raise BadInput("A sweep takes --dir in place of run.dir, and needs an environment to evaluate in.")
        if not all(config.eval.episodes for config in configs):
            raise BadInput("A sweep ranks its trials by their evaluations, so eval.episodes cannot be 0.")
        for config in configs if address_to_join() else ():  # a cluster is sent the modules that have been imported
            with contextlib.suppress(Exception):  # that trial will fail with the same error
                _check_names(config)
        for config in configs:
            try:
                return _inspected(config)
            except (BadInput, RunFailure) as error:
                errors.append(error)
        raise errors[0]

    def _read_given_up(self) -> list[str]:
        """The trials that an earlier command stopped early. Refuses a folder that holds anything but this sweep."""
        if not self.folder.exists(SWEEP):
            self.folder.check_free()
            return []
        saved = self.folder.read_json(SWEEP)
        if redacted(saved.get("settings")) != self._settings or redacted(saved["trials"]).items() - self._words.items():
            raise BadInput(
                f"{self.folder.name} holds a sweep with other settings. To go on with it, give its command again; "
                "only --samples and --seeds may grow. Or set another --dir."
            )
        return saved["stopping"]["stopped"]

    def _save(self) -> None:
        saved = {"settings": self._settings, "trials": self._words, "stopping": {"stopped": self._given_up}}
        self.folder.write_json(SWEEP, saved)

    @property
    def _words(self) -> dict[str, str]:
        return {trial: " ".join(redacted(words)) for trial, words in self.trials.items()}

    @property
    def _settings(self) -> dict[str, str]:
        """The settings that the user gave. A preset's are left out, because a new release may change them."""
        config = self._request.config()
        given = {"name", *self._request.given(config)}
        settings = redacted({key.name: key.value for key in keys(config) if key.name in given})
        return {name: str(value) for name, value in settings.items()}

    def _with(self, words: list[str]) -> Request:
        return dataclasses.replace(self._request, overrides=self._request.overrides + read_overrides(words))

    def _run(self, trial: str, seed: int) -> SweptRun:
        """A sweep's runs use the local backend by default, where each takes one core and starts at once."""
        request, name = self._with(self.trials[trial]), f"{trial}-seed-{seed}"
        config, folder = request.config(), self.folder.describe(name)
        defaults = {"run.backend": "local", "wandb.group": self.folder.basename}
        if config.run.steps and not {"eval.every_seconds", "eval.every_steps"} & set(request.given(config)):
            defaults["eval.every_steps"] = str(max(1, config.run.steps // _EVALUATIONS))
        own = {"seed": config.seed + seed, "run.dir": folder, "run.resume": True}
        request = dataclasses.replace(
            request, base=request.base + read_overrides(defaults), overrides=request.overrides + read_overrides(own)
        )
        return SweptRun(trial, seed, name, folder, self.trials[trial], request)

    def _trained_config(self, trial: str) -> Config:
        """The stored config of the trial's first run, without the settings that `_run` added."""
        folder = next(RunFolder(run.folder, self._outages) for run in self.runs if run.trial == trial)
        config, asked = stored_request(folder).config(), self._with(self.trials[trial]).config()
        config.run = dataclasses.replace(config.run, dir=None, resume=False, backend=asked.run.backend)
        config.wandb, config.eval.every_steps = asked.wandb, asked.eval.every_steps
        return config

    def _result(self, trial: str) -> tuple[str, list[float]]:
        runs = [run for run in self.runs if run.trial == trial]
        ended = [(run, summary) for run in runs if (summary := self._summary(run))]
        summaries = [summary for _, summary in ended]
        scores = [self._score(run, summary) for run, summary in ended if summary.latest and summary.status != "failed"]
        if trial in self._errors or any(summary.status == "failed" for summary in summaries):
            return "failed", scores
        if all(map(self._is_finished, runs)):
            kept = not any(summary.best and summary.best.excess for summary in summaries)
            return "finished" if kept else _ABOVE, scores
        return "stopped early" if self.is_given_up(runs[0]) else "unfinished", scores

    def _score(self, run: SweptRun, summary: Summary) -> float:
        """The objective in the last evaluation that kept the limits, if any did. Late policies are often just above."""
        assert summary.latest
        if not summary.latest.excess or not summary.best or summary.best.excess:
            return summary.latest.objective
        folder, limits = RunFolder(run.folder, self._outages), run.request.config().constraints
        curve = kept_curve(folder, f"eval/{summary.objective}", "env_steps", limits)
        return float(curve[-1, 1]) if len(curve) else summary.best.objective

    def _summary(self, run: SweptRun) -> Summary | None:
        return RunFolder(run.folder, self._outages).read_summary()

    def _is_finished(self, run: SweptRun) -> bool:
        """A run that one of the user's callbacks has stopped counts as finished."""
        summary = self._summary(run)
        return bool(summary and summary.status != "failed" and not summary.interrupted and summary.reason != BY_SWEEP)

    def _rank(self, status: str, scores: list[float]) -> tuple[bool, bool, float]:
        return status != "finished", not scores, -self.objective.sign * statistics.fmean(scores or [0])


def _check_names(config: Config) -> None:
    with Watchdog(config.run.patience, "The start"):
        callbacks_of(config)
        check_names(config)


def _inspected(config: Config) -> Task:
    """Inspects the environment on a node of the cluster that the sweep will join, or else in this process."""
    config = copy.deepcopy(config)
    config.run.backend, config.actors.count = "ray" if address_to_join() else "local", 1
    _check_names(config)
    with contextlib.ExitStack() as stack:
        site = Site(config, stack)
        with Watchdog(config.run.patience, "The start"):
            return inspect_task(config, inspector=site.inspector)
