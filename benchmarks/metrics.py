"""How long a resume takes to read its earlier metrics, by the run's age."""

import json
import tempfile
import time

from benchmarks.result_file import ResultFile, parser_for
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.files.storage import Storage

BYTES_A_WEEK = 330_000_000


def main() -> None:
    results = ResultFile(parser_for("metrics", __doc__).parse_args())
    row = json.dumps({"env_steps": 1} | {f"learner/metric_{index}": 1 / 3 for index in range(26)}).encode() + b"\n"
    with tempfile.TemporaryDirectory() as name:
        folder = Storage(name)
        for week in range(1, 11):
            with (folder.local / "metrics.jsonl").open("ab") as file:
                file.write(row * (BYTES_A_WEEK // len(row)))
            began, metrics = time.monotonic(), MetricsFile(folder)
            rows = len([*metrics.sample(), *metrics.tail()])
            results.add({"weeks": week, "rows_read": rows, "seconds": round(time.monotonic() - began, 2)})
