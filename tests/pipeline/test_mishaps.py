"""What goes wrong around a run: each gets a clear message, keeps finished steps, leaves no process."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BIN, ENV, TESTS, cinnbisect, report, run

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.sealed import write_sealed
from cinnbisect.formats.run_dir import open_run
from cinnbisect.formats.run_files import MARKER
from cinnbisect.model.errors import InputError, ReplayError
from cinnbisect.pipeline.diff import compare_directories
from cinnbisect.runner.replayer import PaddleReplayer

FORMS = TESTS / "scripts" / "forms.py"
TRAIN = f'python "{FORMS}" long'


def shell(tmp_path, text):
    path = tmp_path / "train.sh"
    path.write_text(text)
    return path


def refused(done, *words):
    assert done.returncode == 2, done.stdout + done.stderr
    assert all(word in done.stderr.splitlines()[-1] for word in words), done.stderr


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def test_bad_usage_is_refused_and_nothing_is_deleted(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "thesis.txt").write_text("mine")
    refused(cinnbisect("run", "absent.sh", cwd=tmp_path), "absent.sh", "does not exist")
    refused(cinnbisect("run", FORMS, "--profile", "onedn", cwd=tmp_path), "Did you mean 'onednn'")
    refused(cinnbisect("run", FORMS, "--out", tmp_path / "out", "--force"), "thesis.txt")
    refused(cinnbisect("run", FORMS, "--out", tmp_path / "out" / "thesis.txt" / "below"), "cannot write")
    refused(cinnbisect("diff", tmp_path / "out", tmp_path / "out", cwd=tmp_path), "is not a run")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "thesis.txt"]


def test_an_unknown_pass_is_refused_and_the_same_out_can_be_used_again(tmp_path):
    (tmp_path / "p.yaml").write_text("compiler: passes\npasses: [no_such_pass]")
    for _ in range(2):
        done = cinnbisect("run", FORMS, "--profile", "p.yaml", "--out", "out", "--", "long", cwd=tmp_path)
        refused(done, "no pass 'no_such_pass'")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("python -I -c 'print(1)'", "saw no Python"),
        ("python -c 'import paddle'", "calls no paddle.jit.to_static"),
        ("echo the data is missing; exit 3", "the data is missing"),
        ("python -c 'import paddle; input()'", "EOFError"),
    ],
)
def test_without_a_usable_base_the_verdict_is_inconclusive(tmp_path, text, cause):
    done = cinnbisect("run", shell(tmp_path, text), "--profile", "onednn", "--out", tmp_path / "out")
    assert (done.returncode, report(tmp_path / "out")["verdict"]) == (125, "inconclusive")
    assert cause in done.stdout


BREAK = """
import ctypes, os, time, paddle
calls = 0
def compile_program(program):
    pass
def step(original):
    def wrapper(self):
        global calls
        calls += 1
        if calls == 2:
            {}
        original(self)
    return wrapper
