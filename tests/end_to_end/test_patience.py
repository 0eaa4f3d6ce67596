import sys

SCRIPT = """
import time, ray
from service import cluster
from service.calls import Calls

with cluster.embedded(cluster.machine()):
    calls = Calls(patience=1)
    calls.add("actor 3", ray.remote(lambda: time.sleep(1000)).remote())
    while calls:
        calls.poll()
"""


def test_a_role_that_hangs_ends_the_run_and_is_ended_with_it(commands):
    output = commands.run([sys.executable, "-c", SCRIPT], status=1)
    assert "The actor 3 has not answered for run.patience=1 seconds" in output
