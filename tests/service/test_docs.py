"""What the manual names exists, and its figures are those of the result files."""

import json
import re

import pytest

import stampede
from benchmarks import report
from docs import api_reference
from stampede.service.config.reference import reference

DOCS = report.ROOT / "docs"
PAGES = [report.ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def test_every_setting_that_a_page_names_exists():
    known = set(re.findall(r"^\| `([\w.]+)`", reference(), re.M))
    sections = "|".join({key.partition(".")[0] for key in known if "." in key})
    known |= {key.rpartition(".")[0] for key in known} | {"run.json", "env.kwargs", "eval.env_kwargs"}
    known |= {"algorithm.bonus"}  # of the example that adds an algorithm
    in_python = {"run.log", "run.stop", "run.progress", "run.state", "run.summary", "run.call_envs"}
    for page in PAGES:
        prose = re.sub(r"^```python.*?^```|\]\(.*?\)", "", page.read_text(), flags=re.M | re.S)
        named = re.findall(rf"(?<![\w./-])(?:{sections})(?:\.\w+)+", prose)
        assert {name for name in named if not name.startswith("env.kwargs.")} - known - in_python == set(), page.name


def test_the_reference_has_the_whole_api():
    assert (page := (DOCS / "api.md").read_text()) == api_reference.reference(), "run `make docs`"
    assert set(re.findall(r"^### (\w+)$", page, re.M)) >= set(stampede.__all__)


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_tables_of_results_are_up_to_date(page):
    assert report.rewritten(page.read_text()) == page.read_text(), "run `make docs`"


def test_a_table_of_estimates_counts_errors_ranks_and_intervals(tmp_path, monkeypatch):
    pairs = [(100, 100), (315, 200), (285, 300)]
    common = {"task": "t", "method": "m", "seed": 0, "seconds": 2}
    runs = [
        common | {"estimate": found, "truth": truth, "interval": [found - 20, found + 20]} for found, truth in pairs
    ]
    (folder := tmp_path / "benchmarks" / "results").mkdir(parents=True)
    (folder / "estimates.jsonl").write_text("\n".join(map(json.dumps, runs)))
    monkeypatch.setattr(report, "ROOT", tmp_path)
    page = report.rewritten("before\n<!-- estimates -->\nstale\n<!-- end -->\nafter")
    assert page.endswith("| t | m | 5.0% | 57.5% | 2 of 3 | 0.50 | 2 of 3 | 2 |\n\n<!-- end -->\nafter")
