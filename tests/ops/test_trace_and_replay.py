"""Real Paddle, in real subprocesses."""

import csv
import json
import shlex
import shutil
import sys

import pytest
from support import SAMPLES, TESTS, cinnbisect, line_of, report, run

from cinnbisect.agent.common.sealed import write_sealed
from cinnbisect.formats.api_trace import read_trace

SCRIPTS = TESTS / "ops" / "scripts"
TRANSFORMER = SCRIPTS / "transformer.py"
GELU = "paddle.nn.functional.gelu*0"


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def states(replay):
    rows = [row for row in table(replay.parent / "calls.csv") if row["dtype"] == replay.name]
    return {row["call"]: row["state"] for row in rows if row["direction"] == "forward"}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("算子 ops")
    traced = cinnbisect("ops", "trace", TRANSFORMER, "--steps", "1", "--out", work / "trace")
    assert traced.returncode == 0, traced.stdout
    dtypes = "float64,FP32,bf16"
    replayed = cinnbisect(
        "ops", "replay", work / "trace", "--dtype", dtypes, "--repeat", "2", "--out", work / "replay"
    )
    assert replayed.returncode == 0, replayed.stderr
    return work


def test_a_trace_holds_the_chosen_step_without_duplicates(work):
    ((name, part),) = read_trace(work / "trace").parts.items()
    calls = {call.name: call for call in part.calls}
    assert name == "rank0_step1"
    assert {GELU, "paddle.Tensor.__setitem__*0", "paddle.nn.functional.cross_entropy*0"} <= set(calls)
    linears = [call for call in part.calls if call.api.endswith(".linear")]
    assert sum(call.count for call in linears) == 6 > len(linears)
    assert calls[GELU].gradients[0].shape == (4, 6, 32)
    assert calls["paddle.nn.functional.cross_entropy*0"].source.line == line_of(TRANSFORMER, "cross_entropy")
    assert (work / "trace" / "log.txt").read_text().count("loss") == 2  # the third step never ran


def test_a_transformer_layer_agrees_with_float64(work, tmp_path):
    done = cinnbisect("diff", work / "replay/float64", work / "replay/float32", "--out", tmp_path)
    coverage = report(tmp_path)["coverage"]
    assert done.returncode == 0, done.stdout
    assert coverage["checked"] == coverage["groups"] > 40
    gelu = next(row for row in table(tmp_path / "summary.csv") if row["call"] == GELU)
    assert (gelu["forward"], gelu["backward"], gelu["forward_memory_ratio"]) == ("pass", "pass", "0.5")
    assert float(gelu["backward_time_ratio"]) > 0
    detail = next(row for row in table(tmp_path / "details.csv") if row["call"] == GELU)
    assert (detail["base_type"], detail["other_type"]) == ("float64[4,6,32]", "float32[4,6,32]")
    assert 0 < float(detail["max_abs_error"]) < 1e-5


def test_a_missing_kernel_is_unchecked_and_the_rest_go_on(work, tmp_path):
    found = states(work / "replay/bfloat16")
    assert (found["paddle.matmul*0"], found["paddle.Tensor.__getitem__*0"]) == ("no kernel", "ran")
    done = cinnbisect("diff", work / "replay/float64", work / "replay/bfloat16", "--out", tmp_path)
    assert done.returncode == 125 and "--op" in done.stdout
    assert any(
        "no matmul for bfloat16" in entry["reason"] for entry in report(tmp_path)["coverage"]["unchecked"]
    )


def test_planted_faults_are_each_reported(work, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, str(SCRIPTS / "faulty_paddle.py")])} "$@"\n'
    )
    python.chmod(0o755)
    options = "--dtype", "float32", "--python", python, "--timeout", "10", "--repeat", "0"
    cinnbisect("ops", "replay", work / "trace", *options, "--out", tmp_path / "faulty")
    assert {name: state for name, state in states(tmp_path / "faulty/float32").items() if state != "ran"} == {
        "paddle.nn.functional.embedding*0": "crashed",
        "paddle.nn.functional.softmax*0": "not cast",
        "paddle.nn.functional.cross_entropy*0": "crashed",
    }
    for sides in (["float64"], ["float32", "--reference", work / "replay/float64"]):
        out = tmp_path / sides[0]
        done = cinnbisect("diff", work / "replay" / sides[0], tmp_path / "faulty", *sides[1:], "--out", out)
        crash, wrong, hang = report(out)["findings"]
        assert done.returncode == 1
        assert "SIGSEGV" in crash["note"] and "still running" in hang["note"]
        assert (wrong["kernels"], wrong["phase"]) == ([GELU], "forward")
        assert "1 of 768 elements off; worst at [0,0,3]" in wrong["note"]


