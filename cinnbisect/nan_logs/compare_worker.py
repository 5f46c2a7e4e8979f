"""Compare one worker's two logs. Only counts and each status's first row are kept, however long they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from cinnbisect.formats.foreign.nan_log import LogRow
from cinnbisect.formats.foreign.nan_log_ranks import RankLog
from cinnbisect.model.comparison import Tolerance
from cinnbisect.nan_logs import row_rules
from cinnbisect.nan_logs.match_rows import RowPairing
from cinnbisect.nan_logs.row_rules import RowRules
from cinnbisect.nan_logs.steps import StepCounter
from cinnbisect.nan_logs.table import Table
from cinnbisect.report.wording import plural


@dataclass
class FirstOfStatus:
    """The first row that got a status."""

    status: str
    base: LogRow | None
    other: LogRow | None
    row: LogRow  # the other's, if there is one
    step: int
    factor: float  # the loss scale if it applies to this row, else 1

    def describe(self) -> str:
        base, other, header = self.base, self.other, self.row.header
        name = f" {header.name}" if header.name else ""
        what = f"{header.dtype} tensor{name} of {plural(header.numel, 'element')}"
        if other is None:
            return f"only the base has this {what}, with {nonfinite_counts(self.row)}"
        verb = {row_rules.NAN: "turns NaN", row_rules.OVERFLOW: "overflows"}.get(self.status, "departs")
        if base is None:
            return f"{verb}: {nonfinite_counts(other)} in a {what}; the base has no such row"
        changes = [
            f"{name} {before * self.factor:.7g} became {after:.7g}"
            for name, before, after in (
                ("max", base.max, other.max),
                ("min", base.min, other.min),
                ("mean", base.mean, other.mean),
            )
            if f"{before * self.factor:.7g}" != f"{after:.7g}"
        ]
        if (base.nan, base.inf) != (other.nan, other.inf):
            changes = [f"{nonfinite_counts(base)} became {nonfinite_counts(other)}"]
        elif base.zero_text != other.zero_text and base.zero_text and other.zero_text:
            changes.append(f"{base.zero_text} zeros became {other.zero_text}")
        scaled = f", times the loss scale {self.factor:g}" if self.factor != 1 else ""
        return f"{verb}: in a {what}, {', '.join(changes)} (the base's line {base.line}{scaled})"


def nonfinite_counts(row: LogRow) -> str:
    counts = [f"{count:,} {name}" for name, count in (("NaN", row.nan), ("Inf", row.inf)) if count]
    return " and ".join(counts) or "no NaN or Inf"


class WorkerComparison:
    def __init__(self, base: RankLog | None, other: RankLog | None) -> None:
        """One side is None for a rank that the other side's merged log has no rows of."""
        shown = other or base
        assert shown is not None
        self.base, self.other = base.log if base else None, other.log if other else None
        self.name, self.rank, self.origin = shown.name, shown.rank, shown.origin
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, FirstOfStatus] = {}  # by status, in the order in which they came
        self.base_nonfinite: LogRow | None = None  # the base's own first NaN or infinity
        self.pairs = 0
        self.unpaired: Counter[str] = Counter()  # by side, without casts and repeats
        self.rtol = 0.0

    def compare(self, tolerance: Tolerance, loss_scale: float, table: Table) -> None:
        rules, counts = RowRules(tolerance, loss_scale), self.counts
        table.start(self.name)
        steps = StepCounter()
        for base, other, status in RowPairing(self.base or (), self.other or (), rules):
            row = other or base
            assert row is not None
            table.add(base, other, status, row)
            if other is not None:
                steps.advance(other)
            counts[status] += 1
            if status not in self.firsts:
                factor = rules.factor(base, other) if base and other else 1.0
                self.firsts[status] = FirstOfStatus(status, base, other, row, steps.step_of(row), factor)
            self._count(base, other, row)
        self.rtol = rules.rtol

    def _count(self, base: LogRow | None, other: LogRow | None, row: LogRow) -> None:
        if base is not None and other is not None:
            self.pairs += 1
        elif not (row.header.is_cast or row.repeats):
            self.unpaired["other" if base is None else "base"] += 1
        if (
            base is not None
            and (base.nan or base.inf)
            and (self.base_nonfinite is None or base.line < self.base_nonfinite.line)
        ):
            self.base_nonfinite = base

    def wrong(self) -> list[FirstOfStatus]:
        return [case for status, case in self.firsts.items() if status in row_rules.WRONG]

    def obstacle(self) -> str:
        """Return the reason why this is no match even if no row is wrong, or an empty string."""
        if self.base is None or self.other is None:
            return f"only the {'base' if self.base else 'other log'} has rows of rank {self.rank}"
        for log in (self.base, self.other):
            if log.damaged:
                return log.describe_damage()
        if self.counts[row_rules.AGREES] < max([1, *self.unpaired.values()]):
            return (
                f"most rows of {self.base.path} and {self.other.path} have no counterpart. "
                "Log the same steps of the same script, both at FLAGS_check_nan_inf_level=3"
            )
        return ""

    def notices(self) -> Iterator[str]:
        if (row := self.base_nonfinite) is not None:
            yield f"the base itself has {nonfinite_counts(row)}, first in {row.header.op} at line {row.line}"
        for status, text in (
            (row_rules.BASE_ONLY, "only in the base"),
            (row_rules.OTHER_ONLY, "only in the other log"),
            (row_rules.NOISE, "too close to zero to judge"),
        ):
            if (case := self.firsts.get(status)) is not None:
                yield (
                    f"{plural(self.counts[status], 'row')} {text}, "
                    f"such as {case.row.header.op} at line {case.row.line}"
                )
