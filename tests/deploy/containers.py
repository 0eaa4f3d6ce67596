"""A stand-in for `docker compose`: each container of compose.yaml is a process in namespaces of its own.

Commands, variables, volumes, health checks and order come from compose.yaml, and the image's variables from the
Dockerfile. The containers share a bridge that leads nowhere, and use this Python in place of the image's.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

from tests.end_to_end.commands import ROOT

SUBNET = "10.99.0"
_BRIDGE = f"ip link add name hub type bridge && ip addr add {SUBNET}.1/24 dev hub && ip link set dev hub up"
_SLOW_SWITCH = Path(__file__).with_name("slow_switch.py")
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--uts", "--fork", "--kill-child"]


def can_contain():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip", "wget"])) or ROOT.is_relative_to("/srv"):
        return False
    probe = f"{_BRIDGE} && ip link add name one type veth peer name two && mount -t tmpfs tmpfs /srv"
    return subprocess.run([*_UNSHARE, "-r", "--mount-proc", "sh", "-c", probe], capture_output=True).returncode == 0


def services(variables):
    text = (ROOT / "compose.yaml").read_text()
    return yaml.safe_load(re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: variables.get(m[1]) or m[2], text))["services"]


class Project:
    def __init__(self, folder, delay=0.0, **variables):
        """With a `delay`, a packet takes that many seconds from one container to another."""
        self.folder, self.variables, self.services = folder, variables, services(variables)
        self.is_bridged = not delay
        holder = shlex.join([sys.executable, str(_SLOW_SWITCH), str(delay)]) if delay else "cat"
        self._host = subprocess.Popen(
            [
                "unshare",
                "-rn",
                "sh",
                "-c",
                f"{_BRIDGE} && ip link set lo up && echo && exec {holder}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._host.stdout.readline()
        self.network = f"/proc/{self._host.pid}/ns/net"
        self.on_host = ["nsenter", f"--target={self._host.pid}", "--user", "--net", "--preserve-credentials"]
        self.containers = []
        for name, service in self.services.items():
            for _ in range(int(service.get("deploy", {}).get("replicas", 1))):
                self.containers.append(Container(self, name, len(self.containers) + 2))
        hosts = "".join(f"{each.address} {each.hostname} {each.service}\n" for each in self.containers)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")

    def of(self, service):
        return [container for container in self.containers if container.service == service]

    def volume(self, source):
        if "/" in source:
            return ROOT / source
        (self.folder / source).mkdir(exist_ok=True)
        return self.folder / source

    def up(self, service):
        for needed, how in self.services[service].get("depends_on", {}).items():
            self.up(needed)
            for container in self.of(needed):
                if how["condition"] == "service_healthy":
                    container.wait_until(container.is_healthy)
                else:
                    container.finish()
        for container in self.of(service):
            if not container.is_running:
                container.start()

    def close(self):
        for container in self.containers:
            container.kill()
            print(f"----- {container.hostname}\n{container.output}")  # pytest shows it after a failure
        self._host.communicate()


class Container:
    """Its files and its address outlast a restart, as Docker's do."""

    def __init__(self, project, service, number):
        self.service, self.hostname, self.address = service, f"{service}-{number}", f"{SUBNET}.{number}"
        self._project, self._number, self._settings = project, number, project.services[service]
        self._files, self._log = project.folder / self.hostname, project.folder / f"{self.hostname}.log"
        self._process, self._starts = None, 0
        self.command, self.variables = None, {}  # in place of, and beside, those of its service
        for name in ("stampede", "tmp"):
            (self._files / name).mkdir(parents=True)
        (self._files / "stampede" / "ray_bootstrap_config.yaml").write_text("{}")
        shutil.copytree(ROOT / "deploy", self._files / "deploy")
        self._log.touch()

    @property
    def output(self):
        """Since its last start."""
        return self._log.read_text()

    @property
    def pid(self):
        return self._process.pid

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        self._starts += 1
        # The shell stays as process 1, as Docker's init does.
        script = "\n".join(["set -e", *self._plug_in(), *self._mount(), '"$@"', "exit"])
        words = shlex.split(self.command or self._settings["command"])
        command = [*self._project.on_host, *_UNSHARE, "sh", "-c", script, "sh", *words]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=self._environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def is_healthy(self):
        enter = ["nsenter", f"--target={self._process.pid}", "--user", "--net", "--preserve-credentials"]
        check = [*enter, "sh", "-c", self._settings["healthcheck"]["test"]]
        return subprocess.run(check, capture_output=True, timeout=60).returncode == 0

    def wait_until(self, condition, seconds=240):
        """While it runs. Files that are not there yet count as not yet."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                if result := condition():
                    return result
            except (FileNotFoundError, LookupError):
                pass
            assert self.is_running and time.monotonic() < deadline, self.output
            time.sleep(0.3)

    def finish(self):
        assert self._process.wait(240) == 0, self.output

    def stop(self):
        self.terminate()
        self.finish()

    def terminate(self):
        """Only the command gets the signal. Whatever it leaves behind ends with it."""
        (init,) = psutil.Process(self._process.pid).children()
        min(init.children(), key=psutil.Process.create_time).send_signal(signal.SIGTERM)

    def set_cable(self, state):
        """`down` cuts it off from the other containers, and `up` ends that."""
        subprocess.run([*self._project.on_host, "ip", "link", "set", "dev", self._cable, state], check=True)

    def kill(self):
        if self.is_running:
            inside = psutil.Process(self._process.pid).children()
            self._process.kill()
            self._process.wait()
            psutil.wait_procs(inside, timeout=5)

    def _environment(self):
        image = dict(re.findall(r"^ENV (\w+)=(.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
        given = {
            name: self._project.variables.get(name) if value is None else str(value)
            for name, value in self._settings.get("environment", {}).items()
        }
        ours = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent / "site"),
            "TEST_BRIDGE": f"{SUBNET}.1:1",
            "TMPDIR": "/srv/tmp",
            "WANDB_ERROR_REPORTING": "false",
        }
        return ours | image | {name: value for name, value in given.items() if value is not None} | self.variables

    @property
    def _cable(self):
        return f"cable{self._number}-{self._starts}"

    def _plug_in(self):
        network, cable = self._project.network, self._cable
        return [
            # A new hardware address would go unheard until the others' caches expire.
            f"ip link add name eth0 address 02:00:00:00:00:{self._number:02x} type veth peer {cable} netns {network}",
            f"nsenter --net={network} ip link set dev {cable} {'master hub' * self._project.is_bridged} up",
            f"ip addr add {self.address}/24 dev eth0",
            "ip link set dev eth0 up",
            "ip link set dev lo up",
            f"hostname {self.hostname}",
        ]

    def _mount(self):
        project, settings = self._project, self._settings
        binds = [(self._files, "/srv"), *((project.folder / n, f"/etc/{n}") for n in ("hosts", "nsswitch.conf"))]
        lines = [shlex.join(["mount", "--bind", str(source), target]) for source, target in binds]
        for volume in settings["volumes"]:
            source, target, *mode = volume.split(":")
            options = ",".join(["bind", *mode])
            lines += [f"mkdir -p {target}", shlex.join(["mount", "-o", options, str(project.volume(source)), target])]
        return [
            *lines,
            "mount -t proc proc /proc",
            f"mount -t tmpfs -o size={settings.get('shm_size', '64mb').removesuffix('b')} tmpfs /dev/shm",
            f"cd {settings.get('working_dir', '$HOME')}",
        ]
