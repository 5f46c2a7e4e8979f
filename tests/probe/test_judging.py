"""What is concluded from a Predictor's outputs, and the search of its passes, with a fake Predictor."""

from types import SimpleNamespace

import numpy as np
import pytest

from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.analysis.verdict import inconclusive
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.graph import Value
from cinnbisect.model.run import RunInfo
from cinnbisect.model.tensor import ArrayTensor
from cinnbisect.probe.job import predictor_decides
from cinnbisect.probe.judge import Answer, PredictorJudge
from cinnbisect.probe.pass_search import Cause, PassSearch
from cinnbisect.probe.predictor import Case, Prediction, unoptimised
from cinnbisect.probe.same_fault import relate
from cinnbisect.runner.profiles import load_profile
from cinnbisect.search.journal import Journal

X = np.linspace(0.1, 0.9, 8, dtype="float32")
PASSES = ["act_fuse_pass", "fc_fuse_pass", "onednn_placement_pass", "cse_pass", "inplace_pass"]


class FakeWorker:
    """``optimised`` gets the input and the passes that run, and returns the output or a failure's text."""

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
    program = SimpleNamespace(outputs={"y": 1}, values={1: SimpleNamespace(type=Value("float32", (8,)))})
    case = Case(SimpleNamespace(program=program), [{"x": x}], list(settings), unoptimised(settings))
    return PredictorJudge(FakeWorker(optimised, plain), case, Tolerance())


def answer_of(*args, **kwargs):
    judge = judge_of(*args, **kwargs)
    return judge.answer(judge.predict())


def cause_of(optimised):
    judge = judge_of(optimised)
    found = judge.predict()
    return PassSearch(judge, found, judge.answer(found), Journal(lambda _: None), "").run()


def test_amplified_rounding_is_no_fault():
    def chaotic(x):
        return np.sin(x.astype("float64") * 1e6).astype("float32")

    found = answer_of(lambda x, _: chaotic(np.nextafter(x, np.float32(1))), chaotic)
    assert (found.outcome, found.rounded) == ("agrees", True)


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
        "config.set_optimization_level(0)",
    ]


def test_a_failing_reference_tells_nothing():
    assert answer_of(lambda *_: "SIGSEGV", lambda _: "a shape is wrong").outcome == "unknown"


def test_the_cure_may_need_more_than_the_guilty_pass():
    def force_field(x, passes):
        if "onednn_placement_pass" in passes:
            return x * np.nan
        return "it raises" if "act_fuse_pass" in passes else x

    cause = cause_of(force_field)
    assert cause.passes == ["onednn_placement_pass"]
    assert cause.delete_passes == ["act_fuse_pass", "onednn_placement_pass"]


def test_the_placement_is_deleted_last():
    cause = cause_of(lambda x, passes: -x if {"fc_fuse_pass", "onednn_placement_pass"} <= passes else x)
    assert (cause.passes, cause.delete_passes) == (
        ["fc_fuse_pass", "onednn_placement_pass"],
        ["fc_fuse_pass"],
    )


def test_no_pass_is_blamed_for_a_fault_that_stays_without_any():
    cause = cause_of(lambda x, _: -x)
    assert (cause.passes, cause.delete_passes, cause.other_cure) == ([], [], "config.disable_mkldnn()")


def fake_result(verdict):
    result = inconclusive(RunInfo("base"), RunInfo("onednn"), "")
    result.verdict, result.findings = verdict, ["a fake finding"] * (verdict == "mismatch")
    return result


@pytest.mark.parametrize(
    ("in_predictor", "in_executor", "shows"),
    [
        (2, 2, True),
        (1, 2, False),
        (3, 2, None),  # wrong in another way
        (1, 1, None),  # the fault never reached the output
    ],
)
def test_a_finding_shows_only_as_the_same_wrong_outputs(in_predictor, in_executor, shows):
    judge = judge_of(lambda x, _: x * in_predictor)
    found, right, wrong = judge.predict(), ArrayTensor(X), ArrayTensor(X * in_executor)
    fake_runs = SimpleNamespace(step=0, base_outputs=lambda: [right], outputs=lambda: [wrong])
    assert relate(judge.answer(found), found, fake_result("mismatch"), fake_runs).shows_finding is shows


@pytest.mark.parametrize(
    ("outcome", "shows", "in_executor", "profile", "asked", "decides"),
    [
        ("differs", None, "match", "onednn", True, True),
        ("crashes", None, "match", "prim", True, True),
        ("differs", None, "mismatch", "onednn", True, True),  # the Executor's fault is another one
        ("differs", True, "mismatch", "onednn", True, False),  # the same one, with a better proof
        ("differs", None, "mismatch", "prim", True, False),  # the question was about decomposition
        ("agrees", False, "mismatch", "onednn", False, True),
        ("agrees", False, "crash", "onednn", False, True),
        ("agrees", False, "mismatch", "onednn", True, False),
        ("agrees", None, "mismatch", "onednn", False, False),  # these inputs hide the fault
        ("unknown", None, "mismatch", "onednn", False, False),
    ],
)
def test_whose_result_stands(outcome, shows, in_executor, profile, asked, decides):
    answer, cause = Answer(outcome, shows), Cause(passes=["onednn_placement_pass"])
    assert predictor_decides(answer, cause, fake_result(in_executor), load_profile(profile), asked) is decides
