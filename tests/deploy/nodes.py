"""A run on separate nodes, which a test or a benchmark adds, kills, drains and cuts off."""

import json
import shlex

from tests.deploy.containers import Project
from tests.end_to_end.commands import Commands

SLEEPY = (
    "env.factory=sleeper:Sleeper run.steps=null run.target_return=null run.log_seconds=0.5 model.hidden=[16] "
    "model.widen=false eval.episodes=1 eval.envs=1 wandb.mode=disabled"
)


class Nodes(Project):
    """compose.yaml's head and trainer, and up to `most` workers. Head and trainer have no room for any role."""

    def __init__(self, folder, most, cpus_each=1, delay=0.0):
        variables = {"STAMPEDE_CODE": "./tests/deploy/code", "STAMPEDE_WORKER_CPUS": str(cpus_each)}
        super().__init__(folder, delay, STAMPEDE_WORKERS=str(most), **variables)
        (head,), (self.trainer,) = self.of("head"), self.of("trainer")
        for container in (head, self.trainer):
            container.variables = {"RAY_OVERRIDE_RESOURCES": json.dumps({"memory": 1})}
        self.run = Commands(folder)
        self.run.run_dir = self.volume("runs") / "run"
        self.up("head")

    def train(self, words, workers=0):
        """The run starts once that many `workers` have joined."""
        self.trainer.variables |= {"STAMPEDE_RUN": "run", "STAMPEDE_WORKERS": str(workers)}
        self.trainer.command = f"sh /srv/deploy/trainer.sh head:6379 {words}"
        self.trainer.start()

    def drive(self, command):
        """Runs any command on the trainer's node."""
        script = f"sh /srv/deploy/node.sh --address=head:6379 --num-cpus=0 && RAY_ADDRESS=head:6379 exec {command}"
        self.trainer.command = shlex.join(["sh", "-c", script])
        self.trainer.start()

    def add_worker(self, but=None):
        worker = next(worker for worker in self.of("worker") if not worker.is_running and worker is not but)
        worker.start()
        return worker

    def node_of(self, role):
        return next(each for each in self.containers if each.address == self.run.roles[role]["node"])

    def wait_until(self, condition):
        return self.trainer.wait_until(condition)

    def wait_for_roles(self, count, on):
        """Until `count` roles are ready on exactly these workers, and the run is seen to learn."""

        def are_there():
            ready = [role["node"] for role in self.run.roles.values() if role["ready"]]
            return len(ready) == count and set(ready) == {worker.address for worker in on}

        self.wait_until(are_there)
        self.wait_for_learning()

    def wait_for_learning(self):
        """Until steps and updates both go up from what the next row of metrics shows."""
        seen = len(self.wait_until(lambda: self.run.column("updates")))
        for key in ("env_steps", "updates"):
            self.wait_until(lambda key=key: self.run.column(key)[-1] > min(self.run.column(key)[seen:][:-1] or [1e18]))
