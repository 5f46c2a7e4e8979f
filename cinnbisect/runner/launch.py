"""Launch a script once, under the agent, and see it to its end."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.sealed import write_atomically
from cinnbisect.agent.common.settings import SOURCE_FLAG, VARIABLE, Settings
from cinnbisect.agent.common.status import ALARM, COMPILING_WITH_CINN
from cinnbisect.formats import run_files
from cinnbisect.model.errors import InputError
from cinnbisect.model.run import RunInfo
from cinnbisect.runner import cinn_log, exit_cause, named_layer, script_errors, script_files, stacks
from cinnbisect.runner import status as statuses
from cinnbisect.runner.environment import Interpreter, environment, with_huge_pages
from cinnbisect.runner.hangs import SPIN_SECONDS, Hang, HangFinder, processor_seconds
from cinnbisect.runner.held import Held
from cinnbisect.runner.injection import inject
from cinnbisect.runner.log import Log
from cinnbisect.runner.options import DEFAULT_STEPS, NO_WATCH, Steps, WatchLimit
from cinnbisect.runner.processes import ProcessTree
from cinnbisect.runner.profiles import Profile
from cinnbisect.runner.status import ProcessStatus
from cinnbisect.runner.supervise import LaunchOutcome, Supervisor

Progress = Callable[[str], None]

_OTHER_MACHINES_SECONDS = 1  # for them to write their last step, before this one's ranks drop out


def profile_without_cinn(device: str) -> str:
    """The oneDNN kernels exist only for the CPU. Elsewhere, decomposition is the compiler at hand."""
    return "onednn" if device == "cpu" else "prim"


class CinnUnavailable(InputError):
    def __init__(self, profile: Profile, reason: str, device: str = "cpu") -> None:
        self.reason, self.fallback = reason, profile_without_cinn(device)
        super().__init__(
            f"the {profile.name} profile cannot run: {reason}. "
            f"Use a paddlepaddle-gpu 3 build that has CINN, or try --profile {self.fallback}."
        )


@dataclass
class Launch:
    """One recording to be made."""

    command: Sequence[str]
    profile: Profile
    directory: Path
    steps: Steps = DEFAULT_STEPS
    timeout: float | None = None
    users_timeout: bool = False  # otherwise the limit is derived from an earlier launch
    base_wait: float | None = None  # the base run's `longest_wait`, once there is a base run
    logs_groups: bool = False  # have CINN say which group it is compiling, to explain a crash
    reader: Callable[[bytes], None] | None = None  # gets the log as it is written
    spin_seconds: float = SPIN_SECONDS  # for one compiled call, unless the user gave the time limit
    budget: float = float("inf")
    whole_budget: float = float("inf")  # for all that the command writes
    whole_bytes: float = float("inf")  # see `Settings`
    sibling: Path | None = None
    watch: str = ""  # this and the next eight are as in `Settings`
    watch_limit: WatchLimit = NO_WATCH
    tolerance: Tolerance = field(default_factory=Tolerance)
    focus: Sequence[tuple[int, int]] = ()
    repeats: int = 0
    eager_watch: bool = False
    eager_from: int = 0
    bounded: bool = True
    every_stage: bool = False
    under_test: bool = False  # otherwise it is a base, or stands alone
    on_hold: Callable[[Sequence[Held]], None] | None = None  # is given the processes that hold a failing call
    out: Path | None = None  # the command's directory, where it has one
    to_static: str = ""  # a layer class to compile
    node: str = ""  # names this machine's files, where several record into one directory
    path_first: str | None = None  # a directory to put at the front of PATH
    if_empty: str = (
        ""  # explains steps that hold nothing, where the agent looks for other things than programs
    )
    progress: Progress = field(default=lambda _: None)

    def replace(self, **changes: Any) -> Launch:
        return dataclasses.replace(self, **changes)

    def file(self, stem: str, suffix: str) -> Path:
        return self.directory / (f"{stem}-{self.node}{suffix}" if self.node else stem + suffix)


@dataclass
class Recording:
    info: RunInfo
    python: str | None  # the interpreter that was seen to run Paddle
    recorded: bool
    launch: Launch


def _settings(launch: Launch, scratch: Path) -> Settings:
    """The agent's settings take their fields, by name, from the profile and the launch."""
    names = {entry.name for entry in dataclasses.fields(Settings)}
    known = msgspec.structs.asdict(launch.profile) | vars(launch) | vars(launch.tolerance)
    known |= {
        "run": str(launch.directory.absolute()),
        "status": str(scratch),
        "mark_sources": launch.logs_groups,
    }
    known |= {
        "sibling": launch.sibling and str(launch.sibling.absolute()),
        "holds": launch.on_hold is not None,
    }
    known["watch_steps"], known["watch_seconds"] = launch.watch_limit
    return Settings(**{name: value for name, value in known.items() if name in names})


