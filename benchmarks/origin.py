"""Where a measurement was made, for its line in a result file."""

import os
import subprocess


def origin(commit: str | None = None) -> dict[str, str]:
    """`commit` is for a copy of the source that has no git history."""
    query = "nvidia-smi --query-gpu=name --format=csv,noheader"
    card = subprocess.run(query, shell=True, capture_output=True, text=True).stdout.strip()
    commit = commit or subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    return {"machine": f"{card or 'no GPU'}, {len(os.sched_getaffinity(0))} cores", "commit": commit}
