"""What is concluded from a Predictor's outputs, and the search of its passes, with a fake Predictor."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.predictor_config import Facts, Setting
from cinnbisect.model.graph import Value
from cinnbisect.model.run import RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.probe.deployed import predictor_decides
from cinnbisect.probe.examination import check, search
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.kept_models import KeptModel
from cinnbisect.probe.predictor import Case, Prediction, unoptimised
from cinnbisect.search.journal import Journal

X = np.linspace(0.1, 0.9, 8, dtype="float32")
PASSES = ["act_fuse_pass", "fc_fuse_pass", "onednn_placement_pass", "cse_pass", "inplace_pass"]


class FakeWorker:
    """``optimised`` gets the input and the passes that run, and returns the output or a failure's text."""

    scratch = Path("unused")

    def __init__(self, optimised, plain):
        self.optimised, self.plain = optimised, plain

    def predict(self, case, settings):
        is_reference = Setting("set_optimization_level", [0]) in settings
        passes = [
            name for name in PASSES if not is_reference and Setting("delete_pass", [name]) not in settings
        ]
        x, log = case.calls[0]["x"], "".join(f"--- Running PIR pass [{name}]\n" for name in passes)
        plain = is_reference or Setting("disable_mkldnn") in settings
        found = self.plain(x) if plain else self.optimised(x, set(passes))
        if isinstance(found, str):
            return Prediction([], found, log=log)
        return Prediction([[ArrayTensor(found)]], log=log)


def judge_of(optimised, plain=lambda x: x, x=X, settings=()):
    values = {1: SimpleNamespace(type=Value("float32", (8,)))}
    program = SimpleNamespace(outputs={"y": 1}, values=values, text=b"")
    model = SimpleNamespace(program=program, parameters=None, is_old=True)  # so it is never cut
    case = Case(model, [{"x": x}], list(settings), unoptimised(settings))
    return PredictorJudge(FakeWorker(optimised, plain), case, Tolerance())


def answer_of(*args, **kwargs):
    judge = judge_of(*args, **kwargs)
    return judge.answer(judge.predict())


def summary_of(optimised):
    examination = check(judge_of(optimised), "model")
    search(examination, Journal(lambda _: None), lambda _: None, ())
    return examination.summary


def test_amplified_rounding_is_no_fault():
    def chaotic(x):
        return np.sin(x.astype("float64") * 1e6).astype("float32")

    found = answer_of(lambda x, _: chaotic(np.nextafter(x, np.float32(1))), chaotic)
    assert (found.outcome, found.rounded) == ("agrees", True)


@pytest.mark.parametrize(("error", "outcome"), [(1e-6, "agrees"), (8e-5, "differs")])
def test_an_amplified_error_is_not_excused_as_rounding(error, outcome):
    def steep(x):
        return np.sin(x * np.float32(500))

    assert answer_of(lambda x, _: steep(x * np.float32(1 + error)), steep).outcome == outcome


def test_outputs_that_are_nan_on_both_sides_prove_nothing():
    assert answer_of(lambda x, _: x * np.nan, lambda x: x * np.nan).outcome == "unknown"


@pytest.mark.parametrize(("second", "outcome"), [(0.7000001, "agrees"), (0.71, "differs")])
def test_another_index_is_excused_only_by_a_near_tie(second, outcome):
    x = np.array([0.7, second], "float32")
    assert answer_of(lambda x, _: np.array(0), lambda x: np.array(x.argmax()), x).outcome == outcome


def test_a_size_among_the_inputs_is_not_moved_to_excuse_a_fault():
    height = np.full(8, 48, "float32")
    assert answer_of(lambda x, _: x - 1, np.floor, height).outcome == "differs"


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ([], "differs"),
        ([Setting("enable_mkldnn_bfloat16")], "agrees"),
        ([Setting("enable_use_gpu", [100, 0, {"precision": "Half"}])], "agrees"),
    ],
)
def test_a_predictor_in_half_precision_has_that_tolerance(settings, outcome):
    assert answer_of(lambda x, _: x * np.float32(1.005), settings=settings).outcome == outcome


def test_the_reference_keeps_the_device_and_drops_the_precision():
    settings = [Setting("enable_use_gpu", [100, 1, {"precision": "Half"}]), Setting("enable_cinn")]
    assert [setting.as_python() for setting in unoptimised(settings)][:2] == [
        "config.enable_use_gpu(100, 1)",
        "config.switch_ir_optim(False)",
    ]


def test_a_failing_reference_tells_nothing():
    assert answer_of(lambda *_: "SIGSEGV", lambda _: "a shape is wrong").outcome == "unknown"


def test_each_pass_of_the_advice_is_explained_by_a_fault():
    def force_field(x, passes):
        if "onednn_placement_pass" in passes:
            return x * np.nan
        return "it raises" if "act_fuse_pass" in passes else x

    summary = summary_of(force_field)
    found = [(fault.answer.outcome, fault.cause.passes) for fault in summary.faults]
    assert found == [("differs", ["onednn_placement_pass"]), ("crashes", ["act_fuse_pass"])]
    assert summary.delete_passes == ["onednn_placement_pass", "act_fuse_pass"]


def test_the_placement_is_deleted_last():
    summary = summary_of(lambda x, passes: -x if {"fc_fuse_pass", "onednn_placement_pass"} <= passes else x)
    assert summary.faults[0].cause.passes == ["fc_fuse_pass", "onednn_placement_pass"]
    assert summary.advice == ['config.delete_pass("fc_fuse_pass")']


def test_an_explanation_without_a_fusion_is_preferred():
    def needs_a_onednn_kernel(x, passes):
        return -x if "inplace_pass" in passes and passes & {"act_fuse_pass", "onednn_placement_pass"} else x

    (fault,) = summary_of(needs_a_onednn_kernel).faults
    assert fault.cause.passes == ["onednn_placement_pass", "inplace_pass"]


def test_no_pass_is_blamed_for_a_fault_that_stays_without_any():
    summary = summary_of(lambda x, _: -x)
    assert (summary.faults[0].cause.passes, summary.advice) == ([], ["config.disable_mkldnn()"])


@pytest.mark.parametrize("executor_counts", [False, True])
@pytest.mark.parametrize("outcome", ["differs", "crashes", "unknown"])
def test_only_a_predictor_that_agrees_leaves_a_match_standing(outcome, executor_counts):
    assert predictor_decides(Answer(outcome), "match", executor_counts)


@pytest.mark.parametrize("verdict", ["mismatch", "crash", "inconclusive"])
def test_a_right_predictor_overrules_only_a_run_that_imitates_it(verdict):
    assert predictor_decides(Answer("agrees"), verdict, executor_counts=False)
    assert not predictor_decides(Answer("agrees"), verdict, executor_counts=True)


def test_the_flag_for_cinn_is_repeated_as_a_setting_and_tf32_as_a_variable(tmp_path):
    facts = Facts("model.json", {}, flags={"FLAGS_use_cinn": "1", "NVIDIA_TF32_OVERRIDE": "0"})
    model = KeptModel(tmp_path, facts, RunInfo("base"))
    assert (model.settings, model.variables) == ([Setting("enable_cinn")], {"NVIDIA_TF32_OVERRIDE": "0"})
