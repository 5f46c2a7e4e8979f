"""A blocked process is ended and reported, and one that merely waits is left alone."""

import os
import signal
from pathlib import Path

import pytest
from support import cinnbisect, line_of, report

from cinnbisect.agent.common.status import COMPILING_WITH_CINN
from cinnbisect.runner import hangs, stacks
from cinnbisect.runner.entry_points import BOOT
from cinnbisect.runner.exit_cause import timeout_after
from cinnbisect.runner.status import ProcessStatus

IN_A_CALL = [("/lib/paddle/jit.py", "run"), (f"{BOOT.parent}/programs/to_static.py", "_call"), ("/a.py", "f")]
IN_BACKWARD = [("/lib/paddle/tensor.py", "backward"), ("/a.py", "f")]
IN_A_LOADER = [("/lib/paddle/io.py", "__next__"), ("/a.py", "f")]


def seconds_until_ended(monkeypatch, frames, activity="", busy=0.0, base_wait=0.0, rank=None, seconds=600):
    """Play some minutes on a fake clock. Return when the process was called blocked, and what was said."""
    text = "Current thread 0x1 (most recent call first):\n"
    text += "".join(f'  File "{file}", line 7 in {function}\n' for file, function in frames)
    monkeypatch.setattr(stacks, "stacks_now", lambda *_: text)
    monkeypatch.setattr(hangs, "is_alive", lambda _: True)
    status = ProcessStatus(
        pid=1, paddle="3.3.1", activity=activity, rank=rank, libraries=["/lib/", str(BOOT.parent)]
    )
    said, now = [], 0
    finder = hangs.HangFinder(Path("nowhere"), lambda: busy * now, base_wait, said.append)
    for now in range(seconds):
        if finder.check(now, [status]):
            return now, said
    return None, said


@pytest.mark.parametrize(
    "seen",
    [
        {"frames": IN_A_CALL, "activity": COMPILING_WITH_CINN, "rank": 1, "base_wait": None},
        {"frames": IN_A_CALL, "activity": "running a.py:7", "busy": 0.005},
        {"frames": IN_BACKWARD},
    ],
)
def test_a_deadlock_in_the_compiler_or_in_compiled_code_is_seen_within_a_minute(monkeypatch, seen):
    assert seconds_until_ended(monkeypatch, **seen) == (46, [])


@pytest.mark.parametrize(
    "seen",
    [
        {"frames": IN_A_LOADER},
        {"frames": IN_A_LOADER, "activity": "running a.py:7"},  # left by an exception that was caught
        {"frames": IN_A_CALL, "activity": "running a.py:7", "rank": 0},
        {"frames": IN_A_CALL, "activity": "running a.py:7", "base_wait": None},
    ],
)
def test_a_process_that_may_be_waiting_is_only_mentioned(monkeypatch, seen):
    assert seconds_until_ended(monkeypatch, **seen) == (None, ["idle for 46 s at /a.py:7; still waiting\n"])


@pytest.mark.parametrize(("base_wait", "ended"), [(0.0, 600), (70.0, 700), (200.0, None), (None, None)])
def test_a_call_that_spins_far_longer_than_the_bases_is_ended(monkeypatch, base_wait, ended):
    seen = {"activity": "running a.py:7", "busy": 1.0, "base_wait": base_wait, "seconds": 1000}
    assert seconds_until_ended(monkeypatch, IN_A_CALL, **seen) == (ended, [])
    assert seconds_until_ended(monkeypatch, IN_A_LOADER, **seen) == (None, [])


@pytest.mark.parametrize("seen", [{"busy": 0.5}, {"base_wait": 400}])
def test_work_in_a_child_or_a_wait_that_the_base_had_too_is_no_hang(monkeypatch, seen):
    assert seconds_until_ended(monkeypatch, IN_A_CALL, COMPILING_WITH_CINN, **seen) == (None, [])


@pytest.mark.parametrize("users_limit", [False, True])
def test_only_the_users_limit_makes_a_long_compilation_a_hang(users_limit):
    status = ProcessStatus(pid=1, paddle="3.3.1", activity=COMPILING_WITH_CINN)
    assert bool(timeout_after(700, [status], users_limit).excuse) != users_limit


def test_a_stack_with_any_path_gives_its_signal_and_line(tmp_path):
    (tmp_path / "1.stack").write_text(
        "Fatal Python error: Aborted\n\n"
        'Thread 0x2 (most recent call first):\n  File "/other.py", line 1 in g\n\n'
        'Current thread 0x1 (most recent call first):\n  File "/\\u6a21\\u578b a.py", line 12 in f\n'
    )
    assert stacks.fatal_signal(tmp_path, 1) == signal.SIGABRT
    assert stacks.main_thread(stacks.stacks_at_death(tmp_path, 1)) == [("/模型 a.py", 12, "f")]


# The thread makes malloc lock its arena, and the overrun makes it abort with that lock held.
OVERRUN = """
import ctypes, os, threading, paddle
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
threading.Thread(target=threading.Event().wait, daemon=True).start()
def f(x):
    return x + 1
paddle.jit.to_static(f, full_graph=True)(paddle.ones([64]))
if os.path.exists("out/onednn"):
    block = ctypes.c_void_p(libc.malloc(20000))
    ctypes.memset(block, 0, 20016), libc.free(block)
"""


@pytest.mark.slow
def test_a_heap_overrun_that_blocks_paddles_handler_is_a_crash_with_its_stack(tmp_path):
    (tmp_path / "train.py").write_text(OVERRUN)
    done = cinnbisect("run", "train.py", "--profile", "onednn", "--out", "out", cwd=tmp_path)
    result, line = report(tmp_path / "out"), line_of(tmp_path / "train.py", "memset")
    assert (result["verdict"], "SIGABRT" in result["reason"]) == ("crash", True)
    assert result["other"]["error_source"]["line"] == line
    assert result["other"]["damaged_heap"]
    assert "blocked in Paddle's signal handler" in done.stdout
    assert f'train.py", line {line} in <module>' in done.stdout


def test_a_thread_that_masks_one_fatal_signal_alone_is_in_its_handler(tmp_path):
    found = []
    for masked in ([signal.SIGABRT], [signal.SIGABRT, signal.SIGTERM]):
        before = signal.pthread_sigmask(signal.SIG_SETMASK, masked)
        found.append(stacks.fatal_signal(tmp_path, os.getpid()))
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert found == [signal.SIGABRT, None]
