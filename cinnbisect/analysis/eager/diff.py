"""Compare a whole run with an eager one. A group is one tensor that a statement made, or one result."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.eager_format import GRADIENT_OF, IN_ORDER_FLAG
from cinnbisect.agent.common.watch import Symptom
from cinnbisect.analysis.eager.compare_call import CallComparison
from cinnbisect.analysis.eager.locate_line import Culprit, Locator
from cinnbisect.analysis.eager.match_tensors import StaticCall, lines_of, part_of, static_calls
from cinnbisect.analysis.verdict import Assessment, has_crashed, not_compared, why_unusable
from cinnbisect.analysis.walk.overwrites import EVIDENCE, describe_overwrite
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Check, Finding, Group, Pair, Status
from cinnbisect.model.run import Program, Run
from cinnbisect.numerics.compare import compare

_NO_FUNCTION = (
    "no to_static function was called in the recorded steps. Give --to-static CLASS, or other --steps"
)
_WORST_FIRST = ("wrong", "inherits", "agrees")


def is_eager(run: Run) -> bool:
    return bool(run.info.settings.get("eager"))


def diff_with_eager(base: Run, other: Run, tolerance: Tolerance) -> Assessment:
    """Find the line behind each symptom that the eager watch saw in ``other``."""
    if reason := _why_incomparable(base, other):
        return not_compared(base.info, other.info, reason)
    functions, groups = static_calls(other), _Groups()
    seen = Assessment(base.info, other.info, tolerance, groups.all, runs=(base, other))
    in_order = other.info.flags.get(IN_ORDER_FLAG) == "True"
    paired = list(_paired(base, other, functions))
    for index, function, symptom in paired:
        # A fault within the tolerance would leave every tensor agreeing, so the search needs a smaller one.
        output = symptom.output if symptom else None
        limit = Tolerance(output.error / 4) if output and output.agrees else tolerance
        compared = CallComparison(index, base.calls[index], function, limit)
        culprit = _culprit(compared, symptom, in_order) if symptom else None
        group = groups.add(compared, culprit)
        if symptom and culprit and group:
            seen.findings.append(_finding(compared, symptom, culprit, group))
    for finding in seen.findings:
        finding.inherited_by = sum(g.cause == finding.group and g.status == "inherits" for g in groups.all)
    seen.findings.sort(key=lambda finding: (finding.step, finding.phase == "backward"))
    seen.steps, seen.ranks = sorted({c.step for c in other.calls}), sorted({c.rank for c in other.calls})
    if not has_crashed(other.info) and not other.eager_symptoms:
        for text in _gaps(other, functions, len(paired)):
            seen.rule_out_match(text)
    return seen


def _why_incomparable(base: Run, other: Run) -> str:
    if not is_eager(base):
        return "the eager run can only be the base. Give the two the other way round"
    if why_unusable(base.info) or not base.calls:
        return why_unusable(base.info) or base.info.detail or _NO_FUNCTION
    if is_eager(other):
        return "nothing was compiled: both runs are eager. Record the second with --profile static"
    if other.calls and not other.eager_watches and not has_crashed(other.info):
        return (
            f"the {other.info.profile} run was not checked against eager mode as it ran. "
            "Record it again with --profile static, or with a profile that has `base: eager`"
        )
    return ""


def _gaps(other: Run, functions: list[StaticCall], paired: int) -> Iterator[str]:
    if not functions:
        yield other.info.detail or _NO_FUNCTION
    elif not any(function.programs for function in functions):
        yield (
            "nothing was compiled: the to_static functions ran eagerly. SOT does that to graphs of fewer "
            "than 10 ops; set MIN_GRAPH_SIZE=0, or use full_graph=True"
        )
    elif not paired:
        yield "the runs have no function in common. Record both from the same script"


def _paired(
    base: Run, other: Run, functions: list[StaticCall]
) -> Iterator[tuple[int, StaticCall, Symptom | None]]:
    """Pair the calls of each function in their order within a step. Yield the eager one's position."""
    symptoms = {(found.rank, found.step, found.key, found.turn): found for found in other.eager_symptoms}
    eager_calls: dict[tuple[int, int, int, str], list[int]] = defaultdict(list)
    for index, call in enumerate(base.calls):
        eager_calls[call.rank, call.process, call.step, call.program.key].append(index)
    turns: Counter[tuple[int, int, int, str]] = Counter()
    for function in functions:
        call = function.call
        moment = call.rank, call.process, call.step, call.program.key
        for index in eager_calls[moment][turns[moment] :][:1]:
            yield index, function, symptoms.get((call.rank, call.step, call.program.key, turns[moment]))
        turns[moment] += 1


