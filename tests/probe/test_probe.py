"""The command, on real models in real Paddle."""

import json
import shlex
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import ACCURACY, SAMPLES, TESTS, cinnbisect, report, run

from cinnbisect.formats.foreign.paddle_tensor import read_tensors
from cinnbisect.formats.foreign.pir_json import read_model
from cinnbisect.formats.report_file import read_report
from cinnbisect.formats.run_dir import open_run
from cinnbisect.probe.recorded_program import in_predictor

FAULTS = TESTS / "data" / "faults"
ONEDNN = ("--profile", "onednn")


def ids_of(directory, op):
    return [
        number for number, value in read_model(directory / "inference.json").values.items() if value.op == op
    ]


def contents(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.fixture(scope="module")
def wrong(models, tmp_path_factory):
    model, work = models / "two_scales", tmp_path_factory.mktemp("wrong")
    x = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)
    np.savez(work / "in.npz", x=x, label=np.arange(3))
    before, scales = contents(model), ids_of(model, "pd_op.scale")
    options = "--inputs", work / "in.npz", "--tensors", *scales, "--out", work / "out"
    done = cinnbisect("probe", model / "inference", *ONEDNN, *options)
    return SimpleNamespace(
        done=done,
        out=work / "out",
        report=report(work / "out"),
        model=model,
        before=before,
        scales=scales,
        x=x,
    )


def test_the_wrong_group_is_named_by_its_layer_and_ids(wrong):
    assert (wrong.done.returncode, wrong.report["verdict"]) == (1, "mismatch")
    (finding,) = wrong.report["findings"]
    assert finding["ops"] == ["pd_op.matmul", "pd_op.add", "pd_op.scale", "pd_op.scale"]
    assert (finding["confirmed"], finding["layer"], finding["sources"]) == (True, "/Linear_1/", [])
    assert wrong.report["details"]["probe"]["finding_ids"][0]["wrong"] == wrong.scales[1:]
    assert "/Linear_1/" in wrong.done.stdout


def test_the_predictor_shows_the_same_fault(wrong):
    answer = wrong.report["details"]["probe"]["predictor"]
    assert (answer["outcome"], answer["shows_finding"], answer["call"]) == ("differs", True, 0)
    assert "the finding shows there" in wrong.done.stdout
    assert wrong.report["passes"][-1] == "operator_scale_onednn_fuse_pass"
    assert (
        'config.delete_pass("operator_scale_onednn_fuse_pass")' in wrong.report["findings"][0]["workaround"]
    )


def test_tensor_statistics_are_those_of_numpy(wrong):
    b0, w0, b1, w1, *_ = (tensor.array() for tensor in read_tensors(wrong.model / "inference.pdiparams"))
    linear = np.sin(wrong.x @ w0 + b0) @ w1 + b1
    gap = np.abs(linear * 1.5 - linear * 0.25 * 1.5)
    row = wrong.report["details"]["probe"]["tensors"][1]
    assert row["base"] == row["other"] == {"dtype": "float32", "shape": [3, 6], "nan": 0}
    assert (row["max_abs"], row["mean_abs"]) == pytest.approx((gap.max(), gap.mean()), rel=1e-4)
    assert (row["relative_mean"], row["agrees"], row["rerun"]) == (pytest.approx(3, rel=1e-4), False, False)


def test_a_value_that_was_fused_away_is_computed_again_and_marked(wrong):
    row = wrong.report["details"]["probe"]["tensors"][0]
    assert (row["rerun"], row["agrees"], row["other"]["shape"]) == (True, True, [3, 6])
    assert row["note"] == f"inside wrong group {wrong.report['findings'][0]['group']}"


def test_arrays_that_are_no_input_are_named(wrong):
    assert "the model has no inputs for these arrays of in.npz: label" in wrong.report["notices"]


def test_the_models_files_are_left_alone(wrong):
    assert contents(wrong.model) == wrong.before


