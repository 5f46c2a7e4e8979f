"""Replay a whole trace, into one directory for each dtype."""

from __future__ import annotations

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cinnbisect.agent.common.store import TensorStore
from cinnbisect.formats import api_trace
from cinnbisect.formats.api_trace import Part, ReplayedCall, ReplayFile, Trace, TracedCall, write_replay
from cinnbisect.formats.foreign import apex_trace
from cinnbisect.formats.yaml_file import suggestion
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Phase
from cinnbisect.ops.draw_inputs import FLOATS
from cinnbisect.ops.replay_call import CallReplay, ReplaySetup, TensorData
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.tables import write_csv
from cinnbisect.report.wording import plural
from cinnbisect.runner.launch import Progress

RECORDED = "recorded"
TABLE = "calls.csv"
_SHOWN = 4  # failed calls that are named on the screen; the table has all


@dataclass
class ChosenCall:
    name: str  # prefixed by `rank0_step0/` or the like, if the trace has several ranks or steps
    part: Part
    call: TracedCall
    data: TensorData

    def fits(self, pattern: str) -> bool:
        """A pattern is a call's name, an API's, its last word, or a wildcard."""
        api = self.call.api
        # `paddle.add*1` names one call, and must not pass for a wildcard that finds `paddle.add*11`.
        wild = fnmatch.fnmatchcase(api, pattern) and not pattern[-1:].isdigit()
        return wild or pattern in (self.name, self.call.name, api, api.rpartition(".")[2])


def open_trace(path: Path, real: Path | None = None, statistics: bool = False) -> Trace:
    if api_trace.is_trace(path):
        if real is not None:
            raise InputError(f"{path} holds its own data. Leave out --real, which is for PaddleAPEX's.")
        trace = api_trace.read_trace(path)
    elif apex_trace.trace_files(path):
        trace = apex_trace.read_apex_trace(path, real)
    else:
        state = "is not a trace" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}. Give what `cinnbisect ops trace`, a Tracer or PaddleAPEX wrote.")
    if not any(part.calls for part in trace.parts.values()):
        raise InputError(f"{path} holds no call. Trace a step in which the script calls the target APIs.")
    if statistics:
        kept = trace.data
        trace.data = lambda part, found: kept(part, found) if found.data and "int" in found.dtype else None
    return trace


def parse_dtypes(text: str) -> list[str]:
    names = list(dict.fromkeys(map(apex_trace.dtype_named, text.replace("，", ",").split(","))))
    for name in names:
        if name not in (*FLOATS, RECORDED):
            raise InputError(f"cannot replay at the dtype {name!r}. {suggestion(name, (*FLOATS, RECORDED))}")
    return names


def choose(trace: Trace, patterns: Sequence[str]) -> list[ChosenCall]:
    several = len(trace.parts) > 1
    calls = [
        ChosenCall(f"{name}/{call.name}" if several else call.name, part, call, partial(trace.data, name))
        for name, part in trace.parts.items()
        for call in part.calls
    ]
    wanted: set[str] = set()
    for pattern in (word.strip() for words in patterns for word in words.split(",")):
        if not (found := {chosen.name for chosen in calls if chosen.fits(pattern)}):
            apis = {chosen.call.api for chosen in calls}
            raise InputError(f"the trace has no call {pattern!r}. {suggestion(pattern, apis)}")
        wanted |= found
    return [call for call in calls if not patterns or call.name in wanted]


def replay(calls: list[ChosenCall], setup: ReplaySetup, out: OutDir, progress: Progress) -> ReplayFile:
    """If this is interrupted, the calls so far are kept, and marked incomplete."""
    worker, dtype = setup.worker, setup.dtype or RECORDED
    worker.start()
    directory = out.own(dtype)
    store = TensorStore(directory / "tensors")
    content = ReplayFile(dtype, worker.device, worker.paddle, [], complete=False)
    try:
        for number, chosen in enumerate(calls, 1):
            progress(f"{dtype}: call {number} of {len(calls)}, {chosen.name}")
            part, call = chosen.part, chosen.call
            result = ReplayedCall(call.api, chosen.name, part.rank, part.step, call.source)
            CallReplay(call, chosen.data, setup, store).run(result)
            content.calls.append(result)
        content.complete = True
    finally:
        if content.calls:
            write_replay(directory, content)
        else:
            out.remove(directory)
    return content


def write_table(out: OutDir, replays: list[ReplayFile]) -> None:
    header = "dtype", "call", "direction", "state", "microseconds", "peak_bytes", "message"
    rows = (
        (content.dtype, call.name, phase, found.state, found.microseconds, found.peak_bytes, found.message)
        for content in replays
        for call in content.calls
        for phase, found in call.outcomes.items()
    )
    write_csv(out.own(TABLE), header, rows)


def ran(content: ReplayFile, phase: Phase = "forward") -> int:
    return sum(phase in call.outcomes and call.outcomes[phase].state == "ran" for call in content.calls)


def summary(content: ReplayFile) -> str:
    calls, backward = plural(len(content.calls), "call"), ran(content, "backward")
    return f"{ran(content):,} of {calls} ran on {content.device}, {backward:,} backward too"


def failures(content: ReplayFile) -> Iterator[tuple[str, str]]:
    found = [(c.name, p, o) for c in content.calls for p, o in c.outcomes.items() if o.state != "ran"]
    found.sort(key=lambda entry: entry[2].state != "crashed")
    for name, phase, outcome in found[:_SHOWN]:
        yield outcome.state.replace("no kernel", "kernel"), f"{name}, {phase}: {outcome.message}"
    if rest := Counter(outcome.state for *_, outcome in found[_SHOWN:]):
        yield "more", ", ".join(f"{count} {state}" for state, count in rest.items()) + f"; see {TABLE}"
