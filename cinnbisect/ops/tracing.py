"""Trace an unmodified script."""

from __future__ import annotations

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cinnbisect.agent.common.api_options import MARKER, TraceOptions
from cinnbisect.agent.common.settings import API_TRACE
from cinnbisect.formats import api_trace
from cinnbisect.formats.api_trace import Trace
from cinnbisect.model.errors import InputError
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.wording import counted, plural
from cinnbisect.runner.launch import Launch, Progress, record
from cinnbisect.runner.profiles import Profile

LOG = "log.txt"


def trace_script(
    command: list[str],
    options: TraceOptions,
    out: OutDir,
    timeout: float | None,
    path_first: str | None,
    progress: Progress,
) -> tuple[RunInfo, Trace | None]:
    """Return how the script ended, and its trace if it made a call."""
    options.out = str(out.path.absolute())
    out.own(MARKER, "tensors", LOG)
    # The launch's own files describe a run of programs, which this is not. Only its log is kept.
    with tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:
        file = Path(scratch, "options.json")
        file.write_text(json.dumps(dataclasses.asdict(options)), "utf-8")
        profile = Profile("trace", "", eager=True, env={API_TRACE: str(file)})
        steps = tuple((first, last) for first, last in options.steps)
        launch = Launch(
            command,
            profile,
            Path(scratch),
            steps,
            timeout,
            path_first=path_first,
            progress=progress,
            out=out.path,
        )
        launch.if_empty = "in those steps the script called none of the target APIs on a tensor in eager mode"
        try:
            info = record(launch).info
        except InputError:  # a refusal leaves no result behind
            Path(scratch, LOG).unlink(missing_ok=True)
            raise
        finally:
            if Path(scratch, LOG).exists():
                shutil.copyfile(Path(scratch, LOG), out.path / LOG)
            for part in api_trace.part_files(out.path):
                out.own(part.name)
    return info, api_trace.read_trace(out.path) if api_trace.part_files(out.path) else None


def summary(trace: Trace) -> str:
    parts = trace.parts.values()
    calls = [call for part in parts for call in part.calls]
    steps, ranks = sorted({part.step for part in parts}), sorted({part.rank for part in parts})
    dropped = sum(call.count for call in calls) - len(calls)
    where = counted("step", steps) + (f", {counted('rank', ranks)}" if len(ranks) > 1 else "")
    apis = plural(len({call.api for call in calls}), "API")
    return f"{plural(len(calls), 'call')} of {apis} ({where}; {plural(dropped, 'duplicate')} dropped)"


def notices(trace: Trace) -> Iterator[str]:
    calls = [call for part in trace.parts.values() for call in part.calls]
    if unknown := [name for part in list(trace.parts.values())[:1] for name in part.unknown_targets]:
        yield f"{len(unknown)} of target_op name no API that is traced, such as {unknown[0]}"
    if skipped := [call for call in calls if call.skipped]:
        first = skipped[0]
        yield f"{plural(len(skipped), 'call')} cannot be replayed, such as {first.name}: {first.skipped}"
    if over := sum(found.over_budget for call in calls for found in (*call.inputs, *call.gradients.values())):
        yield f"{plural(over, 'tensor')} did not fit the disk budget; replay draws them from their statistics"