paddle.optimizer.Adam.step = step(paddle.optimizer.Adam.step)
"""


@pytest.mark.parametrize(
    ("action", "verdict", "reason"),
    [
        ("raise ValueError('broken kernel')", "crash", "broken kernel"),
        ("ctypes.string_at(0)", "crash", "SIGSEGV"),
        pytest.param("time.sleep(600)", "crash", "still running after", marks=pytest.mark.slow),
        ("os.kill(os.getpid(), 9)", "inconclusive", "SIGKILL"),
        ("open('/dev/full', 'wb', 0).write(b'checkpoint')", "inconclusive", "ran out of disk"),
    ],
)
def test_a_compiled_run_that_dies_keeps_its_finished_steps(tmp_path, recorded, action, verdict, reason):
    (tmp_path / "break.py").write_text(BREAK.format(action))
    (tmp_path / "break.yaml").write_text("compiler: break.py:compile_program")
    hidden = " | cat" if "ValueError" in action else ""  # the pipe hides Python's exit status
    limit = ["--timeout", 3 * open_run(recorded).info.seconds + 3] if "sleep" in action else []
    cinnbisect(
        "record",
        shell(tmp_path, TRAIN + hidden),
        "--profile",
        "break.yaml",
        *limit,
        "--out",
        "run",
        cwd=tmp_path,
    )
    done = cinnbisect("diff", recorded, tmp_path / "run", "--out", tmp_path / "out")
    result = report(tmp_path / "out")
    assert (result["verdict"], done.returncode, result["steps"]) == (
        verdict,
        1 if verdict == "crash" else 125,
        [0, 1],
    )
    assert reason in result["reason"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_leaves_no_process_and_keeps_finished_steps(tmp_path, number):
    stubborn = "setsid sh -c 'trap \"\" TERM; echo $$ > stubborn; while :; do sleep 1; done' &"
    script = shell(tmp_path, f"{stubborn}\necho $$ > script\n{TRAIN} 10000000\n")
    options = ["--profile", "onednn", "--steps", "0-1,9000000", "--out", "out"]
    command = subprocess.Popen(
        [BIN / "cinnbisect", "run", script, *options], cwd=tmp_path, env=ENV, stderr=subprocess.PIPE
    )
    try:
        wait_for(
            lambda: (
                (tmp_path / "out/base/log.txt").exists()
                and (tmp_path / "out/base/log.txt").read_text().count("loss") > 2
            )
        )
        started = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
        refused(cinnbisect("run", script, *options, "--force", cwd=tmp_path), "another cinnbisect")
    finally:
        command.send_signal(number)
    message = command.communicate(timeout=60)[1].decode()
    wait_for(lambda: not any(map(alive, [*started, int((tmp_path / "stubborn").read_text())])))
    kept = open_run(tmp_path / "out" / "base")
    assert (kept.info.ending, [call.step for call in kept.calls]) == ("incomplete", [0, 1])
    if number != signal.SIGKILL:
        assert (command.returncode, "interrupted" in message, "Traceback" in message) == (
            128 + number,
            True,
            False,
        )


def test_a_reader_that_closes_the_pipe_is_not_taken_for_a_full_disk(tmp_path):
    runs = sorted(marker.parent for marker in (TESTS / "data" / "format-1").rglob(MARKER))
    ours, theirs = os.pipe()
    os.close(ours)
    words = [BIN / "cinnbisect", "diff", runs[0], runs[0], "--out", tmp_path]
    done = subprocess.run(words, env=ENV, stdout=theirs, stderr=subprocess.PIPE, text=True)
    os.close(theirs)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")
    assert report(tmp_path)["verdict"] == "match"


@pytest.mark.slow
def test_progress_says_why_a_step_does_not_end(tmp_path):
    words = [
        BIN / "cinnbisect",
        "record",
        FORMS,
        "--profile",
        "static",
        "--timeout",
        "120",
        "--",
        "unstepped",
    ]
    with subprocess.Popen(words, cwd=tmp_path, env=ENV, stderr=subprocess.PIPE, text=True) as command:
        told = next((line for line in command.stderr if "ends only when the optimizer steps" in line), "")
        command.terminate()
        command.communicate()
    assert told.startswith("static: step 0 has made")


def test_output_that_cannot_be_written_never_passes_for_a_verdict(recorded, tmp_path):
    def diff(unbuffered, **streams):
        command = [BIN / "cinnbisect", "diff", recorded, recorded, "--out", tmp_path, "--force"]
        return subprocess.run(command, env=ENV | {"PYTHONUNBUFFERED": unbuffered}, text=True, **streams)

    with open("/dev/full", "w") as full:
        for unbuffered in ("", "1"):
            assert diff(unbuffered, stdout=full, stderr=full).returncode == 2
            assert diff(unbuffered, stdout=subprocess.DEVNULL, stderr=full).returncode == 0
            refused(diff(unbuffered, stdout=full, stderr=subprocess.PIPE), "cannot print", "report.html")


@pytest.mark.slow
def test_an_out_whose_name_is_not_utf8(tmp_path):
    out = tmp_path / os.fsdecode("测试".encode("gbk"))
    options = ["--profile", TESTS / "plugins" / "plant.yaml", "--out", out]
    done = cinnbisect("run", FORMS, *options, "--", "long", env={"PLANT": "sin"})
    assert done.returncode == 1, done.stdout + done.stderr
    assert [finding["confirmed"] for finding in report(out)["findings"]] == [True]
    assert "pd_op.sin" in cinnbisect("show", out, report(out)["findings"][0]["group"]).stdout


def test_a_replay_that_is_killed_as_it_starts_is_not_taken_for_a_missing_paddle(tmp_path):
    python = shell(tmp_path, "#!/bin/sh\nkill -9 $$\n")
    python.chmod(0o755)
    with PaddleReplayer(str(python)) as replayer, pytest.raises(ReplayError, match="was killed"):
        replayer(None, {}, [], False)


@pytest.mark.slow
def test_a_flood_of_output_odd_paths_crlf_and_another_locale(tmp_path):
    work = tmp_path / '训练 "it\'s" $(here)'
    work.mkdir()
    shutil.copy(FORMS, work / "模型.py")
    lines = [
        "#!/bin/bash",
        "head -c 2000000000 /dev/zero",
        r"printf '\xff\xfe\n'",
        'python "$(dirname "$0")/模型.py" long',
        "",
    ]
    (work / "run.sh").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    env = {"LC_ALL": "POSIX", "PYTHONIOENCODING": "ascii", "PLANT": "sin"}
    done = cinnbisect(
        "run", work / "run.sh", "--profile", TESTS / "plugins" / "plant.yaml", "--out", work / "结果", env=env
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert report(work / "结果")["findings"][0]["sources"][0]["file"] == str(work / "模型.py")
    log = (work / "结果" / "base" / "log.txt").read_bytes()
    assert len(log) < 9 << 20
    assert log.count(b"loss") == 3


def test_a_disk_that_fills_up_is_reported_and_the_finished_steps_stay(tmp_path):
    """A limit on file size fails a write as a full disk does, without needing the right to mount one."""
    script = tmp_path / "grow.py"
    script.write_text(
        "import paddle, resource\n"
        "def f(x):\n    return x + 1\n"
        "f = paddle.jit.to_static(f, full_graph=True)\n"
        "f(paddle.ones([64]))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100000, 100000))\n"
        "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "f(paddle.ones([640000]))\n"
    )
    refused(
        cinnbisect("run", script, "--profile", "onednn", "--out", tmp_path / "out"),
        "cannot write",
        "--budget",
    )
    kept = open_run(tmp_path / "out" / "base")
    assert (kept.info.ending, [call.step for call in kept.calls]) == ("incomplete", [0])
    assert not list(tmp_path.rglob("*.partial"))


def test_a_disk_too_full_even_for_the_recorders_complaint_is_no_crash(tmp_path):
    script = tmp_path / "fill.py"
    script.write_text(
        "import os, paddle, resource\n"
        "def f(x):\n    return x + 1\n"
        "f = paddle.jit.to_static(f, full_graph=True)\n"
        "f(paddle.ones([64]))\n"
        "if os.path.exists('out/onednn'):\n    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        "f(paddle.ones([64]))\n"
    )
    done = cinnbisect("run", script, "--profile", "onednn", "--out", "out", cwd=tmp_path)
    refused(done, "cannot write", "File too large", "TMPDIR")
    kept = open_run(tmp_path / "out" / "onednn")
    assert (kept.info.ending, [call.step for call in kept.calls]) == ("incomplete", [0])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded") / "base"
    options = ["--profile", "onednn", "--as-base", "--steps", "0-2", "--out", out]
    assert cinnbisect("record", FORMS, *options, "--", "long").returncode == 0
    return out


@given(
    st.integers(0, 10_000),
    st.sampled_from(["remove", "truncate", "flip"]),
    st.integers(0, 1 << 20),
    st.booleans(),
)
def test_no_damage_to_any_file_passes_as_a_match(recorded, tmp_path_factory, which, damage, place, as_base):
    copy = shutil.copytree(recorded, tmp_path_factory.mktemp("damaged") / "run")
    files = sorted(p for p in copy.rglob("*") if p.is_file() and p.name not in ("log.txt", ".cinnbisect"))
    path = files[which % len(files)]
    content = bytearray(path.read_bytes())
    content[place % len(content)] ^= 0x10
    path.unlink()
    if damage != "remove":
        path.write_bytes(content if damage == "flip" else content[: place % len(content)])
    with pytest.raises(InputError, match=str(copy)):
        compare_directories(*((copy, recorded) if as_base else (recorded, copy)), Tolerance(), None)


def edit(path, change):
    data = json.loads(path.read_text())["data"]
    change(data)
    write_sealed(path, data)


def first_stored(call):
    return next(entry for entry in call["tensors"].values() if "crc32" in entry)


def link_outside(run):
    tensor = next((run / "tensors").iterdir())
    shutil.move(tensor, run.parent / "outside")
    os.symlink(run.parent / "outside", tensor)


CALL, PROGRAM = "processes/rank-0.0/call-0.json", "processes/rank-0.0/program-0.json"
HOSTILE = {
    "run format 2": lambda run: (run / "run.json").write_text('{"cinnbisect_run": 2}'),
    "where its shape needs": lambda run: edit(
        run / CALL, lambda c: first_stored(c).update(shape=[10**6, 10**6])
    ),
    "matching regex": lambda run: edit(run / CALL, lambda c: first_stored(c).update(digest="../../outside")),
    "cyclic": lambda run: edit(
        run / PROGRAM, lambda p: p["ops"]["nodes"][0].update(inputs=p["ops"]["nodes"][-1]["outputs"])
    ),
    "nested too deeply": lambda run: (run / "run.json").write_text('{"x":' + "[" * 10**6),
    "not a plain file": link_outside,
}


@pytest.mark.parametrize("message", HOSTILE)
def test_a_hostile_run_is_refused_under_a_memory_cap(recorded, tmp_path, message):
    HOSTILE[message](shutil.copytree(recorded, tmp_path / "run"))
    done = subprocess.run(
        [BIN / "cinnbisect", "diff", recorded, tmp_path / "run", "--out", tmp_path / "out"],
        env=ENV | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20)),
    )
    refused(done, message, str(tmp_path / "run"))


def test_a_finished_result_is_replaced_only_on_request_and_inputs_are_never_written(recorded, tmp_path):
    command = ["diff", recorded, recorded, "--out", tmp_path]
    assert cinnbisect(*command).returncode == 0
    refused(cinnbisect(*command), "--force")
    assert cinnbisect(*command, "--force").returncode == 0
    refused(cinnbisect("diff", recorded, recorded, "--out", recorded / "inside"), "input")
    refused(cinnbisect("diff", recorded, recorded, "--out", recorded.parent, "--force"), "input")


def test_force_spares_a_users_file_inside_a_run(recorded, tmp_path):
    shutil.copytree(recorded, tmp_path / "base", ignore=shutil.ignore_patterns(".cinnbisect"))
    (tmp_path / ".cinnbisect").write_text("base\n")
    (tmp_path / "base" / "notes.txt").write_text("mine")
    refused(cinnbisect("run", FORMS, "--out", tmp_path, "--force"), "base/notes.txt")
    assert (tmp_path / "base" / "notes.txt").exists()


@pytest.mark.slow
def test_replay_reaches_paddle_as_the_script_did(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    text = f'PYTHONPATH="$PYTHONPATH:{sysconfig.get_path("purelib")}" bare/bin/{TRAIN}'
    profile = TESTS / "plugins" / "plant.yaml"
    cinnbisect(
        "run", shell(tmp_path, text), "--profile", profile, "--out", "out", cwd=tmp_path, env={"PLANT": "sin"}
    )
    assert report(tmp_path / "out")["findings"][0]["confirmed"]
