"""Write a result's reports."""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect import __version__
from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.formats.report_file import REPORT, write_report
from cinnbisect.model import secrets
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report import html
from cinnbisect.report.group_details import Evidence, open_runs

PAGE = "report.html"
Rows = Sequence[tuple[str, str]]


def publish(result: Result, out: OutDir, runs: tuple[Run, Run] | None = None, rows: Rows = ()) -> None:
    """Every comparing command ends here. ``runs`` is for sources that are not run directories.

    ``rows`` are the job's own labelled lines, as in the terminal.
    """
    _hide_secrets(result)
    rows = secrets.hidden_in(rows)
    write_report(result, out.own(REPORT))
    try:
        page = _page(result, out, runs or (open_runs(result) if result.groups else None), rows)
    except InputError as error:  # the verdict stands without the runs
        page = _page(result, out, None, rows, f"this page shows no tensors or programs, because {error}")
    write_atomically(out.own(PAGE), page.encode())


def _hide_secrets(result: Result) -> None:
    """This changes the caller's result, which goes on to the terminal and to other reports."""
    for info in (result.base, result.other):
        secrets.learn_from_launch(info.command)
    hidden = secrets.hidden_in(result)
    for name in result.__struct_fields__:
        setattr(result, name, getattr(hidden, name))


def _page(result: Result, out: OutDir, runs: tuple[Run, Run] | None, rows: Rows, *notices: str) -> str:
    evidence = Evidence(result, runs)
    views, rtol = evidence.page_views(), evidence.usual_rtol()
    return html.render(result, views, rtol, notices, __version__, rows, out.path)