def _culprit(compared: CallComparison, symptom: Symptom, in_order: bool) -> Culprit | None:
    """Return None where the recordings cannot show the line, as when the two runs have drifted apart.

    ``in_order`` says that Paddle ran the static ops in the program's order, and so drew as eager mode does.
    """
    results = (compared.graph.outputs.get(label, -1) for label in symptom.wrong)
    values = [v for v in results if v in compared.graph.producers and v not in compared.agreeing]
    if values and symptom.cause:  # no line of the function is at fault
        return Culprit(values[0], values[0], [])
    if not values or not compared.starts_alike(symptom.phase == "backward"):
        return None
    culprit = Locator(compared).locate(values)
    may_be_order = symptom.phase == "forward" and compared.static.may_reorder_draws(
        lines_of(culprit.suspects)
    )
    return None if may_be_order and not in_order else culprit


class _Groups:
    def __init__(self) -> None:
        self.all: list[Group] = []
        self._by_value: dict[tuple[Program, int], Group] = {}

    def add(self, compared: CallComparison, culprit: Culprit | None) -> Group | None:
        """Add a check for each tensor that agrees, is wrong, or inherits the error. Return the wrong group.

        Any other tensor gets none: ``to_static`` is free to compute the same results by other steps.
        """
        differing = compared.comparisons.keys() & compared.graph.output_values if culprit else set()
        unmatched = Locator(compared).unmatched_behind(differing) & compared.base.keys() if culprit else set()
        blamed = None
        for value in sorted(compared.graph.producers):
            if culprit and value == culprit.value:
                blamed = self._check(compared, value, "wrong")
                blamed.cause = blamed.id
            elif value in compared.agreeing and value in compared.comparisons:
                self._check(compared, value, "agrees")
            elif blamed and value in unmatched:
                self._check(compared, value, "inherits").cause = blamed.id
        return blamed

    def _check(self, compared: CallComparison, value: int, status: Status) -> Group:
        call, counterpart = compared.eager, compared.counterparts.get(value)
        group = self._by_value.get((call.program, value)) or self._new_group(compared, value)
        check = Check(
            counterpart.call if counterpart else compared.static.index,
            compared.index,
            call.rank,
            call.step,
            status,
            None,
        )
        if comparison := compared.comparisons.get(value):
            check.error, check.summarized = comparison.needed_rtol, comparison.summarized
        # A group has room for one static value, which must then be its counterpart in every call.
        outputs = [Pair(counterpart.value, value)] if counterpart else []
        nodes = [counterpart.graph.producers[counterpart.value]] if counterpart and counterpart.node else []
        if not group.checks:
            group.outputs, group.kernel_nodes = outputs, nodes
        elif (group.outputs, group.kernel_nodes) != (outputs, nodes):
            group.outputs, group.kernel_nodes = [], []
        group.checks.append(check)
        group.status = min(group.status, status, key=_WORST_FIRST.index)
        return group

    def _new_group(self, compared: CallComparison, value: int) -> Group:
        node, program, counterpart = (
            compared.node(value),
            compared.eager.program,
            compared.counterparts.get(value),
        )
        kernel = (counterpart and counterpart.node) or node
        sources = [node.source] if node.source else []
        group = Group(
            len(self.all), program.name, node.phase, [kernel.name], [node.name], sources, node.layer
        )
        group.status, group.op_nodes = "agrees", [compared.graph.producers[value]]
        parents = (
            self._by_value.get((program, read)) for read in node.inputs if read not in node.shape_inputs
        )
        group.parents = sorted({parent.id for parent in parents if parent})
        self.all.append(group)
        self._by_value[program, value] = group
        return group