@pytest.mark.slow
def test_a_healthy_conv_net_matches_in_plain_layout(models, tmp_path):
    done = cinnbisect("probe", models / "convs", "--shape", "1,3,6,10", "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert (done.returncode, found["verdict"], found["steps"]) == (0, "match", [0])
    assert any("onednn_op.fused_conv2d" in group["kernels"] for group in found["groups"])
    assert found["details"]["probe"]["predictor"]["outcome"] == "agrees"
    assert np.load(tmp_path / "out/model/inputs.npz")["x"].shape == (1, 3, 6, 10)


@pytest.mark.slow
def test_a_crash_is_a_crash_in_the_predictor_too(models, tmp_path):
    done = cinnbisect("probe", models / "leaky", *ONEDNN, "--tensors", 1, "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert (done.returncode, found["verdict"]) == (1, "crash")
    assert "conv_activation_onednn_fuse_pass" in found["reason"]
    answer = found["details"]["probe"]["predictor"]
    assert (answer["outcome"], answer["detail"], answer["shows_finding"]) == ("crashes", "SIGSEGV", True)
    # The crash ends the log of passes, and the log spells this one in a way that `delete_pass` ignores.
    cause = found["details"]["deployed"][0]["faults"][0]["cause"]
    assert cause["passes"] == ["conv2d_bias_fuse_pass", "conv_activation_onednn_fuse_pass"]
    assert cause["delete_passes"] == ["conv_activation_onednn_fuse_pass"]
    assert cause["searched"][-1] == "inplace_pass"
    assert "--tensors has nothing to show" in done.stdout


@pytest.mark.slow
def test_two_devices_with_an_lstm_bfloat16_and_nans(models, tmp_path):
    (log,) = ids_of(models / "text", "pd_op.log")
    options = "--devices", "cpu", "cpu", "--steps", "0,4", "--tensors", f"%{log}", "--out", tmp_path / "out"
    done = cinnbisect("probe", models / "text" / "inference.json", *options)
    found = report(tmp_path / "out")
    assert (done.returncode, found["steps"], found["other"]["compiler"]) == (0, [0, 4], "none")
    details = found["details"]["probe"]
    assert (details["predictor"]["outcome"], details["predictor"]["calls"]) == ("agrees", 5)
    assert details["tensors"][0]["base"]["nan"] == details["tensors"][0]["other"]["nan"] == 2 * 5 * 4


def test_a_missing_device_is_bad_usage_and_no_crash(models, tmp_path):
    done = cinnbisect("probe", models / "convs", "--devices", "cpu", "gpu:99", "--out", tmp_path / "out")
    assert done.returncode == 2
    assert "cannot use the device gpu:99" in done.stderr


def test_an_op_that_paddle_lacks_is_named(models, tmp_path):
    model = shutil.copytree(models / "two_scales", tmp_path / "model") / "inference.json"
    model.write_text(model.read_text().replace('"1.sin"', '"1.sine"'))
    done = cinnbisect("probe", model, *ONEDNN, "--out", tmp_path / "out")
    assert done.returncode == 2
    assert f"cannot load {model}" in done.stderr and "sine" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--profile", "static"], "no eager form"),
        (["--tensors", "999"], "no tensor with the id 999"),
        (["--devices", "cpu", "../x"], "cannot read the device"),
        (["--shape", "x=2,5"], "the model takes [-1, 4]"),
    ],
)
def test_bad_options_cost_no_earlier_result(wrong, options, message):
    done = cinnbisect("probe", wrong.model, *options, "--out", wrong.out, "--force")
    assert done.returncode == 2 and message in done.stderr
    assert report(wrong.out) == wrong.report


@pytest.mark.slow
def test_an_old_model_is_checked_as_it_is(tmp_path):
    """Converted to PIR, this one raises under oneDNN."""
    done = cinnbisect("probe", FAULTS / "old_format_model" / "model", "--out", tmp_path / "out")
    assert (done.returncode, report(tmp_path / "out")["profile"]) == (0, "onednn")


@pytest.mark.slow
def test_an_old_models_fault_has_its_passes_and_advice(models, tmp_path):
    assert cinnbisect("probe", models / "old", *ONEDNN, "--out", tmp_path / "out").returncode == 1
    (finding,) = report(tmp_path / "out")["findings"]
    assert finding["passes"] == ["onednn_placement_pass"]
    assert 'config.delete_pass("onednn_placement_pass")' in finding["workaround"]


