"""A run's dataset: checking the settings for it, reading it once at the start, and reading it again for the replay."""

import functools
from collections.abc import Callable, Iterator

from stampede.arrays import Arrays
from stampede.datasets.dataset import Dataset, open_dataset
from stampede.datasets.episodes import EpisodeSample, SplitSample, rows_where
from stampede.datasets.reader import DatasetReader
from stampede.envs.config import EnvConfig
from stampede.envs.spec import Spec, with_keys
from stampede.errors import BadInput, RunFailure
from stampede.estimation.logs import why_none_is_judged, why_not_estimable
from stampede.learner.experience import kind_of
from stampede.policies.base import Policy
from stampede.replay.chunks import layout_of, row_bytes
from stampede.service.config.schema import Config
from stampede.service.files.folder import RunFolder
from stampede.service.training.learnt import Learnt, Recorder, holdout_of, learnt_by, sample_of
from stampede.service.training.placement import check_room_for_data
from stampede.service.training.warm_start import WarmStart
from stampede.service.training.watchdog import each_within
from stampede.tensors import to_device

SAMPLED_STEPS = 20_000


def pieces_of_dataset(config: Config, spec: Spec, dataset: Dataset) -> Iterator[Arrays]:
    """The dataset's rows for the replay buffer. The driver drops each piece, so a later call reads the files again."""
    if sum(len(piece["step"]) for piece in dataset.pieces) == dataset.rows:
        while dataset.pieces:
            yield dataset.pieces.popleft()
        return

    def read_again() -> Iterator[Arrays]:
        with open_dataset(config.dataset, spec) as reader:
            again = Dataset(config.env.clip_reward)
            holdout = holdout_of(config, spec, reader.total_steps)
            for piece in again.read(reader, spec):
                if not (held_out := holdout.of(piece)).all():
                    yield rows_where(piece, ~held_out)
        if again.checksum != dataset.checksum:
            raise RunFailure("The data in dataset.path has changed since the run began.")

    dataset.pieces.clear()
    yield from each_within(config.run.patience, "Reading the dataset", read_again())


def spec_of_data(reader: DatasetReader, env: EnvConfig, played: Spec | None) -> Spec:
    """`played` is that of the environment, if there is one."""
    if played:
        if played.team:
            raise BadInput("A dataset holds one agent's steps, so dataset.path does not go with a team of agents.")
        return reader.named(played.with_critic("own"))
    spec = reader.spec(env.frame_stack)
    observations = with_keys(spec.observations, [] if spec.columns else env.observation_keys)
    sets = spec.sets if observations == spec.observations else ()
    return Spec(observations, spec.actions, spec.masked, spec.frames, columns=spec.columns, sets=sets)


def learnt_before(
    config: Config, spec: Spec, resumed: bool, warm_start: WarmStart | None, report: Callable[[str, int, int], None]
) -> Learnt:
    """The logged rows that the weights have learnt from already, in this run's earlier starts or in `run.init_from`."""
    if why_not_estimable(spec):
        return Learnt()
    if warm_start:
        return learnt_by(str(config.run.init_from), spec, report=functools.partial(report, "reading earlier steps"))
    return Learnt.read(RunFolder(config.run.dir)) if resumed and config.run.dir else Learnt()


def read_dataset(
    config: Config,
    reader: DatasetReader,
    spec: Spec,
    policy: Policy,
    before: Learnt,
    states: EpisodeSample | None,
    report: Callable[[str, int, int], None],
) -> tuple[Dataset, Learnt, Arrays | None]:
    """Goes through the data once. With `replay.directory` no rows are kept here, and they are read again later.

    The dataset's `pieces` and `rows` are without the episodes that are held out.
    """
    total, on_disk = reader.total_steps, config.replay.directory
    check_room_for_data(total * row_bytes(layout_of(policy)), on_disk)
    dataset = Dataset(config.env.clip_reward)
    holdout, recorder, why_not = holdout_of(config, spec, total), Recorder(total), why_not_estimable(spec)
    sample = SplitSample(total - holdout.expected_steps, holdout.expected_steps, SAMPLED_STEPS)
    for piece in dataset.read(reader, spec, lambda done: report("reading steps", done, total)):
        held_out = holdout.of(piece)
        if states:
            states.add(piece)
        if not why_not:
            recorder.add(piece, held_out)
        if not (why_not or config.env.name):
            sample.add(piece, ~held_out)
        dataset.rows -= int(held_out.sum())
        if not held_out.all():
            policy.calibrate(to_device(kept := rows_where(piece, ~held_out), "cpu"))
            dataset.pieces.extend([] if on_disk else [kept])
    if holdout.episodes:
        dataset.description.append(f"Episodes that are held out from training, for estimates: {holdout.episodes:,}.")
    fingerprints, own = recorder.finish(dataset)
    learnt = before if why_not else before + own
    if config.env.name:
        return dataset, learnt, None
    if holdout.episodes:
        if config.env.clip_reward:  # estimates need the rewards without clipping
            rows = sample_of(config.dataset, spec, learnt, SAMPLED_STEPS)
        else:
            rows = sample.rows(learnt.episodes_in(fingerprints))
        if not (why_not := why_none_is_judged(rows)):
            return dataset, learnt, rows
    dataset.description.append(
        f"The run will show no estimate of its policy's value. {why_not or 'No episode is held out.'}"
    )
    return dataset, learnt, None


def check_dataset_settings(config: Config, has_env: bool) -> None:
    run, offline_updates = config.run, config.dataset.offline_updates
    if not kind_of(config.algorithm.experience(config.model)).takes_datasets:
        raise BadInput(f"{config.algorithm.name} learns only from its own play, not from dataset.path. Use iql.")
    if config.constraints:
        raise BadInput("A dataset holds no costs, so constraints do not go with dataset.path.")
    if config.model.memory != "none":
        raise BadInput("A dataset holds no recurrent state, so model.memory must be none. Try env.frame_stack.")
    data = config.dataset
    if has_env and (data.action_count or data.action_low or data.action_high or data.observation_count):
        raise BadInput("The environment gives the spaces. To use those in dataset.*, set env.id=null.")
    if not has_env and offline_updates is not None:
        raise BadInput("dataset.offline_updates goes online afterwards, which needs env.id or a factory.")
    if not has_env and (run.target_return, run.target_objective) != (None, None):
        raise BadInput("run.target_return and run.target_objective need an environment to evaluate in.")
    if offline_updates is None and run.steps and not (run.updates or run.seconds):
        raise BadInput("An offline run takes no steps, so run.steps cannot end it. Set run.updates or run.seconds.")
    if offline_updates and run.updates and offline_updates >= run.updates:
        raise BadInput(
            f"run.updates={run.updates} would end the run before it goes online at dataset.offline_updates="
            f"{offline_updates}. Raise it, or set it to null."
        )
