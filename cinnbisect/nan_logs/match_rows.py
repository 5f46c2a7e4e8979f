"""Pair the rows of two NaN/Inf logs while both are being read.

Names and order cannot be trusted: PIR numbers its tensors anew when a cast is inserted, and its
executor runs ops on several threads. So a row's candidates are the unpaired rows of the same op
and size, and the numbers choose among them. A row that agrees with none is either wrong or an
extra op. It is wrong if a candidate lies where it is expected and no later row has a better
claim to that candidate.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from cinnbisect.formats.foreign.nan_log import Row
from cinnbisect.nan_logs.row_rules import Rules

Judged = tuple[Row | None, Row | None, str]  # the base's row, the other's, and the status

WINDOW = 10_000  # rows held before and behind the current one, on each side
_CANDIDATES = 48  # more than the ops of one kind and size that threads were seen to reorder
_CANDIDATES_ONCE_APART = 3  # when the runs have parted, no search would find a row that agrees
_APART = 100  # disagreements that mean so, each agreement counting against them
_CLEARLY = 0.1  # of the tolerance: no other candidate is looked at
_EAGER_REACH, _PIR_REACH = 8, 256  # how far from its expected place a wrong row's partner may lie


class _Side:
    """The rows that have been read and not yet passed."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = iter(rows)
        self.queue: deque[Row] = deque()
        self.unpaired: defaultdict[str, deque[Row]] = defaultdict(deque)
        self.position = 0  # counts the rows that both logs should have
        self._in_place: dict[str, Row] = {}

    def read(self, count: int) -> None:
        queue, unpaired, position = self.queue, self.unpaired, self.position
        for row in islice(self._rows, count):
            site = row.site
            if site.op[-1:] == "_" and site.name:
                row.repeats = self._repeats(row)
            row.position = position
            if not (site.moves or row.repeats):
                position += 1
            queue.append(row)
            unpaired[site.key].append(row)
        self.position = position

    def _repeats(self, row: Row) -> bool:
        """PIR logs an in-place op's tensor under its old name and again under its new one."""
        key = f"{row.site.key} {row.max_text} {row.min_text} {row.mean_text}"
        first = self._in_place.pop(key, None)
        if first is not None and first.site.name != row.site.name and row.line - first.line <= _CANDIDATES:
            return True
        if len(self._in_place) > WINDOW:
            self._in_place.clear()
        self._in_place[key] = row
        return False

    def remove(self, row: Row) -> None:
        rows = self.unpaired[row.site.key]
        if rows[0] is row:
            rows.popleft()
        else:
            del rows[next(index for index, found in enumerate(rows) if found is row)]
        if not rows:
            del self.unpaired[row.site.key]
        row.taken = True


