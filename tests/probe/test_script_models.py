"""``run`` on scripts that make Predictors, as an OCR pipeline does."""

import base64
import re
import shutil
import textwrap
import zlib
from types import SimpleNamespace

import pytest
from support import TESTS, cinnbisect, report

from cinnbisect.agent.common.predictor_config import Facts
from cinnbisect.formats import run_files
from cinnbisect.probe.reproducer import PredictorFault, fault_name

FAULTS = TESTS / "data" / "faults"
HEAD = """
import os, shutil, sys
import numpy as np, paddle
from paddle.inference import Config, PredictorPool, create_predictor

def config_of(name):
    config = Config(f"{sys.argv[1]}/{name}/inference.json", f"{sys.argv[1]}/{name}/inference.pdiparams")
    config.disable_glog_info()
    config.switch_use_feed_fetch_ops(False)
    return config

def draw(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")

def call(predictor, array):
    predictor.get_input_handle("x").copy_from_cpu(array)
    predictor.run()
"""

PIPELINE = """
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
config = config_of("convs")
config.set_cpu_math_library_num_threads(np.int64(1))
detector = create_predictor(Config(config)).clone()
config = config_of("two_scales")
config.delete_pass("operator_scale_onednn_fuse_pass")
classifier = PredictorPool(config, 1)
recogniser = paddle.inference.create_predictor(config_of("three_faults"))
unused = create_predictor(config_of("text"))
shutil.rmtree(sys.argv[1])
for width in (8, 8, 8, 8, 8, 12, 12):
    call(detector, draw(1, 3, 8, width))
classifier.retrieve(0).run([paddle.to_tensor(draw(2, 4))])
tensor = paddle.to_tensor(draw(3, 4))
recogniser.get_input_handle("x").share_external_data(tensor)
recogniser.run()
"""


def check(body, models, directory, *options):
    (directory / "deploy.py").write_text(HEAD + textwrap.dedent(body))
    shutil.copytree(models, directory / "模型")
    done = cinnbisect("run", "deploy.py", "--out", "out", *options, "--", "模型", cwd=directory)
    found = report(directory / "out")
    return SimpleNamespace(
        done=done, out=directory / "out", report=found, models=found["details"].get("deployed")
    )


@pytest.fixture(scope="module")
def pipeline(models, tmp_path_factory):
    return check(PIPELINE, models, tmp_path_factory.mktemp("pipeline"))


def test_each_model_is_judged_and_the_wrong_one_is_named(pipeline):
    assert (pipeline.done.returncode, pipeline.report["verdict"]) == (1, "mismatch")
    assert [model["answer"]["outcome"] for model in pipeline.models] == ["agrees", "agrees", "differs"]
    groups = [pipeline.report["groups"][finding["group"]] for finding in pipeline.report["findings"]]
    assert {group["program"] for group in groups} == {"模型/three_faults/inference.json"}
    assert pipeline.models[2]["answer"]["comparison"]["shape"][0] == 3  # the tensor that was shared


def test_the_scripts_own_settings_are_repeated(pipeline):
    assert pipeline.models[0]["config"] == ["config.set_cpu_math_library_num_threads(1)"]
    assert pipeline.models[1]["config"] == ['config.delete_pass("operator_scale_onednn_fuse_pass")']
    facts = sorted(pipeline.out.glob("base/predictors/*/predictor.json"))[0]
    assert run_files.read(facts, pipeline.out, Facts).flags["NVIDIA_TF32_OVERRIDE"] == "0"


def test_every_call_is_covered(pipeline):
    assert pipeline.models[0]["answer"]["calls"] == 7
    assert "the script never ran its Predictor of 模型/text/inference.json" in pipeline.report["notices"]


