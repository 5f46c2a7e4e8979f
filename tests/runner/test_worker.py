"""The one client and the one loop: answers, errors, deaths, hangs and devices."""

import contextlib
import importlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import TESTS

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.error_text import error_class, error_line
from cinnbisect.formats.run_dir import open_run
from cinnbisect.pipeline.diff import compare_runs
from cinnbisect.runner import entry_points
from cinnbisect.runner.entry_points import Entry
from cinnbisect.runner.environment import Interpreter
from cinnbisect.runner.worker import NoPaddle, Worker
from cinnbisect.search.worker import TrialWorker

SCRIPTS = Path(__file__).parent / "scripts"
CUDA_FAULT = "(External) CUDA error(719), unspecified launch failure."


@pytest.mark.parametrize("entry", Entry)
def test_every_entry_point_exists(entry):
    module, function = entry.value
    assert callable(getattr(importlib.import_module(f"cinnbisect.agent.{module}"), function))


@pytest.fixture
def fake_agent(tmp_path, monkeypatch):
    """A copy of the agent whose trial worker is the fake one."""
    agent = shutil.copytree(entry_points.BOOT.parent, tmp_path / "agent")
    shutil.copy(SCRIPTS / "fake_worker.py", agent / "workers" / "trial.py")
    monkeypatch.setattr(entry_points, "BOOT", agent / "boot")
    return agent


@pytest.fixture(params=[False, True], ids=["plain", "forking"])
def worker(fake_agent, request):
    with contextlib.closing(
        Worker(sys.executable, Entry.TRIALS, {"PYTHONPATH": str(SCRIPTS)}, request.param)
    ) as started:
        yield started


def test_an_answer_larger_than_the_pipe(worker):
    sent = np.arange(1 << 20, dtype="int64")
    reply = worker.ask({}, {3: (sent, "int64")}, 60)
    assert reply.done
    assert np.array_equal(reply.arrays[3][0], sent)


def test_each_failure_costs_one_answer(worker):
    raised, refused = worker.ask({"raise": "no"}, None, 60), worker.ask({"refuse": "no"}, None, 60)
    assert [(r.error, r.refused) for r in (raised, refused)] == [("OSError: no", False), ("no", True)]
    died = worker.ask({"die": True}, None, 60)
    assert (died.done, died.timed_out, died.death) == (False, False, "killed by SIGKILL")
    assert worker.ask({"hang": True}, None, 0.2).timed_out
    assert worker.ask({}, None, 60).done


@pytest.mark.parametrize("worker", [False], indirect=True)
def test_only_a_fault_of_the_card_ends_the_process(worker):
    requests = {"raise": "(InvalidArgument) no"}, {"raise": CUDA_FAULT}, {}
    first, second, third = (worker.ask(request, None, 60).fields["pid"] for request in requests)
    assert first == second != third


def test_trials_run_on_the_scripts_card_and_share_a_process_while_the_variables_stay(fake_agent):
    fake = fake_agent / "workers" / "trial.py"
    fake.write_text(fake.read_text().replace("(answers, forks)", "(answers, forks=False)"))
    with TrialWorker(Interpreter(sys.executable, {"CUDA_VISIBLE_DEVICES": "5"})) as worker:
        changes = [{}, {"FLAGS_use_cinn": "0"}, {"FLAGS_other": "1"}]  # the second is so already
        seen = [worker.ask("any", {}, {"PYTHONPATH": str(SCRIPTS)} | env).fields for env in changes]
    assert seen[0]["card"] == "5"
    assert seen[0]["pid"] == seen[1]["pid"] != seen[2]["pid"]


def test_an_interpreter_without_paddle():
    with pytest.raises(NoPaddle, match="cannot import Paddle 3"):
        Worker(shutil.which("false"), Entry.REPLAY, {}).start()


def test_a_run_of_a_missing_card_is_replayed_on_the_cpu():
    base, other = (open_run(TESTS / "data" / "format-1" / name) for name in ("base", "onednn"))
    base.info.device = "gpu:99"
    result = compare_runs(base, other, Tolerance(), sys.executable)
    assert result.findings[0].confirmed
    assert "replay ran on the CPU, because this Paddle cannot use gpu:99" in result.notices


@pytest.mark.parametrize(
    ("error", "line", "word"),
    [
        (
            "ValueError: In user code:\n  File 'a'\n    f(x)\n\n  InvalidArgumentError: Too wide.\n [Hint]",
            "InvalidArgumentError: Too wide.",
            "InvalidArgumentError:",
        ),
        (f"OSError: {CUDA_FAULT}\n  [Hint: see]", f"OSError: {CUDA_FAULT}", "(External)"),
        ("AssertionError: \nthe reason", "AssertionError: the reason", "AssertionError:"),
        ("", "", ""),
    ],
)
def test_the_line_that_says_what_happened(error, line, word):
    assert (error_line(error), error_class(error)) == (line, word)
