"""Pair the rows of two NaN/Inf logs while both are being read.

Names and order cannot be trusted: PIR numbers its tensors anew when a cast is inserted, and its
executor runs ops on several threads. So a row's candidates are the unpaired rows of the same op
and size, and the numbers choose among them. A row that agrees with none is either wrong or an
extra op. It is wrong if a candidate lies where it is expected and no later row agrees with that
candidate.

A row's *position* counts the rows before it that both logs should have, so not casts. Its *distance*
from a candidate is the difference of their numbers as a share of the tolerance: up to 1 they agree.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from cinnbisect.formats.foreign.nan_log import LogRow
from cinnbisect.nan_logs.row_rules import RowRules

Judged = tuple[LogRow | None, LogRow | None, str]  # the base's row, the other's, and the status

# Rows held before and behind the current one, on each side. It bounds both the memory and how far
# one log may run ahead of the other.
WINDOW = 10_000
_BATCHES = 10  # the window moves on in this many steps, since reading row by row would be slow
# Rows that only the base has pile up. Beyond this many windows, the oldest count as unpaired.
_BASE_WINDOWS = 3
_CANDIDATES = 48  # more than the ops of one kind and size that threads were seen to reorder
# Once the runs have diverged no row agrees, and a full search for each would only cost time. They count
# as diverged while disagreements outnumber agreements by more than this.
_DIVERGED = 100
_CANDIDATES_ONCE_DIVERGED = 3
_CLEAR_MATCH = 0.1  # a distance this small ends the search for a better candidate
# How many rows from its expected place the counterpart of a wrong row may lie. Eager mode keeps the
# order of ops, while PIR's executor runs them on several threads.
_EAGER_REACH, _PIR_REACH = 8, 256


class _RowWindow:
    """One log's rows that have been read and not yet written to the table."""

    def __init__(self, rows: Iterable[LogRow]) -> None:
        self._rows = iter(rows)
        self.queue: deque[LogRow] = deque()
        self.unpaired: defaultdict[str, deque[LogRow]] = defaultdict(deque)
        self.position = 0  # of the next row
        self._in_place: dict[str, LogRow] = {}

    def read(self, count: int) -> None:
        queue, unpaired, position = self.queue, self.unpaired, self.position
        for row in islice(self._rows, count):
            header = row.header
            if header.op[-1:] == "_" and header.name:
                row.repeats = self._repeats(row)
            row.position = position
            if not (header.is_cast or row.repeats):
                position += 1
            queue.append(row)
            unpaired[header.key].append(row)
        self.position = position

    def _repeats(self, row: LogRow) -> bool:
        """Say whether this is an in-place op's second row: PIR logs its tensor under the old and new name."""
        key = f"{row.header.key} {row.max_text} {row.min_text} {row.mean_text}"
        first = self._in_place.pop(key, None)
        if first and first.header.name != row.header.name and row.line - first.line <= _CANDIDATES:
            return True
        if len(self._in_place) > WINDOW:
            self._in_place.clear()
        self._in_place[key] = row
        return False

    def remove(self, row: LogRow) -> None:
        rows = self.unpaired[row.header.key]
        rows.remove(row)
        if not rows:
            del self.unpaired[row.header.key]
        row.taken = True


