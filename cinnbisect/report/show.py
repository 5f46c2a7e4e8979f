"""The job of ``cinnbisect show``."""

from __future__ import annotations

from collections.abc import Sequence

from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Check, Group
from cinnbisect.report import answer, group_text, wording
from cinnbisect.report.cinn_dump import ADVICE
from cinnbisect.report.group_details import Evidence, ReadingLimit, generated_source
from cinnbisect.report.group_facts import GroupFacts
from cinnbisect.report.saved import Saved
from cinnbisect.report.terminal import Screen, print_result, print_verdict


def list_groups(saved: Saved, groups: Sequence[Group]) -> None:
    screen, result = Screen(), saved.result
    if saved.kind == "dump":
        _list_dump(screen, saved, groups)
        return
    if saved.kind == "run":
        screen.labelled("RUN  ", _run_headline(saved), "bold")
        if not all(group.ops for group in result.groups):
            screen.labelled("", "Only a comparison with a base run tells which ops a new kernel replaces.")
        if result.other.ending not in ("finished", "stopped"):
            screen.labelled(f"Ended as {result.other.ending}: ", result.other.detail, "yellow")
    elif not result.groups:
        print_result(result)
    else:
        print_verdict(screen, result)
        for sentence in filter(
            None, [result.reason and answer.explanation(result), answer.cause_sentence(result)]
        ):
            screen.labelled("", sentence)
        counts = (f"{status} {count:,}" for status, count in wording.status_counts(result.groups))
        screen.labelled("Groups: ", " · ".join(counts), "dim")
    if groups:
        screen.line()
        group_text.print_groups(screen, groups, saved.kind == "result")


def _run_headline(saved: Saved) -> str:
    result, info = saved.result, saved.result.other
    parts = [
        info.profile,
        f"compiler: {info.compiler}",
        info.paddle and f"Paddle {info.paddle}",
        wording.counted("step", result.steps) if result.steps else "",
        wording.counted("rank", result.ranks) if len(result.ranks) > 1 else "",
        f"{wording.plural(len(result.groups), 'group')}, not checked against anything",
    ]
    return " · ".join(filter(None, parts))


def _list_dump(screen: Screen, saved: Saved, groups: Sequence[Group]) -> None:
    calls, everything = saved.run.calls if saved.run else [], saved.result.groups
    ops = sum(len(call.program.ops.nodes) for call in calls)
    size = f"{wording.plural(len(calls), 'program')} of {wording.plural(ops, 'op')}"
    before_clustering = bool(everything) and all(group.kernels == ["cinn_op.group"] for group in everything)
    count = wording.plural(len(everything), "group" if before_clustering else "fusion group")
    screen.labelled(
        "CINN DUMP  ", f"{count}{', from before clustering,' * before_clustering} in {size}", "bold"
    )
    if not everything:
        screen.labelled("", f"This dump is from before fusion or after lowering. {ADVICE}.")
    if groups:
        screen.line()
        views = [saved.evidence.view(group, group.checks[0]) for group in groups]
        group_text.print_fusions(screen, groups, views)


def show_group(saved: Saved, group: Group, check: Check | None) -> None:
    screen = Screen()
    try:
        evidence, why_no_tensors = saved.evidence, ""
    except InputError as error:
        evidence, why_no_tensors = Evidence(saved.result, None), str(error)
    view = evidence.view(group, check, maps=ReadingLimit() if saved.kind == "result" else None)
    rtol, compared = evidence.usual_rtol(), saved.kind == "result"
    facts = GroupFacts(saved.result, rtol and rtol[1], compared).rows(group, view)
    group_text.print_group(screen, group, facts, compared)
    titles = ("Unfolded", "In the dump") if saved.kind == "dump" else wording.side_titles(saved.result)
    if view.before is view.after:  # a single run that no compiler touched
        view.before, titles = None, ("", "In the program")
    group_text.print_view(screen, group, view, titles, saved.kind != "dump")
    if code := generated_source(saved.result.other, group):
        group_text.print_source(screen, code)
    if why_no_tensors:
        screen.line()
        screen.labelled("Note: ", why_no_tensors, "yellow")
