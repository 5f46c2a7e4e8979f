"""Advice, ``bisect`` and ``reduce``, on Paddle's real Python path for CINN with the fake behind it."""

import re
import shutil
import sys

import pytest
from fake_build import SCRIPTS, fake_cinn
from support import TESTS, cinnbisect, line_of, report, run

SCRIPT = TESTS / "search" / "scripts" / "gated.py"
UNCLEARED = {"kind": "uncleared", "holding": ["exp"]}
slow = pytest.mark.slow


def job(*words, env, status=1, cwd=None):
    done = cinnbisect(*words, env=env, cwd=cwd)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A kernel adds to memory that it never cleared, which in a new worker is zero unless it is filled."""
    out = tmp_path_factory.mktemp("结果 a") / "out"
    return out, job("run", SCRIPT, "--out", out, env=fake_cinn(UNCLEARED))


def test_run_prints_the_smallest_denial_once_it_has_tried_it(found):
    out, printed = found
    assert "avoid    FLAGS_deny_cinn_ops='exp' (tried: the runs then match)" in printed
    assert f"Next: cinnbisect bisect '{out}'" in printed


def test_diff_marks_its_advice_as_untried(found, tmp_path):
    job("diff", found[0] / "base", found[0] / "cinn", "--out", tmp_path, env={})
    names, mark = report(tmp_path)["findings"][0]["workaround"].split()
    assert (mark, "exp" in names, "broadcast" in names, "reduce_sum" in names) == (
        "(untried)",
        True,
        False,
        False,
    )


@pytest.mark.slow
def test_bisect_starts_from_the_result_wherever_it_is_called(found, tmp_path):
    job("bisect", found[0], "--out", "search", env=fake_cinn(UNCLEARED), cwd=tmp_path)
    result = report(tmp_path / "search")
    details = result["details"]["bisect"]
    assert (result["stage"], details["part"], details["op_types"]) == (
        "compiler",
        "generated kernels",
        ["exp"],
    )
    assert [trial["way"] for trial in details["trials"]].count("script") == 1
    assert not (tmp_path / "search" / "base").exists()


@slow
def test_bisect_keeps_a_fault_that_does_not_come_back_and_claims_no_cure(found, tmp_path):
    printed = job("bisect", found[0], "--out", tmp_path, env=fake_cinn())
    details = report(tmp_path)["details"]["bisect"]
    assert (details["flaky"], details["op_types"], "did not come back" in printed) == (True, [], True)


def test_the_script_that_a_copied_result_names_is_not_run(found, tmp_path):
    copy, log = shutil.copytree(found[0], tmp_path / "copy"), tmp_path / "log"
    printed = job("bisect", copy, "--out", tmp_path / "search", env=fake_cinn(FAKE_CINN_LOG=log))
    assert ("only the recorded program was searched" in printed, log.exists()) == (True, False)


def test_a_result_takes_no_option_that_would_change_it(found, command):
    assert "is a result, which fixes" in command("bisect", found[0], "--rtol", "0", status=2)


def test_reduce_starts_from_the_kernels_body_and_fills_fresh_memory(found):
    """The fault needs the slice that CINN made of a merged matmul, which the user's ops do not hold."""
    env = fake_cinn(UNCLEARED | {"holding": ["exp", "slice"]})
    printed = job("reduce", found[0], env=env, status=0)
    assert "2, in Python: slice → exp" in printed
    assert run(sys.executable, found[0] / "repro" / "repro.py", env=fake_cinn()).returncode == 0


@slow
def test_a_crash_gives_cinns_error_its_group_the_users_line_and_a_denial_that_cures(tmp_path):
    """Denying ``exp``, the likeliest type, ends the crash but makes the kernel wrong, so it is no cure."""
    crash = {"kind": "error", "holding": ["exp", "tanh"]}
    env = fake_cinn(crash, {"kind": "scale", "holding": ["tanh"], "lacking": ["exp"]})
    printed = job("bisect", SCRIPT, "--profile", "cinn", "--out", tmp_path, env=env)
    result = report(tmp_path)
    assert result["reason"].startswith("(InvalidArgument) The fake cannot lower this group")
    assert {"pd_op.exp", "pd_op.tanh"} < set(result["other"]["failed_group"])
    assert line_of(SCRIPT, "paddle.exp") in [
        source["line"] for source in result["other"]["failed_group_sources"]
    ]
    assert "avoid    FLAGS_deny_cinn_ops='tanh' (tried: the runs then match)" in printed