class RowPairing:
    def __init__(self, base: Iterable[LogRow], other: Iterable[LogRow], rules: RowRules) -> None:
        self._base, self._other, self._rules = _RowWindow(base), _RowWindow(other), rules
        self._shift = 0  # a counterpart's expected position, less the row's own
        self._last_shift = 0  # the last such difference that was not the expected one
        self._disagreements = 0
        self._renamed = False  # rows with different names have agreed, so names are no evidence here

    def __iter__(self) -> Iterator[Judged]:
        """Yield the other log's rows in order, and each unpaired base row as the window leaves it behind."""
        base, other, rules = self._base, self._other, self._rules
        other.read(WINDOW)
        while other.queue:
            expected = other.queue[0].position + self._shift
            room = (_BASE_WINDOWS + 1) * WINDOW - len(base.queue)
            base.read(max(0, min(expected + WINDOW - base.position, room)))
            for _ in range(min(len(other.queue), WINDOW // _BATCHES)):
                yield self._pair(other.queue.popleft())
            other.read(WINDOW // _BATCHES)
            while base.queue and (
                base.queue[0].taken
                or base.queue[0].position < expected - WINDOW
                or len(base.queue) > _BASE_WINDOWS * WINDOW
            ):
                if not (row := base.queue.popleft()).taken:
                    base.remove(row)
                    yield row, None, rules.judge_unpaired(row, True)
        base.read(WINDOW)
        while base.queue:
            yield from ((row, None, rules.judge_unpaired(row, True)) for row in base.queue if not row.taken)
            base.queue.clear()
            base.unpaired.clear()
            base.read(WINDOW)

    def _pair(self, row: LogRow) -> Judged:
        rules, header = self._rules, row.header
        self._other.remove(row)
        if header.dtype not in rules.dtypes:
            rules.note_dtype(header.dtype)
        counterpart, distance = None, 0.0
        if candidates := self._base.unpaired.get(header.key):
            counterpart = candidates[0]
            if counterpart.header.dtype not in rules.dtypes:
                rules.note_dtype(counterpart.header.dtype)
            distance = rules.distance(counterpart, row)
            away = counterpart.position - row.position - self._shift
            if distance > _CLEAR_MATCH or (away and (abs(away) > _EAGER_REACH or not header.name)):
                counterpart, distance = self._search(row, candidates)
        uncounted = header.is_cast or row.repeats
        if counterpart is None:
            self._shift -= not uncounted
            return None, row, rules.judge_unpaired(row, False)
        self._base.remove(counterpart)
        if not uncounted and (shift := counterpart.position - row.position) != self._shift:
            # Threads move single rows, so one surprise changes the shift only by one. The same offset
            # twice in a row means that one log has extra rows, and becomes the new shift.
            by_one = self._shift + (1 if shift > self._shift else -1)
            self._shift, self._last_shift = shift if shift == self._last_shift else by_one, shift
        if distance > 1:
            self._disagreements = min(self._disagreements + 1, 2 * _DIVERGED)
        elif self._disagreements:
            self._disagreements -= 1
        return counterpart, row, rules.judge(counterpart, row, distance)

    def _search(self, row: LogRow, candidates: deque[LogRow]) -> tuple[LogRow | None, float]:
        """Return the best candidate that agrees, or else the one that the row should have agreed with."""
        diverged = self._disagreements > _DIVERGED
        depth = _CANDIDATES_ONCE_DIVERGED if diverged else _CANDIDATES
        expected, distance, name = row.position + self._shift, self._rules.distance, row.header.name
        if diverged and candidates[0].position == expected and candidates[0].header.name == name:
            return candidates[0], distance(candidates[0], row)
        for candidate in islice(candidates, _EAGER_REACH if row.header.name else 0):
            # The usual case: threads have moved the row a little.
            nearby = candidate.header.name == name and abs(candidate.position - expected) <= _EAGER_REACH
            if nearby and (found := distance(candidate, row)) <= _CLEAR_MATCH:
                return candidate, found
        near = self._near(candidates, expected, depth)
        later_rows = list(islice(self._other.unpaired.get(row.header.key, ()), depth))
        scored = [(distance(candidate, row), candidate) for candidate in near]
        agreeing = sorted((s for s in scored if s[0] <= 1), key=lambda s: max(s[0], _CLEAR_MATCH))
        for found, candidate in agreeing:
            gap = abs(candidate.position - expected)
            if not self._is_wanted_later(candidate, near, later_rows, max(found, _CLEAR_MATCH), gap):
                if found <= _CLEAR_MATCH and candidate.header.name != name:
                    self._renamed |= all(away > 1 for away, other in scored if other.header.name == name)
                return candidate, found
        if not self._renamed:
            scored.sort(key=lambda s: s[1].header.name != name)
        for found, candidate in (s for s in scored if self._in_reach(s[1], row, diverged)):
            if not self._is_wanted_later(candidate, near, later_rows, 1, None):
                return candidate, found
        return None, 0.0

    @staticmethod
    def _near(candidates: deque[LogRow], expected: int, depth: int) -> list[LogRow]:
        """Return the candidates around a position, the nearest first."""
        behind: deque[LogRow] = deque(maxlen=depth)
        ahead: list[LogRow] = []
        for candidate in candidates:
            if candidate.position < expected:
                behind.append(candidate)
            else:
                ahead.append(candidate)
                if len(ahead) == depth:
                    break
        return sorted([*ahead, *behind], key=lambda row: abs(row.position - expected)) if behind else ahead

    def _in_reach(self, candidate: LogRow, row: LogRow, diverged: bool) -> bool:
        """Say whether a candidate that disagrees is near enough to be the row's counterpart all the same."""
        gap = candidate.position - row.position - self._shift
        same_name = row.header.name == candidate.header.name
        # An extra cast or repeat must not be blamed for differing from the base's own.
        if row.header.is_cast:
            return same_name and abs(gap) <= 1
        if (row.repeats or candidate.repeats) and (self._renamed or not same_name):
            return row.repeats and candidate.repeats and abs(gap) <= 1
        reach = _PIR_REACH if row.header.name or candidate.header.name else _EAGER_REACH
        return -reach <= gap and (gap <= reach or diverged)

    def _is_wanted_later(
        self, candidate: LogRow, near: list[LogRow], later_rows: list[LogRow], limit: float, gap: int | None
    ) -> bool:
        """Say whether a candidate should be left for a later row.

        It should if that row is within ``limit`` of it, and has no equally good candidate nearer to
        its own expected place. If the current row agrees with the candidate too, ``gap`` is how far
        out of place the candidate is for it, and the later row must be nearer or agree better.
        """
        distance = self._rules.distance
        for later in later_rows:
            expected = later.position + self._shift
            away = abs(candidate.position - expected)
            if later.repeats or (found := distance(candidate, later)) > limit:
                continue
            if gap is not None and away >= gap and max(found, _CLEAR_MATCH) >= limit:
                continue
            others = (row for row in near if row is not candidate and abs(row.position - expected) < away)
            if not any(distance(row, later) <= max(found, _CLEAR_MATCH) for row in others):
                return True
        return False
