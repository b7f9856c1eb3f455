"""The results page and the README say what the recorded run measured."""

import importlib

from helpers import ROOT


def test_the_tables_are_those_of_the_recorded_run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    report = importlib.import_module("report")
    assert [path.name for path, text in report.pages().items() if path.read_text() != text] == []
    rows = report.read("rows")["rows"]
    assert {(row["spill_bytes"], row["ptxas_warnings"], row["max_ways"]) for row in rows} <= {(0, 0, 0), (0, 0, 1)}
