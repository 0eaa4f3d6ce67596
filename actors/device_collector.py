"""Playing a batch of environments on the learner's device, straight into a `RolloutBuffer`, without a host read."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stampede.actors.collector import ActorsConfig
from stampede.actors.episode_statistics import EpisodeStatistics
from stampede.actors.inference import REPORTED, StatefulPolicy
from stampede.actors.report import Total
from stampede.capture.audit import Audit
from stampede.capture.graph import Captured, Speedups, draws_random_numbers, preserved
from stampede.envs.batched.base import BatchStep, Observed
from stampede.envs.batched.observed import FINAL, Reader
from stampede.envs.batched.source import VectorSource
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.envs.bounds import BoundsCheck
from stampede.envs.calls import EnvCall
from stampede.envs.dummy import random_observations
from stampede.envs.observed import Misfit
from stampede.envs.spec import MASK, is_observation
from stampede.errors import RunFailure
from stampede.networks.modes import evaluating
from stampede.networks.precision import in_tf32
from stampede.networks.user_encoder import can_be_compiled
from stampede.policies.base import Policy
from stampede.replay.chunks import PADDING, Chunk, Sizes, flattened, newest_frames
from stampede.replay.rollout import RolloutBuffer, RolloutPlan, Rollouts
from stampede.seeds import seed_globals
from stampede.tensors import Buffers, Tensors, select, to_device, to_host, torch_type

_FAULT = "fault: "
_NO_FINAL_OBSERVATIONS = (
    "{} gives no final observation when an episode is cut by its time limit, so such an episode bootstraps from the "
    'step before. A batch of Gymnasium or rsl_rl can give it as "final_obs" in its info or extras.'
)


class DeviceCollector(nn.Module):
    """Acts with the learner's own `policy`. A step is `_act`, the environments' step, and `_store`.

    For a `TensorEnv` the three are one graph. Any other batch steps as it likes, between two graphs.
    """

    def __init__(
        self,
        config: ActorsConfig,
        source: VectorSource,
        policy: Policy,
        rollout: RolloutBuffer | None,
        sizes: Sizes,
        seed: int,
        tf32: bool,
        bounds: BoundsCheck,
    ) -> None:
        super().__init__()
        self._whole, self.version = rollout is not None, 0
        rollout = rollout or RolloutBuffer(RolloutPlan(Rollouts(1, 0), sizes), policy.clock.progress.device)
        device, self._spec, self._rollout = rollout.device, policy.spec, rollout
        self._name, self._clip_reward, self._tf32 = source.name, source.config.clip_reward, tf32
        self._speedups = Speedups.on(device, "actors", config.compile, config.capture)
        self._bounds, self._chunks = bounds, 0
        self.warnings: dict[str, str] = {}
        seed_globals(seed)
        self.batch = source.on(device.type).make_batch(config.envs)
        self.env = self.batch.env if isinstance(self.batch.env, TensorEnv) else None
        self._reader = Reader(self._spec, rollout.lanes, device, self.batch.gives_blanks)
        rank = torch.linspace(0, 1, config.envs, device=device).repeat_interleave(self._spec.agents)
        self.actor = StatefulPolicy(policy, rank[None])
        self.statistics = EpisodeStatistics(rollout.lanes, self.batch.agents, device)
        self.cursor = nn.Buffer(torch.zeros(1, dtype=torch.int64, device=device))
        self.final = nn.Buffer(torch.zeros(rollout.lanes, dtype=torch.bool, device=device))  # see `Envs`
        self._seed = seed
        self.start_over()

    def start_over(self) -> None:
        """Begins the first episodes."""
        with self._playing():
            first = self._reader.observed(self.batch.reset(self._seed))
            self._keys, step = tuple(first), torch.zeros_like(self.final, dtype=torch.int32)
            self.obs = Buffers(self._stacked(self._reader.with_team(first), {}, step))
            self.capture()
            self.statistics.clear()
            self._look_for_faults(first)

    def capture(self) -> None:
        """Records and audits the step. It can be done again, after a change that a graph would not see."""
        with self._playing():
            self._step = self._capture_all(self.env) if self.env else self._capture_around()

    def collect(self) -> Chunk:
        """Sets the device to play a chunk, without waiting for it. A whole chunk is in the rollout already."""
        rollout, obs = self._rollout, self.obs.read()
        for part in self._spec.all_parts if rollout.frames > 1 else ():
            rollout.rows[part.key][: rollout.frames - 1] = obs[part.key][:, :-1].transpose(0, 1)
        with self._playing():
            for _ in range(rollout.length):
                self._step()
        memory = {"memory": self.actor.memory[0]} if "memory" in rollout.rows else {}
        for key, value in (self._newest(obs) | memory).items():
            rollout.rows[key][-1] = value
        self._read = self.statistics.start_reading()
        return (
            Chunk(0, self.version, 0, {}) if self._whole else flattened(Chunk(0, self.version, 0, _table_rows(rollout)))
        )

    def count_steps(self) -> int:
        """Waits for the latest chunk, checks it, and returns its number of steps."""
        return self._review(self._read())

    def call(self, call: EnvCall) -> None:
        """A graph has frozen a `TensorEnv`'s Python values, so `capture` must follow."""
        call.apply(self.batch.env)

    def take_totals(self) -> dict[str, Total]:
        return self.statistics.take_totals()

    def close(self) -> None:
        self.batch.close()

    def _act(self, _: Tensors) -> Tensors:
        obs = self.obs.read()
        decided = self.actor.step(obs | {"group": self.actor.groups[0]})
        for key in [key for key in decided if key.startswith(REPORTED)]:
            self.statistics.add(f"actors/{key.removeprefix(REPORTED)}", decided.pop(key))
        command = decided.pop("command")
        self._write(self._rollout.rows, self._newest(obs) | decided, self._rollout.frames - 1)
        return decided | {"command": command}

    def _store(self, stepped: Tensors) -> Tensors:
        """Takes what `Reader.stepped` gives, and returns where episodes have ended."""
        before, playing, same_step = self.obs.read(), ~self.final, self.batch.same_step
        terminated, truncated = stepped["terminated"] & playing, stepped["truncated"] & playing
        reward, ended = torch.where(playing, stepped["reward"], 0), terminated | truncated
        observed = {key: stepped[key] for key in self._keys}
        if same_step:
            self._store_final(stepped, self._newest(before), truncated & ~terminated)
        elif MASK in observed:
            observed[MASK] = _with_legal_action(observed[MASK], ended)
        self._look_for_faults(observed | {"reward": reward})
        self.statistics.add("steps", playing)
        self.statistics.add_step(torch.where(playing, stepped["score"], 0), before["step"] + 1, ended)

        outcome = {"terminated": terminated, "truncated": truncated, "final": ~playing}
        self._write(self._rollout.rows, outcome | {"reward": reward.clamp(-1, 1) if self._clip_reward else reward})
        step = torch.where(ended if same_step else ~playing, 0, before["step"] + 1)
        self.obs.write(self._stacked(self._reader.with_team(observed), before, step))
        self.final.copy_(ended & (not same_step))
        self.cursor.copy_((self.cursor + 1) % self._rollout.length)
        return {"ended": ended}

    def _store_final(self, stepped: Tensors, acted_on: Tensors, cut: Tensor) -> None:
        """Only an episode that was `cut` bootstraps from its final observation."""
        final, blank = self._reader.final(stepped, acted_on)
        final = {key: select(cut, value, acted_on[key]) for key, value in final.items()}
        final |= {MASK: _with_legal_action(final[MASK], cut)} if MASK in final else {}
        self._look_for_faults({key: value for key, value in final.items() if key != MASK})
        self.statistics.add("lacks_final", cut & (stepped["lacks_final"] | blank))
        final, stored = self._reader.with_team(final), self._rollout.final_observations
        self._write(stored, {key: final[key] for key in stored})

    def _capture_all(self, env: TensorEnv) -> Callable[[], Any]:
        def store(observation: Any, reward: Tensor, terminated: Tensor, truncated: Tensor, info: Tensors) -> Tensors:
            step = BatchStep(Observed(observation, info), reward, terminated, truncated)
            stored = self._store(self._reader.stepped(step))
            self.statistics.add_info(info, stored["ended"])
            return stored | {"reward": reward}

        def end_episodes() -> None:
            for ended in (env.ended, self.final):
                ended[::2] = True

        with preserved(self), evaluating(self.actor):  # also names all that is counted
            command = self._act({})["command"]
            store(*env.step(command))
            draws = draws_random_numbers(lambda: env.transition(env.state.read(), command))
        act, compiled_store = self._acting(), self._speedups.compile(store)
        advance = env.advance if draws else self._speedups.compile(env.advance)

        def step(_: Tensors) -> Tensors:
            decided = act({})
            return decided | compiled_store(*advance(decided["command"], env.initial()))

        return self._audited(f"step of {self._name}", step, dict, {"episodes have ended": end_episodes}).replay

    def _capture_around(self) -> Callable[[], Any]:
        with preserved(self), evaluating(self.actor):
            self._act({})
            self._store(self._dummy_step())
        act = self._audited("policy", self._acting(), dict, {})
        store = self._audited("storing of a step", self._speedups.compile(self._store), self._dummy_step, {})
        of_space = torch_type(self._spec.actions.dtype)

        def step() -> None:
            played = self.batch.step(act.replay()["command"].to(of_space))
            stepped = self._reader.stepped(played)
            if self.batch.same_step:
                known = any(key.startswith(FINAL) for key in stepped)
                store.inputs["lacks_final"].fill_(not known)
                stepped = {FINAL + key: self._newest(self.obs.read())[key] for key in self._keys} | stepped
            torch._foreach_copy_([store.inputs[key] for key in stepped], list(stepped.values()))
            ended = store.replay()["ended"]
            self.statistics.add_info(played.last_info, ended)
            self.statistics.add_log(played.log, ended)

        return step

    def _acting(self) -> Callable[[Tensors], Tensors]:
        compiled = self._speedups.compiled_if(can_be_compiled(self.actor.policy, training=False)).compile(self._act)

        def act(_: Tensors) -> Tensors:
            with evaluating(self.actor), in_tf32(self._tf32):
                return compiled({})

        return act

    def _audited(
        self,
        name: str,
        function: Callable[[Tensors], Tensors],
        make_inputs: Callable[[], Tensors],
        changes: dict[str, Callable[[], None]],
    ) -> Captured:
        captured, policy = Captured(name, function, make_inputs(), self, self._speedups), self.actor.policy
        later = {"new weights": policy.shake_weights, "new schedule values": lambda: policy.clock.set(10**12, 0.9)}
        Audit(captured, make_inputs, later | changes).run()
        return captured

    def _dummy_step(self) -> Tensors:
        lanes, device, rng = len(self.final), self.final.device, np.random.default_rng(int(torch.randint(999, ())))
        frames = [self._newest(to_device(random_observations(self._spec, lanes, rng), device)) for _ in range(2)]
        flags = torch.rand(3, lanes, device=device) < 0.25
        step = {key: torch.randn(lanes, device=device) for key in ("reward", "score")}
        step |= {"terminated": flags[0], "truncated": flags[1]}
        final = {FINAL + key: frames[1][key] for key in self._keys} | {"lacks_final": flags[2]}
        return step | {key: frames[0][key].contiguous() for key in self._keys} | (final if self.batch.same_step else {})

    def _review(self, sums: dict[str, float]) -> int:
        if name := next((name for name, count in sums.items() if count and name.startswith(_FAULT)), None):
            where = f"{sums[name]:,.0f} of the last {self._rollout.length * self._rollout.lanes:,} steps"
            raise RunFailure(f"In {where} of {self._name}, {name.removeprefix(_FAULT)}.")
        if sums.get("lacks_final"):
            self.warnings["final observations"] = _NO_FINAL_OBSERVATIONS.format(self._name)
        self._chunks += 1
        if self._chunks.bit_count() == 1:  # ever more rarely, since it reads the device
            self._bounds.check_limits(to_host(self.obs.read()), ~self.final.numpy(force=True))
            self.warnings |= self._bounds.warnings
        return int(sums["steps"])

    def _look_for_faults(self, tensors: Tensors) -> None:
        for problem, lanes in self._reader.faults(tensors):
            self.statistics.add(_FAULT + problem, lanes)

    def _stacked(self, observed: Tensors, before: Tensors, step: Tensor) -> Tensors:
        """As `stack_frames` does on the host."""
        stacked, frames = observed | {"step": step}, self._spec.frames
        for part in self._spec.all_parts if frames > 1 else ():
            first = observed[part.key][:, None].expand(-1, frames, *part.shape)
            later = torch.cat([before[part.key][:, 1:], first[:, :1]], 1) if before else first
            stacked[part.key] = select(step == 0, first, later)
        return stacked

    def _newest(self, obs: Tensors) -> Tensors:
        return newest_frames(self._spec, obs)

    def _write(self, columns: Tensors, row: Tensors, older_frames: int = 0) -> None:
        for key, value in row.items():
            columns[key].index_copy_(0, self.cursor + older_frames * is_observation(key), value[None])

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except Misfit as misfit:
            raise RunFailure(f"In {self._name}, {misfit.problem}.") from None


def _table_rows(rollout: RolloutBuffer) -> Tensors:
    """The chunk's rows, [time, lane, ...]. Each final observation becomes a row of its own."""
    older = rollout.frames - 1
    played = {key: rows[older * is_observation(key) :][: rollout.length] for key, rows in rollout.rows.items()}
    if not rollout.final_observations:
        return played
    ended, never = played["terminated"] | played["truncated"], torch.zeros_like(played["final"])
    final = played | rollout.final_observations | {"step": torch.where(ended, played["step"] + 1, PADDING)}
    final |= {"reward": torch.zeros_like(played["reward"]), "terminated": never, "truncated": never, "final": ~never}
    return {key: torch.stack([played[key], final[key]], 1).flatten(0, 1) for key in played}


def _with_legal_action(mask: Tensor, ended: Tensor) -> Tensor:
    """An ended episode need not offer one."""
    return mask | (ended & ~mask.any(1))[:, None]
