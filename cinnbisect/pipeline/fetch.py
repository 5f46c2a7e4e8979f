"""Choose the tensors to fetch from the failing call, where they did not fit the disk budget at first."""

from __future__ import annotations

from pathlib import Path

from cinnbisect.agent.common.store import FILE_BYTES
from cinnbisect.analysis.verdict import Assessment
from cinnbisect.model.result import Group
from cinnbisect.model.run import Call
from cinnbisect.model.tensor import DTYPES

MOST_BYTES = 1e9  # at a time, since each tensor is then replayed, which takes far longer than storing it


def disk_used(directory: Path) -> int:
    """Count each file once, however many links it has."""
    found = (path.lstat() for path in directory.rglob("*"))
    return sum({status.st_ino: status.st_blocks * 512 for status in found}.values())


def _values(groups: list[Group]) -> list[int]:
    return [pair.value for group in groups for pair in (*group.inputs, *group.outputs)]


def wanted_values(seen: Assessment, call: Call, position: int, room: float) -> list[int]:
    """Return what it takes to judge the suspects, the most urgent first, as far as it fits into ``room``."""
    checks = [(g, check) for g in seen.groups for check in g.checks if check.call == position]
    curing = set(call.cure.minimal or ()) if call.cure else set()
    needs = [
        [
            *_values([seen.groups[number] for number in finding.groups]),
            *(pair.value for pair in finding.feeds),
        ]
        for finding in seen.findings
        if not finding.confirmed
    ]
    for group in (group for group, _ in checks if curing.intersection(group.kernel_nodes)):
        needs.append(_values([group, *(seen.groups[number] for number in group.parents)]))
    if not curing:
        needs += [_values([group]) for group, check in checks if check.status == "unchecked"]
    wanted: dict[int, None] = {}
    room = min(room, MOST_BYTES)
    for values in needs:
        known = (value for value in values if value in call.tensors and value not in wanted)
        missing = {value: call.tensors[value] for value in known if not call.tensors[value].stored}
        cost = sum(t.size * DTYPES[t.dtype].itemsize + FILE_BYTES for t in missing.values())
        if cost <= room:
            room -= cost
            wanted |= dict.fromkeys(missing)
    return list(wanted)
