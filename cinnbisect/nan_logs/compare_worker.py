"""Compare one worker's two logs. Only counts and a few rows are kept, however long the logs are."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass

from cinnbisect.formats.foreign.nan_log import LogRow, StepCounter
from cinnbisect.formats.foreign.nan_log_ranks import RankLog
from cinnbisect.nan_logs.match_rows import Judged, RowPairing
from cinnbisect.nan_logs.row_rules import NAN, OVERFLOW, WRONG, RowRules
from cinnbisect.nan_logs.table import Table
from cinnbisect.report.wording import plural

# An op's inputs are mostly among the last few results, and this many rows still fit one screen.
ROWS_BEFORE, ROWS_AFTER = 4, 2
_ONLY_BASE, _ONLY_OTHER, _ALL_NAN = "only in the base", "only in the other log", "all NaN in both logs"


@dataclass
class WrongRow:
    """The first row that went wrong in some way."""

    status: str
    base: LogRow | None
    other: LogRow | None
    row: LogRow  # the other's, if there is one
    step: int
    factor: float  # the loss scale if it applies to this row, else 1
    before: list[Judged]
    after: list[Judged]

    @property
    def order(self) -> tuple[int, int, int]:
        """Ranks run the same ops in step, while a launcher may print their lines in any order."""
        return self.step, self.row.position, self.row.line

    def describe(self) -> str:
        base, other, header = self.base, self.other, self.row.header
        what = f"{header.dtype} tensor {header.name}".rstrip() + f" of {plural(header.numel, 'element')}"
        if other is None:
            return f"only the base has this {what}, with {self.row.nonfinite}"
        verb = {NAN: "turns NaN", OVERFLOW: "overflows"}.get(self.status, "departs")
        if base is None:
            return f"{verb}: {other.nonfinite} in a {what}; the base has no such row"
        changes = []
        for name in ("max", "min", "mean"):
            before, after = f"{getattr(base, name) * self.factor:.7g}", f"{getattr(other, name):.7g}"
            changes += [f"{name} {before} became {after}"] if before != after else []
        if base.nonfinite != other.nonfinite:
            changes = [" became ".join(row.nonfinite or "no NaN or Inf" for row in (base, other))]
        elif base.zero_text != other.zero_text and base.zero_text and other.zero_text:
            changes.append(f"{base.zero_text} zeros became {other.zero_text}")
        scaled = f", times the loss scale {self.factor:g}" if self.factor != 1 else ""
        return f"{verb}: in a {what}, {', '.join(changes)} (the base's line {base.line}{scaled})"

    def table(self) -> list[list[str]]:
        """Return a header and the rows around this one, which is marked."""
        table = [["", "op", "status", "base", "other"]]
        for base, other, status in (*self.before, (self.base, self.other, self.status), *self.after):
            row = other or base or self.row
            sides = (f"line {r.line}: {r.header.dtype}, {r.numbers}" if r else "" for r in (base, other))
            table.append([">" if row is self.row else "", row.header.op, status, *sides])
        return table


class WorkerComparison:
    def __init__(self, base: RankLog | None, other: RankLog | None) -> None:
        """One side is None for a rank that the other side's merged log has no rows of."""
        shown = other or base
        assert shown is not None
        self.base, self.other = base.log if base else None, other.log if other else None
        self.name, self.rank, self.origin = shown.name, shown.rank, shown.origin
        self.counts: Counter[str] = Counter()  # by status
        self.wrong: dict[str, WrongRow] = {}  # by status, in the order in which they came
        self.checked, self.rtol = 0, 0.0
        self.unchecked: Counter[str] = Counter()  # by the reason
        self.base_nonfinite: LogRow | None = None  # the base's own first NaN or infinity
        self._first_unchecked: dict[str, LogRow] = {}
        self._last_paired = 0, 0  # the line in each log

    def compare(self, rules: RowRules, table: Table | None = None) -> None:
        steps, recent, latest = StepCounter(), deque[Judged](maxlen=ROWS_BEFORE), list[WrongRow]()
        for judged in RowPairing(self.base or (), self.other or (), rules):
            base, other, status = judged
            row = other or base
            assert row is not None
            if table is not None:
                table.add(self.name, judged, row)
            if other is not None:
                steps.advance(other)
            if latest:
                latest = [wrong for wrong in latest if len(wrong.after) < ROWS_AFTER]
                for wrong in latest:
                    wrong.after.append(judged)
            if status in WRONG and status not in self.wrong:
                factor = rules.factor(base, other) if base and other else 1.0
                latest.append(WrongRow(status, base, other, row, steps.step_of(row), factor, [*recent], []))
                self.wrong[status] = latest[-1]
            recent.append(judged)
            self._count(judged, row, rules)
        self.rtol = rules.rtol

    def _count(self, judged: Judged, row: LogRow, rules: RowRules) -> None:
        base, other, status = judged
        self.counts[status] += 1
        if base is not None and (base.nan or base.inf):
            self.base_nonfinite = min(self.base_nonfinite or base, base, key=lambda found: found.line)
        paired = False
        if base is not None and other is not None:
            paired, self._last_paired = True, (base.line, other.line)
        if status in WRONG or (paired and not 0 < row.header.numel == row.nan):
            self.checked += 1
        elif paired or not rules.only_passes_on(row, in_base=other is None):
            reason = _ALL_NAN if paired else _ONLY_BASE if other is None else _ONLY_OTHER
            self.unchecked[reason] += 1
            self._first_unchecked.setdefault(reason, row)

    def obstacle(self) -> str:
        """Return the reason why this is no match even if no row is wrong, or an empty string."""
        if self.base is None or self.other is None:
            return f"only the {'base' if self.base else 'other log'} has rows of rank {self.rank}. Give both"
        for log in (self.base, self.other):
            if log.damaged:
                return log.describe_damage()
        if not self.unchecked:
            return ""
        reason, count = self.unchecked.most_common(1)[0]
        row = self._first_unchecked[reason]
        first = f"the first is {row.header.op} at line {row.line}"
        if reason == _ALL_NAN:
            return f"{count:,} of the rows are {reason}, and show nothing; {first}. Mend that NaN in the base"
        advice = "Log the same steps of the same script, both at FLAGS_check_nan_inf_level=3"
        if len(self.unchecked) == 1 and 0 < self._last_paired[reason == _ONLY_OTHER] < row.line:
            shorter = self.other if reason == _ONLY_BASE else self.base
            return f"{shorter.path} ends after {self.checked:,} of {self.checked + count:,} rows. {advice}"
        return f"{plural(count, 'row')} {'is' if count == 1 else 'are'} {reason}; {first}. {advice}"
