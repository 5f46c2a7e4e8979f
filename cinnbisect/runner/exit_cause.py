"""Work out how a launch ended, and whether a failure says anything about the compiler."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from cinnbisect.agent.common.error_text import error_line, is_lack_of_memory
from cinnbisect.agent.common.status import COMPILING_WITH_CINN
from cinnbisect.model.run import Ending
from cinnbisect.runner import cinn_log
from cinnbisect.runner.status import ProcessStatus

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SHELL_SIGNAL_BASE = 128  # a shell exits with this plus the number of the signal that ended its command
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded")
# Paddle raises CUDA's errors as OSError too, but without a number. NumPy's short write has none either.
_SYSTEM_ERROR = re.compile(r"\w+: (\[Errno \d+\]|\d+ requested and \d+ written)")
# From Python, the C++ library, OpenMP and OpenBLAS. The tool adds threads, so it may be what reaches a limit.
_NO_THREADS = re.compile(
    r"can't start new thread|Resource temporarily unavailable|Thread creation failed|pthread_create failed"
    r"|unable to allocate necessary resources for OMP thread"
)
# What the C library says as it aborts.
_DAMAGED_HEAP = re.compile(
    r"^(corrupted (size|double-linked|top)|double free or corruption|Fatal glibc error: malloc"
    r"|(malloc|free|realloc|munmap_chunk|malloc_consolidate)\(\): )",
    re.M,
)
_LAST_WORDS = 8 << 10  # characters of the log; Paddle's report of a signal follows them
# No machine has a terabyte for one tensor, so such a request comes from a wrong shape.
_ABSURD_SIZE = re.compile(r"Cannot allocate [\d.]+ ?[TPE]i?B|alloc memory of \d{13}")
_CINN_HIDES_ITS_ERROR = "Parallel compile"
_LOADER_ERROR = "Blocking queue is killed"
_SHELL_WORDS = {"Killed": signal.SIGKILL, "Segmentation fault": signal.SIGSEGV, "Aborted": signal.SIGABRT}
_SHELL_LINE = re.compile(rf"^(?:.*: line \d+: +\d+ )?({'|'.join(_SHELL_WORDS)})(?:$|  | \(core)", re.M)

TOO_EARLY = "that was before it reached the compiler. Can the script run twice in a row?"
_STILL_COMPILING = "CINN was still at work. Give --timeout the time after which that counts as a hang"
_NEEDS_LESS_MEMORY = (
    "it ran out of memory, and checking a job takes more than the job alone. "
    "Try a smaller batch, on a card that nothing else uses"
)
_NEEDS_THREADS = (
    "it could start no more threads. Raise the limit (ulimit -u, or the container's pids limit), "
    "or lower OMP_NUM_THREADS"
)


@dataclass
class Exit:
    """What can be seen of a script's end from outside."""

    code: int | None  # None if it was stopped
    log: str = ""
    tail: str = ""  # the log's last lines


@dataclass
class End:
    ending: Ending
    detail: str = ""
    excuse: str = ""  # see `RunInfo`
    late_step: int | None = None
    culprit: ProcessStatus | None = None  # the process that failed or hung


def _signal_numbered(number: int) -> signal.Signals | None:
    return signal.Signals(number) if number in set(signal.Signals) else None


def _killer(seen: Exit, raised: bool) -> signal.Signals | None:
    """A shell, a pipe or a launcher may hide the signal, and leave only a line in the log."""
    code = seen.code or 0
    if found := _signal_numbered(-code if code < 0 else code - _SHELL_SIGNAL_BASE):
        return found
    if told := re.search(r"LAUNCH INFO .* Exit code -(\d+)", seen.tail):
        return _signal_numbered(int(told[1]))
    if raised:  # it died of an exception, so any signal in the log ended a worker or another rank
        return None
    names = re.findall(r"SignalInfo: \*+ (SIG[A-Z]+)", seen.log)  # by Paddle's handler
    signals = [signal.Signals[name] for name in names if name in signal.Signals.__members__]
    signals += [_SHELL_WORDS[word] for word in _SHELL_LINE.findall(seen.log)]
    return min(signals, key=lambda found: found in _FROM_OUTSIDE, default=None)


def _culprit(code: int | None, statuses: list[ProcessStatus]) -> ProcessStatus | None:
    """Return the process whose failure ended the script.

    When one rank fails, a launcher ends all the others, so they look broken too. A process that raised is
    preferred, and then one that was in the compiler or in compiled code.
    """
    working = [s for s in statuses if s.paddle and not s.waiting]
    broken = [
        s
        for s in working
        if (s.error or not (s.exited or (s.is_child and not s.activity)))
        and (s.directory or s.activity or (code and (s.error or s.reached_compiler)))
    ]
    return max(broken, key=lambda status: (bool(status.error), bool(status.activity)), default=None)


def reached_compiler(statuses: list[ProcessStatus]) -> bool:
    return any(status.reached_compiler or status.directory or status.activity for status in statuses)


def _excuse(seen: Exit, culprit: ProcessStatus | None) -> str:
    """Say why a failure without a signal may have nothing to do with the compiler, if that is so.

    The compiled run comes second, so it finds less free disk than the base run did, and that run's files.
    """
    error = culprit.error if culprit else ""
    if not error and not seen.code:
        return "the script hides how it died, and it may have been killed. Pass on Python's exit status"
    if _FULL_DISK.search(error or seen.tail):
        return "the script ran out of disk. Free some space"
    if culprit and not culprit.activity and _SYSTEM_ERROR.match(error):
        return "the system refused the script, and no compiled code was running. Mend that first"
    return "its data loader failed, which is not compiled. Mend that first" if _LOADER_ERROR in error else ""


