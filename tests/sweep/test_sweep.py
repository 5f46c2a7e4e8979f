"""The command. Scripts that need no Paddle stand for cases where only their processes matter."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import BIN, ENV, ROOT, TESTS, cinnbisect, line_of, report, run

from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.processes import is_alive

NIGHTLY = ROOT / "examples" / "nightly"
# It tells its process and its card on a pipe, since what it writes to a file is undone.
WAITS = """\
import os, time
if os.path.exists("wait"):
    os.write(os.open("pipe", os.O_WRONLY), f"{os.getpid()}\\n".encode())
    time.sleep(600)
raise SystemExit(f"card {os.environ.get('CUDA_VISIBLE_DEVICES')}")
"""


def cases_of(out):
    return {Path(case["path"]).name: case for case in json.loads((out / "sweep.json").read_text())["cases"]}


@pytest.fixture
def waiting(tmp_path):
    """Start a sweep of two cases, and return it with the process of the second, once that waits."""
    (tmp_path / "a.py").write_text("raise SystemExit(3)\n")
    (tmp_path / "b.py").write_text(WAITS)
    (tmp_path / "wait").touch()
    run("mkfifo", tmp_path / "pipe")
    started = []

    def start(*options):
        command = [BIN / "cinnbisect", "sweep", "a.py", "b.py", "--profile", "prim", "--out", "out", *options]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=ENV, stderr=subprocess.PIPE, text=True))
        return started[-1], int(run("head", "-1", tmp_path / "pipe", timeout=120).stdout)

    yield start
    for process in started:
        process.kill()
        process.wait()


def wait_until_gone(pid):
    for _ in range(600):
        if not is_alive(pid):
            return
        time.sleep(0.1)
    raise AssertionError(f"process {pid} lives on")


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_an_interrupted_sweep_leaves_no_process_and_resumes(tmp_path, waiting, how):
    sweep, script = waiting()
    family = psutil.Process(sweep.pid).children(recursive=True)
    assert script in [process.pid for process in family]
    sweep.send_signal(how)
    assert how == signal.SIGKILL or "To resume" in sweep.communicate()[1]
    for process in family:
        wait_until_gone(process.pid)
    first = cases_of(tmp_path / "out")
    assert list(first) == ["a.py"]
    (tmp_path / "wait").unlink()
    words = ["sweep", "a.py", "b.py", "--out", "out", "--profile"]
    assert "with other options" in cinnbisect(*words, "onednn", cwd=tmp_path).stderr
    done = cinnbisect(*words, "prim", "--jobs", "2", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "5,7"})
    cases = cases_of(tmp_path / "out")
    assert (done.returncode, cases["a.py"], cases["b.py"]["verdict"]) == (125, first["a.py"], "broken")
    assert "card 5\n" in (tmp_path / "out" / cases["b.py"]["result"] / "base" / "log.txt").read_text()
    assert "Add --force" in cinnbisect(*words, "prim", cwd=tmp_path).stderr
    OutDir(tmp_path / "out").clear(force=True)


@pytest.mark.slow
def test_a_case_is_stopped_at_its_limits(tmp_path):
    (tmp_path / "large.py").write_text("import time\nheld = b'x' * 400_000_000\ntime.sleep(600)\n")
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(600)\n")
    words = ["--profile", "prim", "--out", "out", "--force"]
    for name, option, value in [("large.py", "--memory", "300MB"), ("slow.py", "--case-timeout", "3")]:
        assert cinnbisect("sweep", name, option, value, *words, cwd=tmp_path).returncode == 125
        case = cases_of(tmp_path / "out")[name]
        assert (case["verdict"], option in case["reason"]) == ("inconclusive", True)


@pytest.mark.slow
def test_the_case_of_a_lost_worker_runs_again(tmp_path, waiting):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        sweep, script = waiting("--scheduler", cluster.scheduler_address)
        (tmp_path / "wait").unlink()
        (nanny,) = cluster.workers.values()
        psutil.Process(nanny.pid).kill()
        assert sweep.wait(120) == 125
    assert not is_alive(script)
    assert {case["verdict"] for case in cases_of(tmp_path / "out").values()} == {"broken"}


STATIC_ONLY = """\
import paddle
@paddle.jit.to_static(full_graph=True)
def f(x):
    return x + x.get_defining_op().num_results()
