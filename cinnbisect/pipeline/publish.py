"""Write a result's reports."""

from __future__ import annotations

from cinnbisect.formats.report_file import REPORT, write_report
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run
from cinnbisect.pipeline.out_dir import OutDir


def publish(result: Result, out: OutDir, runs: tuple[Run, Run] | None = None) -> None:
    """Every comparing command ends here. ``runs`` is for sources that are not run directories."""
    write_report(result, out.own(REPORT))
