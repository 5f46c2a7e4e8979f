"""Diff two run directories, with replay where Paddle can be had."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from cinnbisect.analysis.cure import note_cure
from cinnbisect.analysis.diff import walk_runs
from cinnbisect.analysis.eager.diff import diff_programs, diff_with_eager, is_eager
from cinnbisect.analysis.verdict import (
    Assessment,
    conclude,
)
from cinnbisect.formats.run_dir import StoredRun, open_run, verify_runs
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.advice import suggest_untried
from cinnbisect.runner.compilers import compiler_of
from cinnbisect.runner.replayer import PaddleReplayer

# Of the variables that a run names, replay takes only these: a run from elsewhere is data.
_NUMERIC_SETTINGS = ("NVIDIA_TF32_OVERRIDE", "FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic")


def _replay_device(info: RunInfo) -> str:
    kind, _, number = info.device.partition(":")
    return f"{kind}:{number}" if kind.isalnum() and number.isdigit() else "cpu"


def _was_compiled(run: StoredRun) -> bool:
    return any(call.program.kernels is not call.program.ops for call in run.calls)


def compare_runs(base: StoredRun, other: StoredRun, tolerance: Tolerance, python: str | None) -> Result:
    return conclude(assess_runs(base, other, tolerance, python))


def assess_runs(base: StoredRun, other: StoredRun, tolerance: Tolerance, python: str | None) -> Assessment:
    """``python`` replays. With None, or one that lacks Paddle, findings stay unconfirmed."""
    if _was_compiled(base) and other.calls and not _was_compiled(other):
        # Replay would clear every op of the uncompiled run, whatever the compiled one did.
        raise InputError(
            f"the base {base.info.path} was compiled and {other.info.path} was not. Swap the two."
        )
    if is_eager(base) or is_eager(other):
        result = diff_with_eager(base, other, tolerance)
    elif python is None:
        result = diff_programs(base, other, partial(walk_runs, tolerance=tolerance))
    else:
        env = {name: value for name, value in base.info.flags.items() if name in _NUMERIC_SETTINGS}
        with PaddleReplayer(python, _replay_device(base.info), env) as replayer:
            result = diff_programs(base, other, partial(walk_runs, tolerance=tolerance, replayer=replayer))
        result.notices += replayer.notices
        if replayer.unavailable:
            result.notices.append(f"no replay: {replayer.unavailable}. Give --python to confirm findings")
        elif replayer.paddle not in ("", "0.0.0", base.info.paddle):
            result.notices.append(
                f"replay used Paddle {replayer.paddle}, and the base run {base.info.paddle}"
            )
    verify_runs(base, other)
    if result.symptom and (call := result.symptom.call) is not None and (trials := other.calls[call].cure):
        note_cure(result.findings, result.groups, call, trials)
    if other.info.compiler == base.info.compiler == "none":
        result.notices.append("neither run was compiled")
    if compiler_of(other.info).deny_flag and not is_eager(base):
        suggest_untried(result.findings, result.groups, base)
    return result


def compare_directories(base: Path, other: Path, tolerance: Tolerance, python: str | None) -> Result:
    return compare_runs(open_run(base), open_run(other), tolerance, python)