@slow
@pytest.mark.parametrize(("dump", "part"), [("fatal", "dump"), ("uncheckable", "accuracy check")])
def test_a_crash_that_only_the_tools_questions_cause_is_none(tmp_path, dump, part):
    printed = job("run", SCRIPT, "--out", tmp_path, env=fake_cinn(FAKE_CINN_DUMP=dump), status=0)
    assert f"without its {part}, on which CINN fails" in printed
    assert any(group["members"] for group in report(tmp_path)["groups"]) == (part != "dump")


@slow
def test_a_flaky_kernel_gets_the_denial_that_holds_for_enough_calls(tmp_path):
    """Denying ``exp``, the likeliest type, leaves the fault, and four calls of five are right anyway."""
    job("run", SCRIPT, "--out", tmp_path, env=fake_cinn({"kind": "scale", "holding": ["tanh"], "every": 5}))
    (finding,) = report(tmp_path)["findings"]
    pattern = r"FLAGS_deny_cinn_ops='tanh' \(tried: the runs then match, in (\d+) repeats of the call\)"
    assert (finding["cured"], int(re.fullmatch(pattern, finding["workaround"])[1]) > 15) == (True, True)


@slow
def test_a_segfault_inside_a_kernel_gets_a_denial_that_cures(tmp_path):
    printed = job("run", SCRIPT, "--out", tmp_path, env=fake_cinn({"kind": "segfault", "holding": ["tanh"]}))
    assert re.search(r"\n  function fn_\w*tanh", printed)
    assert "FLAGS_deny_cinn_ops='tanh' (tried: the runs then match)" in printed


TRAINING = """\
import paddle
x = paddle.randn([4, 8])
x.stop_gradient = False
def f(x):
    return paddle.sin(x * 2)
paddle.jit.to_static(f, full_graph=True)(x).sum().backward()
"""


@slow
def test_a_segfault_in_the_first_backward_kernel_is_not_laid_on_the_first_forward_one(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    env = fake_cinn({"kind": "segfault", "phase": "backward"})
    job("run", tmp_path / "train.py", "--profile", "cinn", "--out", tmp_path / "out", env=env)
    (function,) = report(tmp_path / "out")["other"]["failed_functions"]
    assert "cos" in function


@slow
def test_an_overrun_is_not_blamed_on_the_kernel_that_meets_it_and_still_gets_a_denial(tmp_path):
    script, out = tmp_path / "two_kernels.py", tmp_path / "out"
    script.write_text(
        SCRIPT.read_text().replace("    return mixed -", "    mixed = gate(mixed)\n    return mixed -")
    )
    printed = job("run", script, "--out", out, env=fake_cinn({"kind": "overrun", "holding": ["tanh"]}))
    assert (report(out)["other"]["failed_kernel"], "found the heap damaged" in printed) == ("", True)
    assert "FLAGS_deny_cinn_ops='tanh' (tried: the runs then match)" in printed


@slow
def test_a_wrong_merge_of_matmuls_is_traced_to_the_rewrites_and_their_flag(tmp_path):
    env = fake_cinn({"kind": "swap"})
    job("bisect", SCRIPT, "--out", tmp_path, env=env)
    details = report(tmp_path)["details"]["bisect"]
    assert details["part"] == "graph rewrites"
    assert details["avoid"].startswith(
        "FLAGS_enable_fuse_parallel_matmul_pass='0' (tried: the runs then match"
    )
    assert job("reduce", tmp_path, env=env, status=0).splitlines()[2].count("matmul") == 2


@slow
def test_a_crash_is_reduced_from_its_groups_lines_and_keeps_cinns_error(tmp_path):
    env = fake_cinn({"kind": "error", "holding": ["exp", "multiply"]})
    job("run", SCRIPT, "--out", tmp_path, env=env)
    printed = job("reduce", tmp_path, env=env, status=0)
    assert ("exp → multiply" in printed, "logs: (InvalidArgument) The fake cannot" in printed) == (True, True)


@slow
def test_a_lost_write_in_place_is_reduced_to_a_script_that_reads_the_written_input(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def drop(program):\n"
        "    for op in program.global_block().ops:\n"
        "        if op.name() == 'pd_op.assign_out_' and op.result(0).use_empty():\n"
        "            program.global_block().remove_op(op)\n"
    )
    (tmp_path / "mine.yaml").write_text("compiler: mine.py:drop\n")
    profile = "--profile", tmp_path / "mine.yaml"
    job("run", SCRIPTS / "running_average.py", *profile, "--out", tmp_path / "out", env={})
    assert "1, in Python: assign_out_" in job("reduce", tmp_path / "out", *profile, env={}, status=0)
