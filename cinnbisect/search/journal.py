"""Every trial goes through the journal, which shows it, counts it, and keeps it for a resumed search.

A search is a function of its trials' outcomes. So to resume, it starts over and is handed the
outcomes that are on file, until they run out.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from cinnbisect.agent.common.minimize import Answer
from cinnbisect.formats import run_files
from cinnbisect.formats.report_file import REPORT
from cinnbisect.model.errors import InputError
from cinnbisect.runner.launch import Progress

JOURNAL = "bisect.json"

Way = Literal["replay", "script", "predictor"]
Kind = Literal["", "values", "type", "signal", "error", "hang"]
CRASHES = ("signal", "error", "hang")


class TrialOutcome(Struct, frozen=True, omit_defaults=True):
    answer: Answer
    kind: Kind = ""
    cause: str = ""  # equal for two crashes that are the same one
    text: str = ""  # what was seen, in words
    moved: bool = False  # the fault is gone, but a group is wrong that was not wrong before
    logged: str = ""  # the cause of a crash, where CINN has logged one
    error_class: str = ""  # the word by which a reproducer knows this error from others


class Trial(Struct):
    key: str
    way: Way
    label: str
    outcome: TrialOutcome
    seconds: float


class JournalFile(Struct):
    question: str  # a digest of all that the outcomes depend on
    trials: list[Trial] = []


class Journal:
    def __init__(self, progress: Progress, path: Path | None = None, question: str = "") -> None:
        """Without a ``path``, nothing is kept."""
        self.progress, self._path = progress, path
        self._asked: Counter[str] = Counter()
        self.file = JournalFile(question)
        if path is not None and path.exists():
            self.file = _read(path, question)
            progress(f"resuming, after {len(self.file.trials)} trials\n")
        self.save()

    def save(self) -> None:
        if self._path is not None:
            run_files.write(self._path, self.file)

    def discard_if_empty(self) -> None:
        """A search that was refused has nothing to resume, and must not block the corrected command."""
        if self._path is not None and not self.file.trials:
            self._path.unlink(missing_ok=True)

    def run(self, way: Way, key: str, label: str, trial: Callable[[], TrialOutcome]) -> TrialOutcome:
        earlier = [entry for entry in self.file.trials if entry.key == key]
        self._asked[key] += 1
        if self._asked[key] <= len(earlier):
            return earlier[self._asked[key] - 1].outcome
        title, started = f"trial {len(self.file.trials) + 1}, {way}: {label}", time.monotonic()
        self.progress(title)
        outcome = trial()
        self.file.trials.append(Trial(key, way, label, outcome, round(time.monotonic() - started, 2)))
        self.save()
        why = f" ({outcome.text})" if outcome.answer == "cannot tell" else ""
        self.progress(f"{title}: {outcome.answer}{why}" + ("\n" if self._path else ""))
        return outcome


def _read(path: Path, question: str) -> JournalFile:
    try:
        file = run_files.read(path, path.parent, JournalFile)
    except InputError as error:
        raise InputError(
            f"{path} is damaged, so the search cannot resume. Add --force to start over."
        ) from error
    if file.question != question:
        raise InputError(
            f"{path.parent} holds an unfinished search of another script, profile or options, or one that "
            "an older cinnbisect began. Add --force to start over, or choose another --out."
        )
    return file


def crash_cause(text: str) -> str:
    """Sizes, addresses and step numbers change with the program, and the crash stays the same."""
    return re.sub(r"0x[0-9a-f]+|\d+", "", text)


def is_unfinished(out: Path | None) -> bool:
    return out is not None and (out / JOURNAL).is_file() and not (out / REPORT).exists()


def digest(text: str, files: Iterable[Path]) -> str:
    total = hashlib.sha256(text.encode(errors="replace"))
    for path in files:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    return total.hexdigest()
