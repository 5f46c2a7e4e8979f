"""`reduce` on faults of to_static itself, on real Paddle."""

import ast
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
from support import ACCURACY, TESTS, cinnbisect, line_of, report, run

SCRIPTS = Path(__file__).parent / "scripts"
SCATTER = TESTS / "data/reports/view_scatter_labels"
FAULTS = TESTS / "analysis/eager/scripts/faults.py"
slow = pytest.mark.slow


def run_static(script, out, *options):
    return cinnbisect("run", script, "--profile", "static", "--out", out, *options)


def reduced(out, *options):
    done = cinnbisect("reduce", out, *options)
    assert done.returncode == 0, done.stderr
    return (out / "repro/repro.py").read_text()


def body_of(text, name="model"):
    (function,) = [node for node in ast.walk(ast.parse(text)) if getattr(node, "name", "") == name]
    return [line for node in function.body for line in ast.unparse(node).splitlines()]


@pytest.mark.parametrize(
    ("case", "needed", "lines"),
    [
        pytest.param("inplace_statement_lost", ["h.clip_(-0.5, 0.5)"], 3, id="in place"),
        # Unused draws, or a write to an argument, would give smaller scripts that fail for other reasons.
        pytest.param("cse_random_ops", ["first = ", "second = ", "first + second"], 4, id="CSE", marks=slow),
        pytest.param("branch_setitem_grad", [".clone()", "g[0] = 1.0"], 3, id="branch", marks=slow),
    ],
)
def test_a_reproducer_meets_what_the_scorer_demands(tmp_path, case, needed, lines):
    spec = importlib.util.spec_from_file_location("score", ACCURACY / "score.py")
    score = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(score)
    score.reduce(ACCURACY / "cases" / case, tmp_path)  # raises Miss
    body = body_of((tmp_path / "elsewhere/repro.py").read_text())
    assert len(body) <= lines
    assert [part for part in needed if part not in "\n".join(body)] == []
    issue = (tmp_path / "elsewhere/report.md").read_text()
    assert "- Source: `model.py:2" in issue
    assert {path.name for path in (tmp_path / "elsewhere").glob("*.*")} == {
        "repro.py",
        "report.md",
        "test_to_static.py",
    }
    assert f"- Python {sys.version.split()[0]}, on Linux" in issue


@pytest.fixture(scope="module")
def scatter(tmp_path_factory):
    out = tmp_path_factory.mktemp("scatter") / "out"
    return out, run_static(SCATTER / "model.py", out)


def test_a_crash_shows_the_users_line_and_all_of_the_advice(scatter):
    out, done = scatter
    truth = json.loads((SCATTER / "truth.json").read_text())
    assert report(out)["verdict"] == truth["expect"]
    assert [report(out)["other"]["error_source"]["line"]] == truth["lines"]
    assert "model.py:16   flat.scatter_(where, noise)" in done.stdout
    assert "call paddle.assign() before inplace input" in report(out)["reason"]
    assert f"cinnbisect reduce {out}" in done.stdout


def test_code_in_a_copied_run_is_not_run_unasked(scatter, tmp_path):
    done = cinnbisect("reduce", shutil.copytree(scatter[0], tmp_path / "out"))
    assert (done.returncode, "add --trust" in done.stderr) == (2, True)


@slow
def test_a_crash_is_reduced(scatter, tmp_path):
    out = shutil.copytree(scatter[0], tmp_path / "out")
    assert body_of(reduced(out, "--trust"))[-2:] == [
        "flat = queries.flatten()",
        "flat.scatter_(where, noise)",
    ]
    done = run(sys.executable, out / "repro/repro.py")
    assert (done.returncode, "is a viewed Tensor" in done.stdout) == (1, True)


@slow
def test_so_is_a_death_by_signal(tmp_path):
    run_static(SCRIPTS / "dying.py", tmp_path)
    assert "tanh" not in reduced(tmp_path)
    assert "It is killed by SIGSEGV under to_static." in (tmp_path / "repro/report.md").read_text()


@slow
def test_a_fault_deep_in_a_package_is_taken_out_of_it(tmp_path):
    done = run_static(SCRIPTS / "train_zoo.py", tmp_path)
    assert f"zoo/modeling.py:{line_of(SCRIPTS / 'zoo/modeling.py', 'h.clip_')}" in done.stdout
    assert "NotImplementedError" not in (tmp_path / "base/processes/rank-0.0/function-0.json").read_text()
    text = reduced(tmp_path)
    assert (len(body_of(text)), "class " in text) == (3, False)
    assert "- Layer: `blocks.0`" in (tmp_path / "repro/report.md").read_text()


@slow
def test_what_the_script_changes_between_two_calls_is_kept(tmp_path):
    run_static(SCRIPTS / "changed_attribute.py", tmp_path)
    assert [line.partition("(")[0] for line in body_of(reduced(tmp_path), "calls")][-3:] == [
        "yield compiled",
        "net.gain = 3.0",
        "yield compiled",
    ]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    out = tmp_path_factory.mktemp("faulty") / "out"
    run_static(FAULTS, out, "--steps", "0-40")
    return out, report(out)


@slow
@pytest.mark.parametrize("number", range(12))
def test_each_kind_of_fault_is_reduced(faulty, number):
    out, found = faulty
    finding = found["findings"][number]
    (out / "report.json").write_text(json.dumps(found | {"findings": [finding]}))
    text = reduced(out, "--force")
    assert len(text.splitlines()) <= 120
    starts = [source["text"].partition("  #")[0].partition("(")[0] for source in finding["sources"]]
    assert any(start in text for start in starts)