def _agent_environment(launch: Launch, scratch: Path) -> dict[str, str]:
    profile = launch.profile
    (scratch / "settings.json").write_text(json.dumps(vars(_settings(launch, scratch))), "utf-8")
    env = environment(profile.env, profile.cinn_backend)
    env |= {VARIABLE: str(scratch / "settings.json"), "PYTHONUNBUFFERED": "1"}
    if (
        not launch.under_test
    ):  # where memory lies decides whether a stray write does harm, so that run keeps its own
        # With an arena for each of the executor's threads, nothing would reuse the memory that the taps held.
        env = {"MALLOC_ARENA_MAX": "1"} | with_huge_pages(env)
    if launch.path_first:
        env["PATH"] = os.pathsep.join([launch.path_first, env.get("PATH", os.defpath)])
    if profile.kind.generates_kernels:
        env.setdefault(SOURCE_FLAG, str(scratch / "kernels.cu"))  # the agent renames it for each process
    if launch.logs_groups:
        env |= cinn_log.LOG_EACH_GROUP
    return inject(env, launch.command, scratch)


def record(launch: Launch) -> Recording:
    """Record into ``launch.directory``. If this is interrupted, the run there is marked incomplete."""
    profile = launch.profile
    settings = {key: value for key, value in msgspec.to_builtins(profile).items() if value}
    command = [word.encode(errors="replace").decode() for word in launch.command]
    info = RunInfo(profile.name, compiler=profile.describe(), command=command, settings=settings)
    info.steps, info.ending = list(launch.steps), "incomplete"
    info.bounded = launch.bounded
    launch.directory.mkdir(parents=True, exist_ok=True)
    marker = msgspec.json.encode(run_files.Marker(run_files.RUN_FORMAT))
    write_atomically(launch.directory / run_files.MARKER, marker)
    run_files.write(launch.file("launch", ".json"), run_files.LaunchFile(info))
    scratch, started = Path(tempfile.mkdtemp(prefix="cinnbisect-")), time.monotonic()
    try:
        _supervise(launch, scratch, info)
    except KeyboardInterrupt:
        info.detail = "it was interrupted"
        raise
    finally:
        seen = statuses.read_statuses(scratch)
        _keep_generated_code(launch, scratch, seen)
        shutil.rmtree(scratch, ignore_errors=True)
        info.seconds = round(time.monotonic() - started, 2)
        info.ended_early = any(status.counts.get("ended_early") for status in seen)
        processes = sorted(status.directory for status in seen if status.directory)
        if not any(status.refusal for status in seen):  # the disk may be full, and the first file still holds
            run_files.write(launch.file("launch", ".json"), run_files.LaunchFile(info, processes))
    for status in seen:
        if status.no_cinn:
            raise CinnUnavailable(profile, status.no_cinn, status.device)
        if status.no_card and not processes and all(s.no_card or not s.reached_compiler for s in seen):
            raise CinnUnavailable(profile, status.no_card)
        if status.refusal:
            raise InputError(status.refusal)
    python = next(
        (
            Interpreter(status.python, status.environment)
            for status in seen
            if status.directory or status.has_predictor
        ),
        None,
    )
    return Recording(info, python, bool(processes), launch)


def _keep_generated_code(launch: Launch, scratch: Path, seen: list[ProcessStatus]) -> None:
    for status in sorted(seen, key=lambda status: status.rank or 0):
        with contextlib.suppress(OSError):  # most processes generate none, and the verdict does not need it
            code = (scratch / f"{status.pid}.cu").read_bytes()
            with open(launch.file("kernels", ".cu"), "ab") as file:
                file.write(f"// {status.directory or f'process {status.pid}'}\n".encode() + code)


