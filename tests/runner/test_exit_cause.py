"""Only a failure that may be the compiler's is a crash."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS, cinnbisect, report

from cinnbisect.agent.common.status import COMPILING_WITH_CINN
from cinnbisect.runner import cinn_log
from cinnbisect.runner.exit_cause import Exit, ending_of, timeout_after
from cinnbisect.runner.status import ProcessStatus

SCRIPT = """
import ctypes, os, paddle
second = os.path.exists("out/onednn")
def f(x):
    return x + 1
f = paddle.jit.to_static(f, full_graph=True)
for step in range(3):
    if second and step == {step}:
        {action}
    f(paddle.ones([64]))
"""
CHATTER = "; seq 100"  # pushes the evidence out of the log's tail, and hides the exit status


@pytest.mark.parametrize(
    ("step", "action", "after", "verdict", "reason"),
    [
        (1, "os.kill(os.getpid(), 9)", " 2>&1 | tee train.log", "inconclusive", "killed"),
        (1, "ctypes.string_at(0)", " 2>&1 | tee train.log" + CHATTER, "crash", "SIGSEGV"),
        (1, "os.mkdir('out')", "", "inconclusive", "File exists"),
        (0, "raise ValueError('the directory is not empty')", "", "inconclusive", "twice in a row"),
    ],
)
def test_a_failure_of_the_second_run(tmp_path, step, action, after, verdict, reason):
    (tmp_path / "train.py").write_text(SCRIPT.format(step=step, action=action))
    (tmp_path / "train.sh").write_text(f"python train.py{after}\n")
    done = cinnbisect("run", "train.sh", "--profile", "onednn", "--out", "out", cwd=tmp_path)
    result = report(tmp_path / "out")
    assert (result["verdict"], done.returncode) == (verdict, 1 if verdict == "crash" else 125)
    assert reason in result["reason"]


def blames(code, log="", error="", activity=""):
    status = ProcessStatus(pid=1, paddle="3.3.1", directory="rank-0.0", error=error, activity=activity)
    end = ending_of(Exit(code, log, log), [status])
    return end.ending == "failed" and not end.excuse


FULL = "cp: error writing 'ckpt': No space left on device"
LAUNCHER = "LAUNCH INFO 2026-01-01 12:00:00,000 Exit code -{}"
HANDLER = "  [SignalInfo: *** {} (@0x0) received by PID 7 (TID 0x7f) from PID 0 ***]\n"


@pytest.mark.parametrize(
    "seen",
    [
        {"code": 0},
        {"code": 247, "log": LAUNCHER.format(9)},
        {"code": 247, "log": LAUNCHER.format(9), "error": "RuntimeError: connection closed by peer"},
        {"code": 1, "log": "train.sh: line 1: 26704 Killed                  python train.py"},
        {"code": 1, "log": FULL},
        {"code": 1, "error": "OSError: [Errno 28] No space left on device", "activity": "compiling"},
        {"code": 1, "error": "MemoryError: \nOut of memory error on GPU 0.", "activity": "running a.py:1"},
        {"code": 1, "error": "RuntimeError: can't start new thread", "activity": "running a.py:1"},
        {"code": -6, "log": "  what():  Resource temporarily unavailable\n" + HANDLER.format("SIGABRT")},
        {"code": -6, "log": "terminate called after throwing an instance of 'std::bad_alloc'"},
        {"code": 1, "log": "libgomp: Thread creation failed: Resource temporarily unavailable"},
        {"code": 1, "error": "OSError: 1000000 requested and 12484 written"},
        {"code": 1, "error": "SystemError: (Fatal) Blocking queue is killed because the data reader raises"},
    ],
)
def test_what_says_nothing_about_the_compiler(seen):
    assert not blames(**seen)


@pytest.mark.parametrize(
    "seen",
    [
        {"code": 1},
        {"code": -11, "log": FULL},
        {
            "code": 1,
            "error": "MemoryError: Out of memory error on GPU 0. Cannot allocate 512.000000TB memory",
        },
        {"code": 245, "log": HANDLER.format("SIGTERM") + LAUNCHER.format(11)},
        {"code": 0, "log": HANDLER.format("SIGTERM") + HANDLER.format("SIGABRT")},
        {"code": 0, "log": "Segmentation fault (core dumped)\ndone"},
        {"code": 1, "log": "Killed 3 outliers"},
        {"code": 1, "log": FULL + HANDLER.format("SIGTERM"), "error": "ValueError: broken kernel"},
        {
            "code": 1,
            "error": "OSError: (External) CUDA error(700), an illegal memory access",
        },
        {"code": 1, "error": "FileNotFoundError: [Errno 2] No such file: 'nvcc'", "activity": "compiling"},
    ],
)
def test_what_may_be_the_compilers(seen):
    assert blames(**seen)


def test_a_script_that_fails_before_any_python_is_excused():
    assert "twice in a row" in ending_of(Exit(1, "mkdir: cannot create directory"), []).excuse


@pytest.mark.parametrize("reached", [False, True])
def test_a_hang_is_excused_only_before_the_compiler(reached):
    end = timeout_after(5, [ProcessStatus(pid=1, paddle="3.3.1", reached_compiler=reached)])
    assert (end.ending, bool(end.excuse)) == ("timeout", not reached)


@given(st.text(), st.integers(0, 300), st.text("ABEGILSV", max_size=5))
def test_no_log_changes_what_the_exit_status_says(noise, number, name):
    log = f"{noise}\n{LAUNCHER.format(number)}\n{HANDLER.format('SIG' + name)}"
    assert (blames(-11, log), blames(137, log)) == (True, False)
    assert not blames(0, HANDLER.format("SIGX" + name))


REAL_CINN_LOG = (TESTS / "data" / "samples" / "cinn_crash.log").read_text()


@pytest.mark.parametrize(
    ("code", "error"), [(1, "SystemError: (Fatal) Parallel compile Paddle enforce error"), (-6, "")]
)
def test_cinns_own_error_is_taken_from_its_log(code, error):
    status = ProcessStatus(pid=1, paddle="3.3.1", error=error, activity=COMPILING_WITH_CINN)
    end = ending_of(Exit(code, REAL_CINN_LOG, ""), [status])
    assert end.detail.startswith("InvalidArgumentError: At least one output argument is needed")


def test_the_group_that_real_cinn_had_begun_is_read_from_its_log():
    ops, sources = cinn_log.unfinished_group(REAL_CINN_LOG, 4242)
    assert (ops[-1], [(source.file, source.line) for source in sources]) == (
        "pd_op.assign_out_",
        [("/home/convnet.py", 21)],
    )
    finished = f"{REAL_CINN_LOG}\nI1225 19:44:03.986958  4242 pir_compiler.cc:94] Finished compiling 9"
    assert (
        cinn_log.unfinished_group(finished, 4242) == cinn_log.unfinished_group(REAL_CINN_LOG, 1) == ([], [])
    )


def test_the_cause_of_an_abort_is_found_among_llvms_own_words():
    log = "LLVM ERROR: Cannot select: 0x7f77bc188c90: ch = store<(store 2 into %ir.556), trunc to bf16>\n"
    assert cinn_log.cause(log) == "LLVM ERROR: Cannot select"
    log = " i1E1231 05:32:31.085614 11278 multi_threading.cc:101] InvalidArgumentError: Invalid module\n"
    assert cinn_log.cause(log) == "InvalidArgumentError: Invalid module"


@given(st.text(), st.integers(0, len(REAL_CINN_LOG)))
def test_no_noise_in_a_log_breaks_its_readers(noise, place):
    log = REAL_CINN_LOG[:place] + noise + REAL_CINN_LOG[place:]
    assert "\n" not in cinn_log.cause(log)
    assert all("." in name for name in cinn_log.unfinished_group(log, 4242)[0])