def test_an_unstable_formula_does_not_excuse_its_own_gradient(tmp_path):
    """Paddle's group norm takes its variance as E[x²] - E[x]², so it is noisy in float64 too."""
    cinnbisect("ops", "trace", TESTS / "data/faults/group_norm_offset/model.py", "--out", tmp_path / "t")
    options = "--dtype", "float64,float32", "--repeat", "0"
    cinnbisect("ops", "replay", tmp_path / "t", *options, "--out", tmp_path / "r")
    done = cinnbisect("diff", tmp_path / "r/float64", tmp_path / "r/float32", "--out", tmp_path / "out")
    found = [(f["ops"], f["phase"], f["sources"][0]["line"]) for f in report(tmp_path / "out")["findings"]]
    assert done.returncode == 1
    assert found == [(["paddle._C_ops.group_norm"], phase, 13) for phase in ("forward", "backward")]


def test_a_damaged_result_never_passes(work, tmp_path):
    copy = shutil.copytree(work / "replay/float32", tmp_path / "copy")
    victim = max((copy / "tensors").iterdir(), key=lambda path: path.stat().st_size)
    victim.write_bytes(victim.read_bytes()[::-1])
    done = cinnbisect("diff", work / "replay/float64", copy, "--out", tmp_path / "out")
    assert done.returncode == 2 and "checksum" in done.stderr


@pytest.mark.slow
def test_a_tracer_leaves_results_alone_and_its_calls_agree_with_float64(tmp_path):
    done = run(sys.executable, SCRIPTS / "many_apis.py", tmp_path / "trace", env={"PADDLE_TRAINER_ID": "3"})
    assert done.returncode == 0, done.stderr
    assert "holds an earlier trace" in done.stdout
    ((name, part),) = read_trace(tmp_path / "trace").parts.items()
    calls = {call.name: call for call in part.calls}
    odd = calls["paddle.tanh*0"].inputs[0]
    assert (name, odd.nan, odd.inf, odd.min, odd.max, odd.mean, odd.std) == ("rank3_step1", 1, 1, -2, 4, 1, 3)
    assert "paddle.sinh*0" not in calls  # another thread's
    options = "--dtype", "float64,float32", "--repeat", "0"
    for extra in ((), ("--statistics",)):
        cinnbisect(
            "ops", "replay", tmp_path / "trace", *options, *extra, "--out", tmp_path / "replay", "--force"
        )
        assert {n: s for n, s in states(tmp_path / "replay/float32").items() if s != "ran"} == {}
        sides = tmp_path / "replay/float64", tmp_path / "replay/float32"
        done = cinnbisect("diff", *sides, "--out", tmp_path / "out", "--force")
        assert done.returncode == 0, done.stdout
        rows = {row["call"]: row for row in table(tmp_path / "out/summary.csv")}
        assert rows["paddle.Tensor.add_*0"]["backward"] == rows["paddle.fft.fft*0"]["backward"] == "pass"
        if not extra:  # the columns' sums of centred values are rounding alone
            assert "rounding to float32" in rows["paddle.Tensor.sum*0"]["message"]
            assert rows["paddle.nn.functional.softmax*0"]["backward"] == "warning"  # it is saturated


def test_a_config_chooses_the_apis_and_statistics_hold_no_data(tmp_path):
    config = tmp_path / "trace.yaml"
    config.write_text(
        "target_op: [paddle.nn.functional.*, paddle.matmul, paddle.save]\nignored_op: ['*.dropout']\n"
        "dump_mode: random\ndump_unique: false\ntarget_step: [0, 2]\nAsync_dump: true\n"
    )
    done = cinnbisect("ops", "trace", TRANSFORMER, "--config", config, "--out", tmp_path / "trace")
    parts = read_trace(tmp_path / "trace").parts
    assert done.returncode == 0 and "such as paddle.save" in done.stdout
    assert list(parts) == ["rank0_step0", "rank0_step2"]
    names = [call.api.split(".")[-1] for call in parts["rank0_step2"].calls]
    assert set(names) == {"embedding", "linear", "matmul", "softmax", "gelu", "cross_entropy"}
    assert names.count("linear") == 6
    assert not any((tmp_path / "trace/tensors").iterdir())
    cinnbisect("ops", "replay", tmp_path / "trace", "--op", "gelu", "--out", tmp_path / "replay")
    assert states(tmp_path / "replay/recorded") == {f"rank0_step{step}/{GELU}": "ran" for step in (0, 2)}


