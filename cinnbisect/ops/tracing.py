"""Read what to trace, and trace an unmodified script. The keys are PaddleAPEX's; here each is optional."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.api_options import MARKER, TraceOptions
from cinnbisect.agent.common.settings import API_TRACE
from cinnbisect.formats import api_trace
from cinnbisect.formats.api_trace import Trace
from cinnbisect.formats.yaml_file import read_mapping, suggestion
from cinnbisect.model.errors import InputError
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.wording import counted, plural
from cinnbisect.runner.launch import Launch, Progress, record
from cinnbisect.runner.options import parse_steps
from cinnbisect.runner.profiles import Profile

LOG = "log.txt"
VARIABLE = "APEX_CONFIG_PATH"
_LISTS = ("target_op", "ignored_op")
_KEYS = (*_LISTS, "op_target_path", "dump_root_path", "dump_mode", "target_step", "dump_unique")
# Writing is always in the background, into one file a step; classes and collectives are not traced.
_NO_EFFECT = ("Async_dump", "remote_path", "profile_mode", "split_dump", "target_class", "distributed_op")
_MODES = {"real_data": True, "random": False, "statistics": False}


def _read(path: Path, known: tuple[str, ...]) -> dict[str, Any]:
    data = read_mapping(path)
    for key in data:
        if key not in (*known, *_NO_EFFECT):
            raise InputError(f"{path} has the unknown key {key!r}. {suggestion(key, known)}")
    return {key: value for key, value in data.items() if value not in (None, "None")}


def _patterns(path: Path, data: dict[str, Any], key: str) -> list[str]:
    names = data.get(key, [])
    names = re.split(r"[\s,，]+", names.strip()) if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{key} in {path} must be a list of names, as in [paddle.matmul, paddle.linalg.*].")
    if key == "target_op" and data.get(key) == []:
        raise InputError(f"target_op in {path} is empty. Name some APIs, or leave it out to trace all.")
    return [name.strip() for name in names]


def _text(path: Path, data: dict[str, Any], key: str) -> str:
    if not isinstance(data[key], (str, int)) or "\0" in str(data[key]):
        raise InputError(f"{key} in {path} must be text. Put it in quotes.")
    return str(data[key]).strip()


def steps_of(value: object) -> list[list[int]]:
    """Read ``3``, ``[0, 3]`` or ``"0-2,100"``."""
    words = map(str, value) if isinstance(value, (list, tuple, range, set)) else [str(value)]
    return [list(pair) for pair in parse_steps(",".join(words))]


def _apply(path: Path, options: TraceOptions) -> None:
    data = _read(path, _KEYS)
    lists = [(path, data)]
    if "op_target_path" in data:
        named = Path(_text(path, data, "op_target_path")).expanduser()
        file = path.parent / named if (path.parent / named).exists() or not named.exists() else named
        lists.append((file, _read(file, _LISTS)))
    options.targets, options.ignored = ([n for one in lists for n in _patterns(*one, key)] for key in _LISTS)
    if "dump_root_path" in data:
        options.out = os.path.expanduser(_text(path, data, "dump_root_path"))
    if "dump_mode" in data:
        if (mode := _text(path, data, "dump_mode").lower()) not in _MODES:
            raise InputError(f"{path} has the unknown dump_mode {mode!r}. {suggestion(mode, _MODES)}")
        options.real_data = _MODES[mode]
    try:
        options.steps = steps_of(data.get("target_step", 0))
    except InputError as error:
        raise InputError(f"target_step in {path}: {error}") from error
    unique = str(data.get("dump_unique", True)).strip().lower()
    if unique not in ("true", "false", "1", "0"):
        raise InputError(f"dump_unique in {path} is {unique!r}. Write true or false.")
    options.unique = unique in ("true", "1")


def load_options(config: str | os.PathLike[str] | None) -> TraceOptions:
    """Read ``config``, or else the file in ``APEX_CONFIG_PATH``. ``out`` is empty unless that sets it."""
    options = TraceOptions("", [[0, 0]])
    if config := config or os.environ.get(VARIABLE):
        _apply(Path(config), options)
    return options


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