class Pairing:
    def __init__(self, base: Iterable[Row], other: Iterable[Row], rules: Rules) -> None:
        self._base, self._other, self._rules = _Side(base), _Side(other), rules
        self._shift = 0  # a partner's expected position, less the row's own
        self._last_shift = 0
        self._disagreements = 0
        self._renamed = False  # rows that agree have had different names

    def __iter__(self) -> Iterator[Judged]:
        """Yield the other log's rows in order, and each base row that is left over once it is passed."""
        base, other, rules = self._base, self._other, self._rules
        other.read(WINDOW)
        while other.queue:
            expected = other.queue[0].position + self._shift
            base.read(max(0, min(expected + WINDOW - base.position, 4 * WINDOW - len(base.queue))))
            for _ in range(min(len(other.queue), WINDOW // 10)):
                yield self._pair(other.queue.popleft())
            other.read(WINDOW // 10)
            while base.queue and (
                base.queue[0].taken
                or base.queue[0].position < expected - WINDOW
                or len(base.queue) > 3 * WINDOW
            ):
                if not (row := base.queue.popleft()).taken:
                    base.remove(row)
                    yield row, None, rules.alone(row, True)
        base.read(WINDOW)
        while base.queue:
            yield from ((row, None, rules.alone(row, True)) for row in base.queue if not row.taken)
            base.queue.clear()
            base.unpaired.clear()
            base.read(WINDOW)

    def _pair(self, row: Row) -> Judged:
        rules, site = self._rules, row.site
        self._other.remove(row)
        if site.dtype not in rules.dtypes:
            rules.meet(site.dtype)
        partner, distance = None, 0.0
        if candidates := self._base.unpaired.get(site.key):
            partner = candidates[0]
            if partner.site.dtype not in rules.dtypes:
                rules.meet(partner.site.dtype)
            distance = rules.distance(partner, row)
            away = partner.position - row.position - self._shift
            if distance > _CLEARLY or (away and (abs(away) > _EAGER_REACH or not site.name)):
                partner, distance = self._search(row, candidates)
        minor = site.moves or row.repeats
        if partner is None:
            self._shift -= not minor
            return None, row, rules.alone(row, False)
        self._base.remove(partner)
        if not minor and (shift := partner.position - row.position) != self._shift:
            # One row out of place is a thread's doing. Two alike mean that the logs have shifted.
            self._shift = (
                shift if shift == self._last_shift else self._shift + (1 if shift > self._shift else -1)
            )
            self._last_shift = shift
        if distance > 1:
            self._disagreements = min(self._disagreements + 1, 2 * _APART)
        elif self._disagreements:
            self._disagreements -= 1
        return partner, row, rules.judge(partner, row, distance)

    def _search(self, row: Row, candidates: deque[Row]) -> tuple[Row | None, float]:
        apart = self._disagreements > _APART
        depth = _CANDIDATES_ONCE_APART if apart else _CANDIDATES
        expected, distance = row.position + self._shift, self._rules.distance
        if apart and candidates[0].position == expected and candidates[0].site.name == row.site.name:
            return candidates[0], distance(candidates[0], row)
        for candidate in islice(candidates, _EAGER_REACH if row.site.name else 0):
            # The usual case: threads have moved the row a little.
            nearby = (
                candidate.site.name == row.site.name and abs(candidate.position - expected) <= _EAGER_REACH
            )
            if nearby and (found := distance(candidate, row)) <= _CLEARLY:
                return candidate, found
        near = self._near(candidates, expected, depth)
        rivals = list(islice(self._other.unpaired.get(row.site.key, ()), depth))
        scored = [(distance(candidate, row), candidate) for candidate in near]
        for found, candidate in sorted((s for s in scored if s[0] <= 1), key=lambda s: max(s[0], _CLEARLY)):
            if not self._claimed(
                candidate, near, rivals, max(found, _CLEARLY), abs(candidate.position - expected)
            ):
                self._renamed |= found <= _CLEARLY and self._is_renamed(candidate, row, near)
                return candidate, found
        if not self._renamed:
            scored.sort(key=lambda s: s[1].site.name != row.site.name)
        for found, candidate in scored:
            if self._in_reach(candidate, row, apart) and not self._claimed(candidate, near, rivals, 1, None):
                return candidate, found
        return None, 0.0

    @staticmethod
    def _near(candidates: deque[Row], expected: int, depth: int) -> list[Row]:
        """Return the candidates around a position, the nearest first."""
        behind: deque[Row] = deque(maxlen=depth)
        ahead: list[Row] = []
        for candidate in candidates:
            if candidate.position < expected:
                behind.append(candidate)
            else:
                ahead.append(candidate)
                if len(ahead) == depth:
                    break
        return sorted([*ahead, *behind], key=lambda row: abs(row.position - expected)) if behind else ahead

    def _is_renamed(self, candidate: Row, row: Row, near: list[Row]) -> bool:
        namesakes = (other for other in near if other.site.name == row.site.name)
        return candidate.site.name != row.site.name and all(
            self._rules.distance(r, row) > 1 for r in namesakes
        )

    def _in_reach(self, candidate: Row, row: Row, apart: bool) -> bool:
        gap = candidate.position - row.position - self._shift
        namesake = row.site.name == candidate.site.name
        # An extra cast or repeat must not be blamed for differing from the base's own.
        if row.site.moves:
            return namesake and abs(gap) <= 1
        if (row.repeats or candidate.repeats) and (self._renamed or not namesake):
            return row.repeats and candidate.repeats and abs(gap) <= 1
        reach = _PIR_REACH if row.site.name or candidate.site.name else _EAGER_REACH
        return -reach <= gap and (gap <= reach or apart)

    def _claimed(
        self, candidate: Row, near: list[Row], rivals: list[Row], limit: float, gap: int | None
    ) -> bool:
        """Say whether a later row agrees with a candidate as well, and has no other nearer to its own place.

        ``gap`` is how far out of place the candidate is for a row that agrees with it too.
        """
        distance = self._rules.distance
        for rival in rivals:
            expected = rival.position + self._shift
            away = abs(candidate.position - expected)
            if rival.repeats or (found := distance(candidate, rival)) > limit:
                continue
            if gap is not None and away >= gap and max(found, _CLEARLY) >= limit:
                continue
            others = (row for row in near if row is not candidate and abs(row.position - expected) < away)
            if not any(distance(row, rival) <= max(found, _CLEARLY) for row in others):
                return True
        return False