def _supervise(launch: Launch, scratch: Path, info: RunInfo) -> None:
    (scratch / ALARM).touch()
    env = _agent_environment(launch, scratch)
    log = None
    try:
        with (
            script_files.protect(
                launch.out or launch.directory, launch.directory, launch.budget, scratch
            ) as files,
            ProcessTree(
                launch.command,
                env | files.variables,
                str(scratch),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as tree,
        ):
            assert tree.root.stdout is not None
            launch.file("log", ".txt").touch()
            log = Log(tree.root.stdout, launch.file("log", ".txt"), launch.reader)
            spin = float("inf") if launch.users_timeout else launch.spin_seconds
            finder = HangFinder(
                scratch, lambda: processor_seconds(tree.members()), launch.base_wait, launch.progress, spin
            )
            limits = (launch.timeout, None) if launch.users_timeout else (None, launch.timeout)
            outcome = Supervisor(
                tree,
                scratch,
                finder,
                lambda: files.clock(launch.progress),
                lambda state: launch.progress(f"{launch.profile.name}: {state}"),
                launch.on_hold,
                *limits,
            ).follow()
            time.sleep(_OTHER_MACHINES_SECONDS if launch.node and outcome.code is None else 0)
    finally:
        tail = log.close() if log else ""
    info.notices += files.notices
    info.longest_wait = round(finder.longest_wait, 1)
    _note_ending(launch, info, outcome, log, tail, scratch)


def _note_ending(
    launch: Launch, info: RunInfo, outcome: LaunchOutcome, log: Log, tail: str, scratch: Path
) -> None:
    code, seen, hang = outcome.code, outcome.statuses, outcome.hang
    info.paddle = next((status.paddle for status in seen if status.paddle), "")
    info.exit_status, info.last_step = code, max((status.step for status in seen), default=0)
    info.tests = statuses.read_tests(scratch, seen)
    red = next((test for test in info.tests if test.outcome == "red"), None)
    if code == 1 and red and any(status.directory for status in seen):  # the tests answer for that status
        code = 0
    if code == 0 and script_errors.died_unrecorded(seen):
        code = 1
    end = _ending(launch, exit_cause.Exit(code, log.text(), tail), seen, hang)
    info.ending, info.detail, info.excuse, info.late_step = end.ending, end.detail, end.excuse, end.late_step
    if info.ending not in ("finished", "stopped"):
        info.log_tail, info.damaged_heap = tail, exit_cause.has_damaged_heap(log.text())
        script_errors.explain_failure(info, seen, end.culprit)
        if end.culprit is not None:
            _note_culprit(launch, info, end.culprit, log, scratch)
        if red and code == 1 and not info.error:
            info.detail, info.error, info.error_source = (
                f"{red.name} is red: {red.error}",
                red.error,
                red.source,
            )
        if hang is not None:
            _note_hang(launch, info, hang)
        elif end.late_step is not None and not launch.under_test:  # all that was asked of it is recorded
            info.ending, info.excuse = "finished", ""
    elif why := named_layer.why_not_compiled(launch.to_static, seen):
        info.ending, info.detail = "incomplete", why
    elif not any(status.directory for status in seen):
        info.detail = script_errors.why_no_paddle(seen) or exit_cause.why_nothing_recorded(
            seen, launch.steps[0][0], launch.if_empty
        )
        # A script that got nowhere may have given up behind a pipe, with `sys.exit` or by a signal.
        info.log_tail = "" if any(status.step for status in seen) else tail
    elif launch.steps != DEFAULT_STEPS and info.last_step <= launch.steps[-1][1]:
        info.notices.append(
            f"the script ended after {info.last_step} steps, before step {launch.steps[-1][1]}"
        )


def _ending(
    launch: Launch, exit: exit_cause.Exit, seen: list[ProcessStatus], hang: Hang | None
) -> exit_cause.End:
    if hang is None:
        return exit_cause.ending_of(exit, seen)
    if hang.signal is not None:  # it would have died of that signal, had its handler finished
        return exit_cause.ending_of(dataclasses.replace(exit, code=-hang.signal), seen)
    if hang.state:
        return exit_cause.hang(hang.state, seen, hang.status)
    return exit_cause.timeout_after(launch.timeout or 0, seen, launch.users_timeout)


def _note_culprit(launch: Launch, info: RunInfo, culprit: ProcessStatus, log: Log, scratch: Path) -> None:
    frames = stacks.main_thread(stacks.stacks_at_death(scratch, culprit.pid))
    info.error_source = info.error_source or culprit.error_source or stacks.users_line(frames, culprit)
    info.failed_in_cinn = culprit.activity == COMPILING_WITH_CINN
    if info.failed_in_cinn and launch.logs_groups:
        info.failed_group, info.failed_group_sources = cinn_log.unfinished_group(log.text(), culprit.pid)


def _note_hang(launch: Launch, info: RunInfo, hang: Hang) -> None:
    if hang.signal is not None:
        info.notices.append(
            f"after {hang.signal.name} the process blocked in Paddle's signal handler. That happens when "
            "the heap is damaged, as by a kernel that writes past the end of a buffer"
        )
    if hang.status is not None and (frames := stacks.main_thread(hang.stacks)):
        info.error_source = stacks.users_line(frames, hang.status)
        info.log_tail = "\n".join(filter(None, [info.log_tail, stacks.shown(frames, hang.status)]))
        with contextlib.suppress(OSError), open(launch.file("log", ".txt"), "a", encoding="utf-8") as file:
            file.write(
                f"\n[cinnbisect ended process {hang.status.pid}, whose threads were here]\n{hang.stacks}"
            )
