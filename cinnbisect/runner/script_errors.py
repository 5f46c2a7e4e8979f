"""What the script's own Python processes say of a failure, which a launcher's exit status may hide."""

from __future__ import annotations

from cinnbisect.agent.common.error_source import DECOMPOSING
from cinnbisect.agent.common.error_text import error_line, lines_after_error
from cinnbisect.model.run import RunInfo
from cinnbisect.runner.status import ProcessStatus


def _trainers(statuses: list[ProcessStatus]) -> list[ProcessStatus]:
    """A launcher may run small helpers that are allowed to fail. Those count only if nothing had Paddle."""
    return [status for status in statuses if status.paddle] or statuses


def died_unrecorded(statuses: list[ProcessStatus]) -> bool:
    """Say whether a script that exited with 0, as `python train.py | tee log` does, died before any call."""
    return not any(status.directory for status in statuses) and any(s.error for s in _trainers(statuses))


def why_no_paddle(statuses: list[ProcessStatus]) -> str:
    lacking = [status.python for status in _trainers(statuses) if status.no_paddle and not status.paddle]
    if not lacking:
        return ""
    return (
        f"Paddle is not installed for {lacking[0]}. Install it, or give --python an interpreter that has it"
    )


def explain_failure(info: RunInfo, statuses: list[ProcessStatus], culprit: ProcessStatus | None) -> None:
    """Add what a run was doing when it failed, the user's line, and the rest of the error's text."""
    raised = [status for status in _trainers(statuses) if status.error]
    if raised and not raised[0].paddle:  # `exit_cause` looks only at processes that have Paddle
        info.detail = why_no_paddle(raised) or error_line(raised[0].error)
    for status in raised:
        if info.detail.startswith(error_line(status.error)):  # of several ranks, the one that is reported
            info.error, info.advice = error_line(status.error), lines_after_error(status.error)
            info.error_source = status.error_source
    info.activity = culprit.activity if culprit else ""
    if info.activity.startswith(f"{DECOMPOSING} "):
        info.failed_group = info.activity.split()[-1:]
        info.failed_group_sources = [info.error_source] if info.error_source else []