@pytest.mark.slow
def test_an_amplified_miscompile_is_not_excused_as_rounding(tmp_path):
    assert run(sys.executable, FAULTS / "probe_excuse" / "model.py", "save", cwd=tmp_path).returncode == 0
    done = cinnbisect("probe", "model", "--inputs", "in.npz", "--out", "out", cwd=tmp_path)
    answer = report(tmp_path / "out")["details"]["deployed"][0]["answer"]
    assert (done.returncode, answer["outcome"], answer["comparison"]["off"]) == (1, "differs", 43)
    assert cinnbisect("probe", "model", "--inputs", "in.npz", "--no-predictor", cwd=tmp_path).returncode == 1


@pytest.mark.slow
def test_a_wrong_kernel_behind_a_crash_of_the_same_pass_is_found(models, tmp_path):
    cinnbisect("probe", models / "two_kernels", "--shape", "1,3,4,4", "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert (found["verdict"], found["other"]["failed_group"]) == ("crash", ["pd_op.nearest_interp"])
    assert [(f["ops"], f["passes"]) for f in found["findings"]] == [(["pd_op.softplus"], found["passes"])]


@pytest.mark.slow
def test_a_fault_of_a_script_is_asked_about_in_the_predictor(tmp_path):
    cinnbisect("run", FAULTS / "probe_excuse" / "model.py", *ONEDNN, "--out", tmp_path / "out")
    result = read_report(tmp_path / "out")
    guilty = ["matmul_add_act_fuse_pass", "fc_onednn_enable_pass", "operator_scale_onednn_fuse_pass"]
    assert in_predictor(result, result.findings[0], guilty, sys.executable).shows_finding is True
    assert in_predictor(result, result.findings[0], guilty[:1], sys.executable).shows_finding is None


@pytest.mark.slow
def test_the_printed_commands_bisect_and_reduce_the_model(wrong, tmp_path):
    bisect, reduce = (shlex.split(command)[1:] for command in wrong.report["next_commands"])
    assert cinnbisect(*bisect, "--out", tmp_path / "out").returncode == 1
    assert "operator_scale_onednn_fuse_pass" in report(tmp_path / "out")["passes"]
    assert cinnbisect(*reduce).returncode == 0
    assert run(sys.executable, wrong.out / "repro" / "repro.py").returncode == 1


@pytest.mark.slow
def test_later_calls_are_recorded_on_request(models, tmp_path):
    cinnbisect("probe", models / "convs", *ONEDNN, "--steps", "0-2", "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert found["findings"][0]["step"] > 0
    assert "onednn_op.fused_conv2d" in found["findings"][0]["kernels"]
    result = read_report(tmp_path / "out")  # the fault is the Executor's alone
    assert in_predictor(result, result.findings[0], [], sys.executable).shows_finding is False


@pytest.mark.slow
@pytest.mark.parametrize("name", ["control_flow", "many_params", "mlp", "pylayer"])
def test_samples_give_their_expected_outputs(name, tmp_path):
    model = SAMPLES / f"pir_json/{name}"
    done = cinnbisect("probe", model, "--inputs", model / "expected.npz", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout
    (call,) = open_run(tmp_path / "out" / "base").calls
    output = call.tensors[call.program.ops.outputs["output:0"]].array()
    np.testing.assert_allclose(output, np.load(model / "expected.npz")["out0"], rtol=1e-4, atol=1e-6)


TRUTHS = {path.parent: json.loads(path.read_text()) for path in ACCURACY.glob("cases/*/truth.json")}
CASES = sorted(case for case, truth in TRUTHS.items() if truth["profile"] == "onednn")


@pytest.fixture(scope="module")
def exported_cases(export):
    return export(*(case / "model.py" for case in CASES))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_exported_cases_get_their_verdicts(case, exported_cases, tmp_path):
    model, truth = exported_cases / case.name, TRUTHS[case]
    cinnbisect("probe", model, "--inputs", model / "inputs.npz", *ONEDNN, "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert found["verdict"] == truth["expect"]
    assert found["details"]["probe"]["predictor"]["shows_finding"] is (truth["expect"] != "match" or None)
    if truth["expect"] != "match":
        assert set(truth["passes"]) <= set(found["passes"])
        assert found["details"]["deployed"][0]["delete_passes"]
    if truth["expect"] == "mismatch":
        (finding,) = found["findings"]
        # In a layout fault the transposes are involved, but the first wrong value is the convolution's.
        assert set(truth["ops"]) - {"pd_op.transpose"} <= set(finding["ops"])
