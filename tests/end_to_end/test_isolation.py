import ipaddress
import re
import shutil
import subprocess

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate():
    return all(map(shutil.which, ["unshare", "ip", "strace"])) and subprocess.run([*ISOLATED, "true"]).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="needs strace, ip and network namespaces")
def test_the_embedded_cluster_binds_and_contacts_only_loopback_even_with_an_empty_home(commands, tmp_path):
    """Runs in a network namespace with no way out, without the variables that keep Ray and wandb quiet."""
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    commands.environment = {
        name: value for name, value in commands.environment.items() if not name.startswith(("RAY_", "WANDB_"))
    }
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
        "-o",
        trace,
    ]
    output = commands.run([*ISOLATED, *strace, *commands.train_command("dqn-cartpole run.steps=5000")], HOME=str(home))

    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    calls = re.findall(r'(\w+)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert {"bind", "connect"} <= {name for name, _ in calls}
    assert {(name, address) for name, address in calls if not is_loopback(address)} == set()
    assert "htons(53)" not in trace.read_text()  # a name server may listen on loopback
    assert "wandb is offline (no API key)" in output
