"""``report.html``: one file that fetches nothing. Its verdict is plain HTML; scripts draw the groups."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.report import answer, curve, listing, wording
from cinnbisect.report.group_facts import is_indirect
from cinnbisect.report.page_data import Views, pack

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("common.js", "plot.js", "graph.js", "map.js", "group.js", "table.js", "main.js")
MAX_LISTED = 100  # of findings, or of the entries in one list of a job's details
MAX_DEPTH = 8  # of a job's details


def _printable(value: object) -> object:
    return wording.printable(value) if type(value) is str else value


def render(
    result: Result,
    views: Views,
    rtol: tuple[str, float] | None,
    notices: Iterable[str],
    version: str,
    job_rows: Sequence[tuple[str, str]],
    out: Path,
) -> str:
    """``views`` has every group, in any order. ``rtol``, with its dtype, is drawn across the plot.

    ``job_rows`` are the labelled lines that the job also prints in the terminal.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = "\n".join((_PAGE / name).read_text("utf-8") for name in _SCRIPTS)
    # The result of two logs holds only the rows that are wrong, which make no graph.
    browsable = bool(result.groups) and wording.source_kind(result) != "nan_logs"
    return environment.get_template("report.html.j2").render(
        result=result,
        words=wording,
        headline=answer.headline(result),
        parts=answer.parts(result, job_rows, MAX_LISTED),
        failed=answer.failed_run(result),
        browsable=browsable,
        curve=curve,
        chart=curve.step_chart(result),
        unjudged_heirs=sum(group.status == "inherits" and bool(group.reason) for group in result.groups),
        indirect=sum(map(is_indirect, result.groups)),
        version=version,
        notices=[*answer.notices(result), *notices],
        commands=_commands(result, out),
        facts=_run_facts(result.base, result.other, result.reason),
        flags=_differences(result.base.flags, result.other.flags),
        settings=_differences(result.base.settings, result.other.settings),
        details=msgspec.to_builtins(result.details),
        tensor_columns=listing.TENSOR_COLUMNS,
        max_listed=MAX_LISTED,
        max_depth=MAX_DEPTH,
        data=Markup(pack(result, views, rtol)) if browsable else "",
        style=Markup((_PAGE / "report.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _commands(result: Result, out: Path) -> list[str]:
    """A page is read later and elsewhere, so it names the directory from which its paths start."""
    first = [str(finding.group) for finding in result.findings[:1] if result.groups]
    show = shlex.join(["cinnbisect", "show", str(out), *first])
    return [shlex.join(["cd", str(Path.cwd())]), *result.next_commands, show]


def _run_facts(base: RunInfo, other: RunInfo, reason: str) -> list[tuple[str, str, str]]:
    left, right = (
        {
            "compiler": info.compiler,
            "Paddle": info.paddle,
            "device": info.device,
            "Python": info.python,
            "command": shlex.join(info.command),
            "ending": info.ending if info.detail in reason else f"{info.ending}: {info.detail}",
            "took": f"{info.seconds:.1f} s" if info.seconds else "",
            "path": info.path,
        }
        for info in (base, other)
    )
    return [(name, left[name], right[name]) for name in left if left[name] or right[name]]


def _differences(base: dict[str, Any], other: dict[str, Any]) -> list[tuple[str, str, str]]:
    names = sorted(name for name in {*base, *other} - {"name"} if base.get(name) != other.get(name))
    return [(name, _setting(base.get(name)), _setting(other.get(name))) for name in names]


def _setting(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "(none)"
    return "(not set)" if value is None else str(value)