def has_damaged_heap(log: str) -> bool:
    return bool(_DAMAGED_HEAP.search(log[-_LAST_WORDS:]))


def _shortage(text: str) -> str:
    """Say what the machine lacked, if an error is about that."""
    if _NO_THREADS.search(text):
        return _NEEDS_THREADS
    return _NEEDS_LESS_MEMORY if is_lack_of_memory(text) and not _ABSURD_SIZE.search(text) else ""


def ending_of(seen: Exit, statuses: list[ProcessStatus]) -> End:
    for status in statuses:
        if status.fault:
            advice = _shortage(status.fault) or "please report this, with the log"
            return End("incomplete", f"cinnbisect's recorder failed with {status.fault}; {advice}")
    culprit = _culprit(seen.code, statuses)
    if not (culprit or seen.code):
        return End("finished" if seen.code == 0 else "stopped")
    end = _failure(seen, statuses, culprit)
    end.culprit = culprit
    return end


def _failure(seen: Exit, statuses: list[ProcessStatus], culprit: ProcessStatus | None) -> End:
    error = culprit.error if culprit else ""
    killer = _killer(seen, bool(error))
    if error:
        what = error_line(error)
    elif killer:
        what = f"killed by {killer.name} ({signal.strsignal(killer)})"
    else:
        what = f"exit status {seen.code}" if seen.code else "its Python process died"
    # With several threads at work, CINN aborts in place of raising. Either way the cause is only logged.
    if culprit and culprit.is_compiling and (_CINN_HIDES_ITS_ERROR in error or killer == signal.SIGABRT):
        what = cinn_log.cause(seen.log) or what
    detail = what + whereabouts(culprit)
    # Someone ended it, or the system did because memory ran out.
    if killer in _FROM_OUTSIDE or (culprit and culprit.error_type == "KeyboardInterrupt"):
        return End("incomplete", detail)
    # A library that lacks memory or threads may only say so in the log, and then abort or exit.
    if shortage := _shortage(error or ("" if killer == signal.SIGSEGV else seen.log[-_LAST_WORDS:])):
        return End("failed", detail, shortage)
    excuse = "" if killer else _excuse(seen, culprit)
    recorders = [status for status in statuses if status.directory]
    if (culprit and culprit.done) or (recorders and all(status.done for status in recorders)):
        late = _late(
            "failed", detail, culprit if culprit and culprit.done else max(recorders, key=lambda s: s.step)
        )
        return End("failed", detail, excuse or late.excuse, late.late_step)
    return End("failed", detail, excuse or ("" if reached_compiler(statuses) else TOO_EARLY))


def _late(ending: Ending, detail: str, status: ProcessStatus) -> End:
    excuse = f"the base run was stopped before that step. Give --steps {status.step} to take both that far"
    return End(ending, detail, excuse, status.step)


def timeout_after(seconds: float, statuses: list[ProcessStatus], users_limit: bool = True) -> End:
    busy = max((status for status in statuses if status.paddle), key=lambda s: bool(s.activity), default=None)
    end = hang(f"still running after {seconds:g} s", statuses, busy)
    # The limit that is derived from the base run knows nothing of how long a model takes to compile.
    if busy and busy.activity == COMPILING_WITH_CINN and not users_limit:
        end.excuse, end.late_step = _STILL_COMPILING, None
    return end


def hang(what: str, statuses: list[ProcessStatus], culprit: ProcessStatus | None) -> End:
    detail = what + whereabouts(culprit)
    if culprit and culprit.done:
        end = _late("timeout", detail, culprit)
    else:
        end = End("timeout", detail, "" if reached_compiler(statuses) else TOO_EARLY)
    end.culprit = culprit
    return end


def whereabouts(status: ProcessStatus | None) -> str:
    if status is None:
        return ""
    doing = f" while {status.activity}" if status.activity else ""
    return f",{doing} at step {status.step}" + (f" on rank {status.rank}" if status.rank else "")


def why_nothing_recorded(statuses: list[ProcessStatus], first_step: int, if_empty: str = "") -> str:
    """``if_empty`` is the caller's own explanation for steps that ran, and held nothing to record."""
    with_paddle = [status for status in statuses if status.paddle]
    if not statuses:
        return (
            "cinnbisect saw no Python process. Make the script start Python 3.9 or later on this machine, "
            "outside any container and without -I, -E or -S, and keep PYTHONPATH if it names Python by path"
        )
    if not with_paddle:
        return (
            "the script never imported Paddle. Give the script that runs the model. "
            "If this one starts it, make it keep the PYTHONPATH that it was given"
        )
    steps = max(status.step for status in with_paddle)
    if notices := [status.unrecorded for status in with_paddle if status.unrecorded]:
        return f"nothing was compiled: {notices[0]}"
    if first_step and steps <= first_step:
        return f"the script ended after {steps} steps, before step {first_step}. Give lower --steps"
    if if_empty:
        return if_empty
    if any(status.counts.get("function_calls") for status in with_paddle):
        return (
            "nothing was compiled: the to_static functions ran eagerly. SOT does that to graphs of fewer "
            "than 10 ops; set MIN_GRAPH_SIZE=0, or use full_graph=True"
        )
    return (
        "nothing was compiled: the script calls no paddle.jit.to_static function and runs no Executor. "
        "To compile a layer of it, add --to-static CLASS"
    )
