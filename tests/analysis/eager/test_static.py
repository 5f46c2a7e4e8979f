"""The `static` profile against `eager`, on real Paddle."""

import re
import sys
from pathlib import Path

import pytest
from support import ACCURACY, cinnbisect, line_of, report, run

from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.comparison import Tolerance
from cinnbisect.pipeline.diff import compare_directories, compare_runs

SCRIPTS = Path(__file__).parent / "scripts"
GUILTY = {
    found[1]: (number, found[2])
    for number, line in enumerate((SCRIPTS / "faults.py").read_text().splitlines(), 1)
    if (found := re.search(r"# ([\w ]+), (forward|backward)$", line))
}
# The static run shows nothing of these lines, so a neighbour is named with them.
WITH_A_NEIGHBOUR = ("type", "lost gradient", "loop")


def run_static(script, out, *options, env=None):
    done = cinnbisect("run", script, "--profile", "static", "--out", out, *options, env=env)
    return done, report(out)


def results(text):
    return [line for line in text.splitlines() if line.startswith("result")]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    out = tmp_path_factory.mktemp("healthy") / "out"
    run_static(SCRIPTS / "healthy.py", out, "--steps", "0-40")
    return out


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    out = tmp_path_factory.mktemp("faulty") / "out"
    run_static(SCRIPTS / "faults.py", out, "--steps", "0-40")
    return out


def test_healthy_functions_match_with_their_gradients(healthy):
    found = report(healthy)
    assert (found["verdict"], found["findings"], found["coverage"]["unchecked"]) == ("match", [], [])
    both_ways = {group["program"] for group in found["groups"] if group["phase"] == "backward"}
    assert both_ways == {
        "Block.forward",
        "twice",
        "dynamic",
        "outer",
        "Sequential.forward",
        "small",
        "passing",
    }
    assert "loop" in {group["program"] for group in found["groups"]}


@pytest.mark.parametrize(
    ("name", "setup"), [("base", "paddle.jit.enable_to_static(False)"), ("static", "pass")]
)
def test_recording_changes_no_loss_or_gradient(healthy, name, setup):
    code = f"import paddle, runpy; {setup}; runpy.run_path({str(SCRIPTS / 'healthy.py')!r})"
    plain = results(run(sys.executable, "-c", code).stdout)
    assert len(plain) == 12
    assert results((healthy / name / "log.txt").read_text()) == plain


@pytest.mark.parametrize("fault", GUILTY)
def test_a_fault_is_named_at_its_line(faulty, fault):
    line, phase = GUILTY[fault]
    (finding,) = [f for f in report(faulty)["findings"] if line in [s["line"] for s in f["sources"]]]
    assert finding["phase"] == phase
    assert len(finding["sources"]) == (2 if fault in WITH_A_NEIGHBOUR else 1)


def test_nothing_else_is_blamed(faulty):
    assert len(report(faulty)["findings"]) == len(GUILTY) == 12


def test_groups_point_at_the_stored_tensors(healthy):
    eager, static = open_run(healthy / "base"), open_run(healthy / "static")
    pairs = [
        (
            eager.calls[check.base_call].tensors.get(pair.base_value),
            static.calls[check.call].tensors.get(pair.value),
        )
        for group in compare_runs(eager, static, Tolerance(), None).groups
        for check in group.checks
        for pair in group.outputs
        if group.phase == "forward" and not group.ops[0].startswith("number")
    ]
    assert len(pairs) > 50
    for ours, theirs in pairs:
        assert ours.array().astype(float) == pytest.approx(theirs.array().astype(float), rel=1e-3, abs=1e-4)


def test_saved_runs_are_compared_without_paddle(faulty):
    code = (
        "import sys; sys.modules['paddle'] = None; from cinnbisect.cli.main import main;"
        f"sys.argv[1:] = {['diff', str(faulty / 'base'), str(faulty / 'static')]!r}; sys.exit(main())"
    )
    done = run(sys.executable, "-c", code, cwd=faulty.parent)
    assert done.returncode == 1, done.stderr
    assert f"faults.py:{GUILTY['frozen counter'][0]}" in done.stdout


def test_a_static_run_also_serves_as_a_base(healthy):
    static = open_run(healthy / "static")
    result = compare_runs(static, static, Tolerance(), None)
    assert result.verdict == "match"
    for group in result.groups:
        assert {static.calls[check.call].program.name for check in group.checks} == {group.program}
        assert all("." in name or name == "block arguments" for name in group.kernels)


@pytest.mark.parametrize(
    ("base", "other", "reason"),
    [("static", "base", "the other way round"), ("base", "base", "nothing was compiled")],
)
def test_runs_that_say_nothing_of_to_static(healthy, base, other, reason):
    result = compare_directories(healthy / base, healthy / other, Tolerance(), None)
    assert result.verdict == "inconclusive"
    assert reason in result.reason


def test_a_run_without_function_records_is_no_match(healthy):
    static = open_run(healthy / "static")
    static.calls = [call for call in static.calls if not call.program.key.startswith("function:")]
    result = compare_runs(open_run(healthy / "base"), static, Tolerance(), None)
    assert result.verdict == "inconclusive"
    assert "base: eager" in result.reason


def test_drift_raises_no_alarm(tmp_path):
    done, found = run_static(SCRIPTS / "drifting.py", tmp_path / "out", "--steps", "0-4")
    eager, static = (
        results((tmp_path / "out" / name / "log.txt").read_text()) for name in ("base", "static")
    )
    assert eager != static
    assert (done.returncode, found["verdict"]) == (0, "match")


def test_drift_hides_no_fault_of_a_later_step(tmp_path):
    script = SCRIPTS / "drifting.py"
    for profile in ("eager", "static"):
        cinnbisect("record", script, "--profile", profile, "--out", tmp_path / profile, "--", "--fault")
    (finding,) = compare_directories(tmp_path / "eager", tmp_path / "static", Tolerance(), None).findings
    assert (finding.step, [source.line for source in finding.sources]) == (1, [line_of(script, "self.gain")])


def test_reordered_draws_are_not_blamed(tmp_path):
    one_thread = {"FLAGS_new_executor_serial_run": "1"}
    done, found = run_static(SCRIPTS / "reordered.py", tmp_path / "out", env=one_thread)
    assert (done.returncode, found["findings"]) == (125, [])
    assert "set FLAGS_new_executor_sequential_run=1" in found["reason"]


def test_the_suggested_flag_keeps_draws_in_order(tmp_path):
    env = {"FLAGS_new_executor_sequential_run": "1"}
    assert run_static(SCRIPTS / "two_branches.py", tmp_path / "out", env=env)[0].returncode == 0


def test_an_executor_script_has_no_eager_form(tmp_path):
    done, found = run_static(SCRIPTS / "executor.py", tmp_path / "out")
    assert done.returncode == 125
    assert "Executor has no eager form" in found["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "convnet", "llama"])
def test_models_match(tmp_path, model):
    done, found = run_static(ACCURACY / f"standin/models/{model}.py", tmp_path / "out")
    assert (done.returncode, found["steps"], found["coverage"]["unchecked"]) == (0, [0, 1, 2], [])
