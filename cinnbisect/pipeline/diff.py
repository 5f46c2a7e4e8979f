"""Diff two run directories, with replay where Paddle can be had."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.analysis.cure import note_cure
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.eager.diff import diff_with_eager, is_eager
from cinnbisect.analysis.ledger import account, compiler_fails_first
from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
)
from cinnbisect.formats.run_dir import StoredRun, open_run, verify_runs
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.advice import suggest_untried
from cinnbisect.runner.compilers import compiler_of
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.replayer import PaddleReplayer

# Of the variables that a run names, replay takes only these: a run from elsewhere is data.
_NUMERIC_SETTINGS = ("NVIDIA_TF32_OVERRIDE", "FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic")


def _replay_device(info: RunInfo) -> str:
    kind, _, number = info.device.partition(":")
    return f"{kind}:{number}" if kind.isalnum() and number.isdigit() else "cpu"


def _was_compiled(run: StoredRun) -> bool:
    return any(call.program.kernels is not call.program.ops for call in run.calls)


def compare_runs(base: StoredRun, other: StoredRun, tolerance: Tolerance, python: str | None) -> Result:
    with Assessor(tolerance, python) as assessor:
        return conclude(assessor.assess(base, other))


class Assessor:
    """Compares two runs as often as more evidence comes in, with one replay worker and no needless walk."""

    def __init__(self, tolerance: Tolerance, python: str | None, progress: Progress = lambda _: None) -> None:
        """``python`` replays. With None, or one that lacks Paddle, findings stay unconfirmed."""
        self._tolerance, self._python, self._progress = tolerance, python, progress
        self._replayer: PaddleReplayer | None = None
        self._last: tuple[object, Assessment] | None = None  # what was walked, and what that showed

    def __enter__(self) -> Assessor:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()

    def forget(self) -> None:
        """The runs are about to change, and their launch needs the card."""
        if self._replayer is not None:
            self._replayer.close()
        self._last = None

    def assess(self, base: StoredRun, other: StoredRun) -> Assessment:
        if _was_compiled(base) and other.calls and not _was_compiled(other):
            # Replay would clear every op of the uncompiled run, whatever the compiled one did.
            raise InputError(
                f"the base {base.info.path} was compiled and {other.info.path} was not. Swap the two."
            )
        evidence = [
            (sum(t.stored for t in call.tensors.values()), len(call.overwrites)) for call in other.calls
        ]
        if self._last is None or self._last[0] != evidence or not _cure_bears_out(self._last[1], other):
            self._last = evidence, self._walk(base, other)
            verify_runs(base, other)
        walked = self._last[1]
        seen = dataclasses.replace(walked, other=other.info, obstacles=list(walked.obstacles))
        account(seen, base, other, is_eager(base))
        seen.notices = [*other.info.notices, *walked.notices]
        if seen.symptom and (call := seen.symptom.call) is not None and (trials := other.calls[call].cure):
            note_cure(seen.findings, seen.groups, call, trials)
        alike = base.info.is_same_build(other.info) and not other.info.settings.get("cinn_backend")
        if other.info.compiler == base.info.compiler == "none" and alike:
            seen.notices.append("neither run was compiled")
        if compiler_of(other.info).deny_flag and not is_eager(base):
            suggest_untried(seen.findings, seen.groups, base)
        return seen

    def _walk(self, base: StoredRun, other: StoredRun) -> Assessment:
        self._progress("comparing")
        if is_eager(other) or (is_eager(base) and not compiler_fails_first(other)):
            return diff_with_eager(base, other, self._tolerance)
        if self._replayer is None and self._python is not None:
            env = {name: value for name, value in base.info.flags.items() if name in _NUMERIC_SETTINGS}
            # A replay on the other run's build would do what that run did, and so clear all of its ops.
            build = None if base.info.is_same_build(other.info) else base.info
            self._replayer = PaddleReplayer(self._python, _replay_device(base.info), env, build)
        seen = walk_runs(base, other, self._tolerance, self._replayer, progress=self._progress)
        if (replayer := self._replayer) is not None:
            seen.notices += replayer.notices
            if replayer.unavailable:
                seen.notices.append(f"no replay: {replayer.unavailable}. Give --python to confirm findings")
            elif replayer.paddle not in ("", "0.0.0", base.info.paddle):
                seen.notices.append(
                    f"replay used Paddle {replayer.paddle}, and the base run {base.info.paddle}"
                )
        return seen


def _cure_bears_out(walked: Assessment, other: StoredRun) -> bool:
    """Trials that have come in since a walk change who is blamed, unless they only confirm its findings."""
    trials = next((call.cure for call in other.calls if call.cure is not None), None)
    if trials is None or walked.knew_the_cure:
        return True
    suspects = walked.cure.suspects if walked.cure else []
    confirmed = all(finding.confirmed for finding in walked.findings)
    return confirmed and set(trials.minimal or [-1]) == {kernel for kernels in suspects for kernel in kernels}


def compare_directories(base: Path, other: Path, tolerance: Tolerance, python: str | None) -> Result:
    return compare_runs(open_run(base), open_run(other), tolerance, python)