def _finding(compared: CallComparison, symptom: Symptom, culprit: Culprit, group: Group) -> Finding:
    call, counterpart = compared.eager, compared.counterparts.get(culprit.value)
    named = [node.source for node in culprit.suspects if node.source]
    sources = msgspec.convert(symptom.sources, list[Source]) if symptom.cause else list(dict.fromkeys(named))
    group.sources, group.kernels = sources or group.sources, _static_ops(compared, culprit)
    finding = Finding(
        group.id, False, call.rank, call.step, group.phase, group.kernels, group.ops, group.sources
    )
    finding.groups, finding.steps, finding.ranks = [group.id], [call.step], [call.rank]
    finding.call, finding.base_call = group.checks[-1].call, compared.index
    finding.op_nodes = group.op_nodes
    if symptom.cause:
        finding.note = symptom.cause
        return finding
    finding.value = Pair(counterpart.value, culprit.value) if counterpart else None
    finding.output, finding.layer = compared.comparisons.get(culprit.value), group.layer
    finding.note = "; ".join(_remarks(compared, culprit))
    finding.evidence = (
        "of the tensors that lead to the wrong result, this is the first to differ from eager mode"
    )
    if group.ops[0].startswith(GRADIENT_OF) and len(group.sources) == 1:
        # The name of a gradient does not say what computes it.
        finding.ops = [op for node in culprit.suspects[-1:] for op in node.members] or group.ops
    _blame_overwriter(finding, group, compared)
    return finding


def _static_ops(compared: CallComparison, culprit: Culprit) -> list[str]:
    """Name the ops of the blamed lines whose results agree with no eager tensor."""
    made = compared.static.made_at(part_of(compared.node(culprit.value)), lines_of(culprit.suspects))
    counterpart = compared.counterparts.get(culprit.value)
    if counterpart and counterpart.call != compared.static.index:
        made = [other for other in made if (other.call, other.value) <= (counterpart.call, counterpart.value)]
    known = compared.agreeing_digests()
    return list(dict.fromkeys(t.node.name for t in made if t.node and t.tensor.digest not in known))


def _remarks(compared: CallComparison, culprit: Culprit) -> Iterator[str]:
    result, function = compared.node(culprit.result), compared.eager.program.name
    comparison, own = compared.comparisons.get(culprit.result), compared.comparisons.get(culprit.value)
    if comparison is None:
        yield f"only the eager run of {function} returns {result.name}"
    elif culprit.value != culprit.result:
        count = f"{comparison.off:,} of {math.prod(comparison.shape):,} elements"
        how = "its type" if comparison.base_type else count
        yield f"it reaches {result.name} of {function}, which differs in {how}"
    if own and bool(own.base_nan) != bool(own.other_nan):
        wrong, right = ("eager mode", "to_static") if own.base_nan else ("to_static", "eager mode")
        yield f"{wrong} gives NaN here, and {right} does not"
    lines = lines_of(culprit.suspects)
    can_tell = result.phase == "forward" and lines and compared.static.holds_every_value
    if can_tell and not compared.static.uses_lines(lines):
        yield "the static program uses nothing that this line computes"
    if result.phase == "forward" and compared.draws_differently():
        yield "from the same seed, the runs drew different amounts of random numbers"


def _blame_overwriter(finding: Finding, group: Group, compared: CallComparison) -> None:
    """Move a finding to the op that overwrote its value, if that was right when it was written."""
    expected = compared.base.get(finding.value.base_value or 0) if finding.value else None
    for call in compared.static.programs.values():
        graph = call.program.kernels
        for overwrite in call.overwrites:
            written, writer = call.tensors.get(overwrite.value), graph.nodes[overwrite.writer]
            if (
                expected
                and written
                and writer.source
                and compare(expected, written, compared.tolerance).agrees
            ):
                finding.kernels = finding.ops = group.kernels = [writer.name]
                finding.sources = group.sources = [writer.source]
                finding.layer, finding.kind, finding.confirmed = writer.layer, "overwrite", True
                finding.note, finding.evidence = describe_overwrite(graph, overwrite), EVIDENCE
                return
