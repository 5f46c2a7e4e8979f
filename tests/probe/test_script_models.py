"""``run`` on scripts that make Predictors, as an OCR pipeline does."""

import shutil
import textwrap
from types import SimpleNamespace

import pytest
from support import cinnbisect, report

HEAD = """
import shutil, sys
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
config = config_of("convs")
config.set_cpu_math_library_num_threads(np.int64(1))
detector = create_predictor(Config(config)).clone()
config = config_of("two_scales")
config.delete_pass("operator_scale_onednn_fuse_pass")
classifier = PredictorPool(config, 1)
recogniser = paddle.inference.create_predictor(config_of("two_faults"))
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
    return SimpleNamespace(done=done, report=found, models=found["details"].get("deployed"))


@pytest.fixture(scope="module")
def pipeline(models, tmp_path_factory):
    return check(PIPELINE, models, tmp_path_factory.mktemp("pipeline"))


def test_each_model_is_judged_and_the_wrong_one_is_named(pipeline):
    assert (pipeline.done.returncode, pipeline.report["verdict"]) == (1, "mismatch")
    assert [model["answer"]["outcome"] for model in pipeline.models] == ["agrees", "agrees", "differs"]
    (finding,) = pipeline.report["findings"]
    assert pipeline.report["groups"][finding["group"]]["program"] == "模型/two_faults/inference.json"
    assert pipeline.models[2]["answer"]["comparison"]["shape"][0] == 3  # the tensor that was shared


def test_the_scripts_own_settings_are_repeated(pipeline):
    assert pipeline.models[0]["config"] == ["config.set_cpu_math_library_num_threads(1)"]
    assert pipeline.models[1]["config"] == ['config.delete_pass("operator_scale_onednn_fuse_pass")']


def test_the_first_calls_and_each_new_shape_are_checked(pipeline):
    assert pipeline.models[0]["coverage"] == "calls 0-2,5 of the script's 7"
    assert "the script never ran its Predictor of 模型/text/inference.json" in pipeline.report["notices"]


def test_the_advice_cures_every_fault_of_a_model(pipeline):
    first, second = pipeline.models[2]["cause"]["delete_passes"]
    assert first in ("matmul_add_act_fuse_pass", "fc_onednn_enable_pass", "operator_scale_onednn_fuse_pass")
    assert second == "inplace_pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "verdict", "text"),
    [
        (
            'call(create_predictor(config_of("convs")), draw(1, 3, 8, 8))',
            "match",
            "agrees with the unoptimised",
        ),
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
        (
            """
            prefix = sys.argv[1] + "/old/inference"
            call(create_predictor(config_of("convs")), draw(1, 3, 8, 8))
            call(create_predictor(Config(prefix + ".pdmodel", prefix + ".pdiparams")), draw(2, 4))
            """,
            "inconclusive",
            "only a model that is loaded from a .json file",
        ),
        (  # the setting is made behind the hook's back, so a new Predictor lacks it
            """
            config = config_of("two_scales")
            config.disable_mkldnn()
            Config.enable_mkldnn.__wrapped__(config)
            call(create_predictor(config), draw(2, 4))
            """,
            "inconclusive",
            "the script's own Predictor differs",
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
        import os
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
    assert found == [("calls 0-2 of the script's 4", "agrees"), ("call 0 of the script's 1", "differs")]
