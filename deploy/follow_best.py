"""follow_best.py RUN URL: has the server at URL read its run again whenever that has a new best policy."""

import sys
import time
from pathlib import Path

from stampede.client import Client
from stampede.errors import BadInput, RunFailure


def follow(run: Path, client: Client) -> None:
    served = None
    while True:
        # A run without evaluations has only a latest policy, whose name comes second.
        saved = [path.stat().st_mtime_ns for path in sorted(run.glob("checkpoints/policy-*.safetensors"))[:1]]
        try:
            if saved != served:
                client.change_policy()
        except (BadInput, RunFailure) as error:
            print(f"The server keeps its policy for now: {error}")
        else:
            served = saved
        time.sleep(5)


if __name__ == "__main__":
    follow(Path(sys.argv[1]), Client(sys.argv[2], patience=120))
