import sys

from tools.gpu_check import write_report
from tools.stages import Stage, run_together


def test_a_report_is_written_whatever_becomes_of_the_stages(tmp_path):
    stages = [
        Stage("good", [sys.executable, "-c", "import os; print(os.environ['WORD'])"], {"WORD": "hello"}),
        Stage("bad", [sys.executable, "-c", "raise SystemExit('broken')"]),
        Stage("absent", [tmp_path / "nothing"]),
    ]
    outcomes = run_together(stages, limit_s=60) + run_together([Stage("stuck", ["sleep", "600"])], limit_s=0)
    write_report(tmp_path, False, outcomes)
    report = (tmp_path / "report.md").read_text()
    for text in (
        "good | passed",
        "hello",
        "exit status 1",
        "broken",
        "did not start",
        "stuck | ran out of time",
    ):
        assert text in report