def test_a_script_that_fails_keeps_the_call_that_failed(tmp_path):
    script = tmp_path / "fails.py"
    script.write_text("import paddle\npaddle.matmul(paddle.ones([2, 3]), paddle.ones([4, 5]))\n")
    done = cinnbisect("ops", "trace", script, "--out", tmp_path / "trace")
    assert done.returncode == 125 and "The script failed" in done.stdout
    assert [call.name for call in read_trace(tmp_path / "trace").parts["rank0_step0"].calls] == [
        "paddle.matmul*0"
    ]


def test_only_computing_apis_are_replayed(tmp_path):
    trace, target = tmp_path / "trace", tmp_path / "written"
    trace.mkdir()
    (trace / "trace.json").write_text(json.dumps({"cinnbisect_trace": 1}))
    apis = (
        "paddle.save",
        "paddle._C_ops.read_file",
        "paddle.Tensor.apply",
        "paddle.tensor.math.paddle.save",
        "open",
    )
    arguments = {
        "args": [{"kind": "tensor", "index": 0}, str(target)],
        "inputs": [{"dtype": "float32", "shape": [2]}],
    }
    calls = [{"api": api, "name": f"{api}*0", **arguments} for api in apis]
    write_sealed(trace / "rank0_step0.json", {"rank": 0, "step": 0, "calls": calls})
    done = cinnbisect("ops", "replay", trace, "--out", tmp_path / "out")
    assert done.returncode == 125 and not target.exists()
    assert list(states(tmp_path / "out/recorded").values()) == ["skipped"] * len(apis)


def test_replaying_paddleapexs_trace_gives_paddleapexs_results(tmp_path):
    cinnbisect("ops", "replay", SAMPLES / "apex/trace_real", "--repeat", "0", "--out", tmp_path / "ours")
    done = cinnbisect("diff", SAMPLES / "apex/replay", tmp_path / "ours", "--out", tmp_path / "out")
    assert done.returncode == 125
    assert report(tmp_path / "out")["details"]["ops"]["grades"] == {
        "pass": 22,
        "warning": 0,
        "error": 0,
        "unchecked": 2,  # dropout, whose masks differ
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dtype", "float33"], "Did you mean 'float32'"),
        (["--op", "paddle.matmull"], "Did you mean 'paddle.matmul'"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(work, tmp_path, words, message):
    done = cinnbisect("ops", "replay", work / "trace", *words, "--out", tmp_path / "out")
    assert done.returncode == 2 and message in done.stderr
    assert not (tmp_path / "out").exists()


def test_an_earlier_replay_is_kept(work):
    done = cinnbisect("ops", "replay", work / "trace", "--out", work / "replay")
    assert done.returncode == 2 and "Add --force" in done.stderr


def test_each_rank_writes_its_own_steps(tmp_path):
    (tmp_path / "infer.py").write_text(
        "import glob, os, time, paddle\nx = paddle.ones([2])\nx.stop_gradient = False\n"
        # Ranks meet before they train, as they do in `init_parallel_env`.
        "os.mkdir(f'ready{os.getpid()}')\nwhile len(glob.glob('ready*')) < 2: time.sleep(0.05)\n"
        "function = paddle.jit.to_static(lambda x: paddle.tanh(x))\nwhile True: "
        "(function(x) * 3).sum().backward()\n"
    )
    (tmp_path / "run.sh").write_text("for r in 0 1; do PADDLE_TRAINER_ID=$r python infer.py & done; wait\n")
    assert cinnbisect("ops", "trace", "run.sh", "--out", "trace", cwd=tmp_path).returncode == 0
    parts = read_trace(tmp_path / "trace").parts
    assert list(parts) == ["rank0_step0", "rank1_step0"]
    (call,) = parts["rank1_step0"].calls
    assert (call.name, call.gradients[0].max) == ("paddle.tanh*0", 3)  # it came after the step had ended


def test_the_package_does_not_import_paddle():
    code = "import sys; from cinnbisect.ops import Tracer, compare_accuracy; print('paddle' in sys.modules)"
    assert run(sys.executable, "-c", code).stdout == "False\n"