def test_three_faults_are_three_findings_each_with_its_own_passes(pipeline):
    found = [
        ([op.removeprefix("pd_op.") for op in f["ops"]], f["passes"]) for f in pipeline.report["findings"]
    ]
    assert found == [
        (
            ["matmul", "add", "scale", "scale"],
            ["matmul_add_act_fuse_pass", "fc_onednn_enable_pass", "operator_scale_onednn_fuse_pass"],
        ),
        (["scale", "sin", "cos"], ["onednn_placement_pass", "inplace_pass"]),
        (
            ["matmul", "transpose", "reshape", "add"],
            ["matmul_transpose_reshape_fuse_pass", "matmul_elementwise_add_fuse_pass"],
        ),
    ]
    advice = [finding["workaround"].splitlines()[0] for finding in pipeline.report["findings"]]
    assert advice == [f'config.delete_pass("{passes[-1]}")' for _, passes in found]
    assert sorted(pipeline.models[2]["advice"]) == sorted(advice)
    kept = [
        run_files.read(pipeline.out / fault_name(n) / "fault.json", pipeline.out, PredictorFault)
        for n in range(3)
    ]
    assert [fault.cause.passes for fault in kept] == [passes for _, passes in found]


def test_a_group_holds_the_tensor_that_its_finding_names(pipeline):
    for finding, fault in zip(pipeline.report["findings"], pipeline.models[2]["faults"], strict=True):
        group = pipeline.report["groups"][finding["group"]]
        assert [finding["value"][0]] == fault["place"]["parts"]["wrong"]
        assert finding["value"] in group["outputs"]
        assert group["checks"][0]["error"] == finding["output"]["needed_rtol"] > 0.1
    packed = max(re.findall(r"[\w+/=]+", (pipeline.out / "report.html").read_text()), key=len)
    listings = zlib.decompress(base64.b64decode(packed)).decode()
    for op, fault in zip(("scale", "cos", "add"), pipeline.models[2]["faults"]):
        assert f"%{fault['place']['ids'][-1]} = pd_op.{op}(" in listings
    assert f"%{fault['place']['ids'][-1]} = onednn_op.fused_matmul(" in listings


