"""The `static` profile against `eager`, on real Paddle."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import ACCURACY, ROOT, TESTS, cinnbisect, line_of, report, run

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.run_dir import open_run
from cinnbisect.pipeline.diff import compare_directories, compare_runs

SCRIPTS = Path(__file__).parent / "scripts"
FAULTS = TESTS / "data" / "faults"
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
    assert result.groups and not result.findings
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


def test_a_run_that_was_not_watched_is_no_match(healthy):
    static = open_run(healthy / "static")
    static.eager_watches.clear()
    result = compare_runs(open_run(healthy / "base"), static, Tolerance(), None)
    assert result.verdict == "inconclusive"
    assert "base: eager" in result.reason


def test_the_eager_call_leaves_no_trace_and_raises_no_alarm(tmp_path):
    script = SCRIPTS / "side_effects.py"
    cinnbisect("record", script, "--profile", "static", "--steps", "0", "--watch", "all", "--out", tmp_path)
    plain, recorded = results(run(sys.executable, script).stdout), open_run(tmp_path)
    assert len(plain) == 15
    assert results((tmp_path / "log.txt").read_text()) == plain
    (watch,) = recorded.eager_watches
    assert (recorded.eager_symptoms, watch.unwatched, watch.calls, watch.watched) == ([], {}, 56, 56)


def lines(finding):
    return [source["line"] for source in finding["sources"]]


def run_case(name, out, *options):
    """Run a case of data/faults, and hold the answer against its truth.json."""
    truth = json.loads((FAULTS / name / "truth.json").read_text())
    cinnbisect("run", FAULTS / name / "model.py", "--profile", truth["profile"], "--out", out, *options)
    found = report(out)
    assert (found["verdict"], found["stage"]) == (truth["expect"], truth.get("stage"))
    (finding,) = found["findings"]
    assert (finding["phase"], finding["step"]) == (truth["phase"], truth.get("step", 0))
    assert lines(finding)[:1] == truth["lines"]
    return found, finding


def test_a_call_without_gradients_is_put_down_to_the_call_under_no_grad(tmp_path):
    found, finding = run_case("no_grad_first", tmp_path)
    assert lines(finding) == [36, 37]
    assert "no gradient: it reuses the program that the call at model.py:37 built" in finding["note"]
    assert len(found["symptom"]["wrong"]) == 12


@pytest.mark.slow
def test_a_fault_after_the_recorded_steps_is_named_at_its_line(tmp_path):
    run_case("warm_up_late", tmp_path)


@pytest.mark.slow
def test_a_late_fault_of_sot_in_an_older_paddle(tmp_path):
    python = ROOT / ".venv-paddle-3.1.1" / "bin" / "python"
    if not python.exists():
        pytest.skip("run `make test-versions`")
    run_case("window_ceil_late", tmp_path, "--python", python)


@pytest.mark.slow
def test_a_nan_is_shown_with_its_op_and_its_side(tmp_path):
    _, finding = run_case("silu_eager_nan", tmp_path, "--", "prim")
    assert finding["ops"] == ["pd_op.silu"]
    assert finding["output"]["base_nan"] > 0 == finding["output"].get("other_nan", 0)
    assert "eager mode gives NaN here" in finding["note"]


@pytest.mark.slow
def test_a_red_unit_test_is_a_mismatch_and_no_crash(tmp_path):
    _, found = run_static(FAULTS / "red_unittest" / "model.py", tmp_path)
    (finding,) = found["findings"]
    assert (found["verdict"], lines(finding)) == ("mismatch", [16])


@pytest.mark.slow
def test_code_that_trips_over_the_wrapper_crashes_only_under_to_static(tmp_path):
    _, found = run_static(FAULTS / "recompute_static" / "model.py", tmp_path)
    assert (found["verdict"], found["stage"], found["other"]["error_source"]["line"]) == (
        "crash",
        "static",
        37,
    )


@pytest.mark.slow
def test_drift_neither_raises_an_alarm_nor_hides_the_line(tmp_path):
    script = SCRIPTS / "drifting.py"
    _, found = run_static(script, tmp_path, "--steps", "0-4")
    eager, static = (results((tmp_path / name / "log.txt").read_text()) for name in ("base", "static"))
    assert eager[:4] != static[:4]
    (finding,) = found["findings"]
    assert (finding["step"], lines(finding)) == (4, [line_of(script, "self.gain")])


def test_an_executor_script_has_no_eager_form(tmp_path):
    done, found = run_static(SCRIPTS / "executor.py", tmp_path / "out")
    assert done.returncode == 125
    assert "Executor has no eager form" in found["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "convnet", "llama"])
def test_models_match(tmp_path, model):
    done, found = run_static(ACCURACY / f"standin/models/{model}.py", tmp_path / "out")
    assert (done.returncode, found["steps"], found["coverage"]["unchecked"]) == (0, [0, 1, 2], [])
