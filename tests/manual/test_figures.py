from helpers import ROOT


def test_the_tables_are_those_of_the_recorded_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import report

    for path, text in report.pages().items():
        assert path.read_text() == text, "run benchmarks/report.py"