f(paddle.ones([4]))
"""


@pytest.mark.slow
def test_a_case_that_runs_only_under_to_static_is_broken(tmp_path):
    (tmp_path / "a.py").write_text(STATIC_ONLY)
    assert cinnbisect("sweep", "a.py", "--out", "out", cwd=tmp_path).returncode == 125
    case = cases_of(tmp_path / "out")["a.py"]
    assert (case["verdict"], case["reason"].startswith("in eager mode, AttributeError")) == ("broken", True)


def test_a_bad_option_is_refused_before_any_case_runs(command, tmp_path):
    for option in (["--steps", "x"], ["--memory", "much"], ["--baseline", tmp_path], ["--profile", "none"]):
        command("sweep", NIGHTLY, "--out", tmp_path / "out", *option, status=2)
    assert "the input" in command("sweep", NIGHTLY, "--out", ROOT / "examples", "--force", status=2)
    assert not (tmp_path / "out").exists()


def test_a_test_that_rounding_turns_red_is_no_match(tmp_path):
    script = TESTS / "data" / "faults" / "red_tight_test" / "model.py"
    assert cinnbisect("run", script, "--profile", "prim", "--out", tmp_path).returncode == 1
    result = report(tmp_path)
    assert (result["verdict"], result["findings"]) == ("mismatch", [])
    assert result["reason"].startswith(
        "T.test_e is red only when compiled. The difference of 1.2e-06 is round"
    )
    assert "layer_norm at model.py:16" in result["reason"]
    assert 1e-8 < float(result["reason"].rpartition("atol=")[2]) < 1.3e-6


@pytest.mark.slow
def test_each_finding_names_its_test_under_pytest(tmp_path):
    script = TESTS / "sweep" / "scripts" / "suite.py"
    assert cinnbisect("run", script, "--profile", "onednn", "--out", tmp_path).returncode == 1
    found = [(f["test"].rpartition("::")[2], f["sources"][0]["line"]) for f in report(tmp_path)["findings"]]
    lines = line_of(script, "* 1.5"), line_of(script, "F.softplus")
    assert found == list(zip(["test_unchecked_scales", "test_softplus"], lines))


@pytest.mark.slow
def test_a_night_from_the_sweep_to_the_fix(tmp_path):
    """One case has two faults, of which the crash hides the other."""
    cases, out = tmp_path / "夜 间", tmp_path / "out"
    cases.mkdir()
    text = (NIGHTLY / "classifier.py").read_text()
    (cases / "classifier.py").write_text(text)
    resize = "paddle.nn.functional.interpolate(x.reshape([1, 2, 8, 8]), scale_factor=2, mode='bilinear')"
    (cases / "both.py").write_text(text.replace("(x)))", f"({resize}.reshape([-1, 16]))))"))
    done = cinnbisect("sweep", cases, "--profile", "onednn", "--jobs", "2", "--out", out)
    assert done.returncode == 1, done.stderr
    scales, crash = json.loads((out / "sweep.json").read_text())["causes"]
    assert (scales["ops"], len(scales["cases"])) == (["matmul", "add", "scale", "scale"], 2)
    assert crash["title"] == "bilinear_interp raises under onednn_placement_pass"
    assert cases_of(out)["both.py"]["causes"] == [crash["id"], scales["id"]]
    assert "Paddle Inference has this fault too" in (out / scales["report"]).read_text()
    assert run(sys.executable, out / scales["reproducer"]).returncode == 1
    assert not list(out.glob("cases/*/round-3/*/tensors"))

    result = out / cases_of(out)["classifier.py"]["result"]
    (cases / "classifier.py").write_text(text.replace(" / 0.07", ""))
    done = cinnbisect("run", result, "--out", tmp_path / "again")
    assert (done.returncode, report(tmp_path / "again")["details"]["again"]["fault"]) == (0, "fixed")
    OutDir(out).clear(force=True)
