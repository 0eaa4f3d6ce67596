"""compose.yaml under a real engine, as a project of its own that leaves a user's containers and images alone."""

import contextlib
import json
import os
import shutil
import subprocess
import time
import uuid

from tests.end_to_end.commands import ROOT

ENGINE = os.environ.get("TEST_ENGINE")
"""`docker` or `podman`. For podman, DOCKER_HOST must name its socket."""

_COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
_IMAGE = "docker.io/library/stampede-test"


def engine(*words):
    return _output_of([ENGINE, *words])


def _output_of(command, environment=None):
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"{command}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


class Compose:
    def __init__(self, **variables):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("STAMPEDE_", "WANDB_"))}
        self.variables = own | variables | {"STAMPEDE_IMAGE": os.environ.get("TEST_IMAGE", _IMAGE)}
        self.variables |= {"STAMPEDE_PORT": "0", "STAMPEDE_SERVE_PORT": "0", "WANDB_MODE": "disabled"}
        self._name = f"stampede-test-{uuid.uuid4().hex[:8]}"

    def __call__(self, *words):
        return _output_of([*_COMPOSE, "--project-name", self._name, *words], self.variables)

    def build(self):
        """TEST_IMAGE names an image that is there already. Compose's own build needs BuildKit, which podman lacks."""
        if "TEST_IMAGE" not in os.environ:
            engine("build", "--layers=false", "--tag", _IMAGE, ".") if ENGINE == "podman" else self("build")

    def up(self, *words):
        self("up", "--detach", "--no-build", "--pull", "never", *words)

    def address_of(self, service, port):
        return self("port", service, str(port)).strip()

    def containers(self, service):
        """Their ids by their addresses."""
        template = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
        return {
            engine("inspect", "--format", template, each).strip(): each for each in self("ps", "-q", service).split()
        }

    def read(self, path, service="head"):
        return self("exec", "-T", service, "cat", path)

    def wait_until(self, condition, seconds=600):
        """Files that are not there yet count as not yet."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(ChildProcessError, LookupError):
                if result := condition():
                    return result
            time.sleep(2)
        raise TimeoutError(condition)

    def close(self):
        print(self("logs", "--tail", "80"))  # pytest shows it after a failure
        self("down", "--volumes", "--timeout", "1")


class Run:
    """A run's folder in the project's volume."""

    def __init__(self, compose, name):
        self._compose, self._folder = compose, f"/srv/stampede/runs/{name}"

    @property
    def summary(self):
        return json.loads(self._compose.read(f"{self._folder}/summary.json"))

    @property
    def roles(self):
        return json.loads(self._compose.read(f"{self._folder}/roles.json"))

    @property
    def row(self):
        """The latest row of training metrics."""
        lines = self._compose.read(f"{self._folder}/metrics.jsonl").split("\n")[:-1]
        return [row for row in map(json.loads, lines) if "steps_per_second" in row][-1]

    def wait_for_learning(self):
        before = self._compose.wait_until(lambda: self.row)
        self._compose.wait_until(lambda: all(self.row[key] > before[key] for key in ("env_steps", "updates")))
