"""A sweep's answer: in the terminal, as a page, and as JUnit XML."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import jinja2

from cinnbisect import __version__, report
from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.terminal import Screen
from cinnbisect.report.wording import listed, plural, printable
from cinnbisect.sweep.causes import FAILING, Cause, SweepFile, SweptCase

PAGE, JUNIT = "report.html", "junit.xml"
MAX_CAUSES, MAX_CASES = 10, 4  # of each list in the terminal, so that the answer fits a screen
VERDICTS = ("crash", "mismatch", "inconclusive", "broken", "match")  # the worst first
_APART = {"inconclusive": "Inconclusive", "broken": "Broken, with no compiler to blame"}
_PREDICTOR = {True: "the Predictor has it too", False: "not in the Predictor", None: ""}


def headline(sweep: SweepFile) -> str:
    counts, standings = Counter(c.verdict for c in sweep.cases), Counter(c.standing for c in _all(sweep))
    profiles = sorted({case.profile for case in sweep.cases} - {""})
    versions = sorted({case.paddle for case in sweep.cases} - {""})
    causes = ", ".join(f"{count} {standing}" for standing, count in standings.items() if standing)
    parts = [
        plural(len(sweep.cases), "case") + (f" under {listed(profiles)}" if profiles else ""),
        f"Paddle {listed(versions)}" if versions else "",
        ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if verdict in counts),  # type: ignore[index]
        plural(len(sweep.causes), "cause") + (f" ({causes})" if causes else ""),
    ]
    return " · ".join(filter(None, parts))


def _all(sweep: SweepFile) -> list[Cause]:
    """With a baseline, what is new comes first."""
    return [*sorted(sweep.causes, key=lambda cause: cause.standing == "known"), *sweep.gone]


def print_sweep(sweep: SweepFile, out: Path) -> None:
    screen, causes = Screen(), _all(sweep)
    colour = {0: "green", 1: "red"}.get(sweep.exit_code, "yellow")
    screen.labelled("SWEPT  ", headline(sweep), f"bold {colour}")
    screen.line()
    for cause in causes[:MAX_CAUSES]:
        label = f"{cause.id}  {plural(len(cause.cases), 'case'):>9}  "
        screen.labelled(label, ": ".join(filter(None, [cause.standing, cause.title])), "bold")
        if cause.report:
            remark = cause.note and ("see its note" if cause.reproducer else "no reproducer")
            more = [str(out / cause.report), remark, _PREDICTOR[cause.in_predictor]]
            screen.labelled(" " * len(label), " · ".join(filter(None, more)))
    if len(causes) > MAX_CAUSES:
        screen.line(f"and {len(causes) - MAX_CAUSES} more, on the page")
    for verdict, title in _APART.items():
        if cases := [case for case in sweep.cases if case.verdict == verdict]:
            screen.line(f"{title}:", "bold")
            for case in cases[:MAX_CASES]:
                screen.clipped(f"  {case.path}: {case.reason}")
            if len(cases) > MAX_CASES:
                screen.line(f"  and {len(cases) - MAX_CASES} more, on the page")
    if partly := sum(bool(case.unexplored) for case in sweep.cases):
        screen.labelled("Note: ", f"{plural(partly, 'case')} may have further faults; the page says why")
    if sweep.passed_over:
        files = plural(len(sweep.passed_over), "file")
        screen.labelled("Note: ", f"passed over {files}, such as {sweep.passed_over[0]}. Name one to run it")


def write_reports(sweep: SweepFile, out: OutDir) -> None:
    write_atomically(out.own(JUNIT), junit(sweep))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, Path(report.__file__).with_name("page")]),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("sweep.html.j2").render(
        sweep=sweep,
        headline=headline(sweep),
        cases={case.path: case for case in sweep.cases},
        verdicts=VERDICTS,
        titles=_APART,
        has_page=lambda directory: bool(directory) and (out.path / directory / PAGE).is_file(),
        predictor=_PREDICTOR,
        version=__version__,
    )
    write_atomically(out.own(PAGE), page.encode())


def _outcome(case: SweptCase) -> str | None:
    """A case fails or errs in the XML exactly if it would make the sweep exit with 1 or 125."""
    if case.verdict == "match":
        return None
    return "skipped" if case.known else "failure" if case.verdict in FAILING else "error"


def junit(sweep: SweepFile) -> bytes:
    counts, titles = Counter(map(_outcome, sweep.cases)), {cause.id: cause.title for cause in sweep.causes}
    totals = {"failures": counts["failure"], "errors": counts["error"], "skipped": counts["skipped"]}
    totals["tests"] = len(sweep.cases)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {name: str(count) for name, count in totals.items()})
    suite.attrib |= {"name": "cinnbisect sweep", "time": f"{sum(c.seconds for c in sweep.cases):.2f}"}
    for case in sweep.cases:
        names = {"classname": printable(case.profile or "sweep"), "name": printable(case.path)}
        test = ElementTree.SubElement(suite, "testcase", names, time=f"{case.seconds:.2f}")
        if outcome := _outcome(case):
            causes = "; ".join(f"{name}: {titles[name]}" for name in case.causes)
            message = printable(("known: " if case.known else "") + (causes or case.reason))
            child = ElementTree.SubElement(test, outcome, type=case.verdict, message=message)
            child.text = printable("\n".join(filter(None, [case.reason, case.unexplored, case.result])))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