LATE = """
predictor = create_predictor(config_of("softplus"))
for number in range(40):
    call(predictor, -np.abs(draw(2, 4)) - number / 100 + 3 * (number == 30))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "verdict", "text"),
    [
        ([], "mismatch", "differs from the unoptimised at call 30"),
        (["--steps", "0-9"], "match", "agrees with the unoptimised in 10 calls"),
        (["--budget", "10KB"], "inconclusive", "of its 40 calls were not kept"),
    ],
)
def test_a_late_call_is_checked_or_else_counted(options, verdict, text, models, tmp_path):
    found = check(LATE, models, tmp_path, *options)
    assert found.report["verdict"] == verdict and text in found.done.stdout


@pytest.mark.slow
def test_a_server_is_stopped_when_the_watch_ends(models, tmp_path):
    body = """
        paddle.jit.save(paddle.nn.ReLU(), "relu", [paddle.ones([1])])
        predictor = create_predictor(config_of("softplus"))
        while True:
            call(predictor, -np.abs(draw(2, 4)))
    """
    found = check(body, models, tmp_path, "--watch", "1s", "--profile", "onednn")
    assert "the export relu was not compared with its layer" in found.done.stdout
    assert found.report["verdict"] == "match" and found.models[0]["answer"]["calls"] > 3


def run_fault(name, script, tmp_path):
    work = shutil.copytree(FAULTS / name, tmp_path / name)
    done = cinnbisect("run", script, "--out", tmp_path / "out", cwd=work)
    return done, report(tmp_path / "out")


@pytest.mark.slow
def test_a_call_that_raises_in_a_thread_is_a_crash(tmp_path):
    done, found = run_fault("predictor_threads", "deploy.py", tmp_path)
    assert (done.returncode, found["verdict"], found["other"]["error_source"]["line"]) == (1, "crash", 24)
    assert "raised at deploy.py:24" in done.stdout
    assert found["details"]["deployed"][0]["advice"] == ["config.disable_mkldnn()"]


@pytest.mark.slow
def test_an_export_that_drops_a_line_is_found_by_default(tmp_path):
    done, found = run_fault("export_loses_mask", "model.py", tmp_path)
    assert (done.returncode, found["verdict"], found["stage"]) == (1, "mismatch", "static")
    assert [source["line"] for source in found["findings"][0]["sources"]] == [17]


def test_healthy_exports_old_models_and_bad_requests_match(models, tmp_path):
    body = f"""
        from paddle import nn
        from paddle.static import InputSpec

        class Text(nn.Layer):
            def __init__(self):
                super().__init__()
                self.places, self.norm, self.drop = nn.Embedding(16, 4), nn.BatchNorm1D(4), nn.Dropout()
                self.calls, self.gru = 0, nn.GRU(4, 4)

            def forward(self, batch, scale):
                self.calls += 1
                ids = batch["ids"]
                h = self.places(paddle.arange(ids.shape[1])) * ids.unsqueeze(2).astype("float32")
                h = self.drop(self.norm(self.gru(h)[0].mean(1))) * scale
                return {{"b": h, "a": h.argmax(1)}}

        net = Text()
        paddle.seed(1)
        paddle.jit.save(net, "text/inference", [{{"ids": InputSpec([None, None], "int64", "ids")}}, 2.0])
        drawn = float(paddle.rand([]))
        paddle.seed(1)
        assert (net.calls, net.drop.training, drawn) == (1, True, float(paddle.rand([])))

        prefix = "{FAULTS}/old_format_model/model/inference"
        old = create_predictor(Config(prefix + ".pdmodel", prefix + ".pdiparams"))
        try:
            call(old, draw(1, 5, 8, 8))
        except Exception:
            call(old, draw(1, 3, 8, 8))
            old.run()
    """
    found = check(body, models, tmp_path)
    assert found.report["verdict"] == "match", found.done.stdout
    assert [(model["layer"], model["answer"]["calls"]) for model in found.models] == [("Text", 1), ("", 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "verdict", "text"),
    [
        (
            'create_predictor(config_of("leaky"))',
            "crash",
            'config.delete_pass("conv_activation_onednn_fuse_pass")',
        ),
        ('create_predictor(config_of("convs"))', "inconclusive", "never ran its Predictor"),
        ('create_predictor(config_of("convs")).run()', "inconclusive", "the script failed"),
        (
            'call(create_predictor(config_of("convs")), draw(1, 3, 8, 8)); 1 / 0',
            "inconclusive",
            "ZeroDivision",
        ),
        (  # the setting is made behind the hook's back, so a new Predictor lacks it
            """
            config = config_of("two_scales")
            config.disable_mkldnn()
            Config.enable_mkldnn.__wrapped__(config)
            call(create_predictor(config), draw(2, 4))
            """,
            "mismatch",
            "no pass or op can be named",
        ),
    ],
)
def test_a_match_needs_every_model_to_be_compared(body, verdict, text, models, tmp_path):
    found = check(body, models, tmp_path)
    assert found.report["verdict"] == verdict
    assert text in found.done.stdout
    assert "is tried as the base" not in found.done.stderr


@pytest.mark.slow
def test_predictors_that_are_made_per_request_or_inherited_by_a_fork_are_checked(models, tmp_path):
    body = """
        for _ in range(4):
            call(create_predictor(config_of("convs")), draw(1, 3, 8, 8))
        inherited = create_predictor(config_of("two_scales"))
        if not os.fork():
            call(inherited, draw(2, 4))
            os._exit(0)
        os.wait()
    """
    found = [
        (model["coverage"], model["answer"]["outcome"]) for model in check(body, models, tmp_path).models
    ]
    assert found == [("4 of 4 kept", "agrees"), ("1 of 1 kept", "differs")]
