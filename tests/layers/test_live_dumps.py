"""Recording within a training loop, and comparing the dumps later."""

import sys
from pathlib import Path

import paddle
import pytest
import torch
from layers import small_models
from layers.small_models import BadTanh, PaddleFunction, PaddleNet, TorchNet, data, pn, sgd, tensor_for, tn
from support import ROOT, cinnbisect, report, run

from cinnbisect import layers
from cinnbisect.agent.common.sealed import write_sealed
from cinnbisect.analysis.verdict import conclude
from cinnbisect.layers import (
    InputError,
    assign_weight,
    check_grads,
    check_params,
    check_report,
    check_weights,
    create_model,
)
from cinnbisect.layers.dumps.locate import compare_dumps
from cinnbisect.layers.options import LayerRules


@pytest.fixture(autouse=True)
def _seeded():
    small_models.seed()


def train(proxy, steps=2, rate=0.1, dump=(), meddle=None):
    (optimizer,) = sgd(proxy.model, proxy.model, (rate,))
    for step in range(steps):
        if meddle and step == 1:
            meddle(proxy.model)
        proxy.backward(proxy(tensor_for(proxy, data(3, 4))).square().mean())
        optimizer.step()
        optimizer.zero_grad() if proxy.framework == "torch" else optimizer.clear_grad()
        proxy.try_dump(*dump)
    return proxy.dump_path


def pair(middle=None):
    base, other = create_model(TorchNet(), "base"), create_model(PaddleNet(middle), name="other")
    assert assign_weight(base, other)
    return base, other


def checks(*paths):
    return [check(*paths) for check in (check_report, check_grads, check_weights, check_params)]


def findings(*paths):
    result = conclude(compare_dumps(*map(Path, paths), LayerRules()))
    return [(finding.layer, finding.step, finding.phase) for finding in result.findings]


def test_healthy_dumps_agree_at_every_depth():
    paths = [train(proxy) for proxy in pair()]
    assert paths == ["padiff_dump/base", "padiff_dump/other"]
    for inner in ("", "/step_1", "/step_1/rank_0"):
        assert checks(*(path + inner for path in paths)) == [True] * 4
    assert check_report(*paths, cfg={"rtol": 0, "atol": 0, "compare_mode": "strict"}) is False
    with pytest.raises(InputError, match="Did you mean atol"):
        check_report(*paths, cfg={"atoll": 1})


def test_each_check_looks_at_its_own_part():
    base, other = pair()
    assert checks(train(base, 1), train(other, 1, rate=0.2)) == [True, True, False, False]
    paths = [train(proxy, 1) for proxy in pair(PaddleFunction(BadTanh.apply))]
    assert checks(*paths) == [False] * 4
    assert check_report(*paths, diff_phase="forward")
    assert findings(*paths) == [("middle", 0, "backward")]


def test_a_weight_changed_before_the_second_step():
    base, other = pair()
    paths = (
        train(base, 3),
        train(other, 3, meddle=lambda model: model.last.bias.set_value(model.last.bias + 1)),
    )
    assert findings(*paths) == [("last", 1, "forward")]
    assert not check_report(*paths)


def test_a_missing_step_or_part_is_no_match():
    base, other = pair()
    assert checks(train(base, 2), train(other, 1)) == [False] * 4
    base.dump_weights("a"), base.dump_weights("b")
    assert checks("a", "b") == [False, False, True, False]


def test_try_dump_takes_a_period_and_deletes_nothing():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    base, other = pair()
    train(base, 3, dump=("mine",))
    train(other, 4, dump=(2, "实验 two"))  # whose last dump is of step 2 as well
    assert Path("mine/notes.txt").read_text() == "keep"
    assert checks("mine", "实验 two") == [True] * 4


def test_dump_root_frequency_and_separate_parts():
    layers.set_dump_root_path("elsewhere")
    try:
        proxy = create_model(PaddleNet(), dump_freq=2)
        assert layers.get_dump_root_path() == "elsewhere"
    finally:
        layers.set_dump_root_path("padiff_dump")
    train(proxy, 4)
    assert sorted(path.name for path in Path("elsewhere/PaddleNet").iterdir()) == ["step_0", "step_2"]
    proxies = pair()
    for proxy in proxies:
        proxy(tensor_for(proxy, data(3, 4))).mean().backward()
        proxy.dump_report(), proxy.dump_params(), proxy.dump_grads(), proxy.clear_report()
    assert checks(*(proxy.dump_path for proxy in proxies)) == [True] * 4


def test_replacing_a_dump_leaves_no_stale_tensors():
    proxy = create_model(tn.Linear(64, 64))
    for _ in range(3):
        tn.init.normal_(proxy.weight)
        proxy.try_dump("one")
    assert len(list(Path("one/layers.tensors").iterdir())) == 2


def test_bfloat16_dumps():
    for name, scale in (("a", 1), ("b", 1), ("c", 2)):
        proxy = create_model(PaddleFunction(lambda x, scale=scale: (x * scale).astype("bfloat16")))
        proxy(paddle.to_tensor(data(16, 16)))
        proxy.try_dump(name)
    assert (check_report("a", "b"), check_report("a", "c")) == (True, False)


def test_a_flipped_relu_is_doubted_and_following_settles_it():
    def record(name, first, **options):
        nudge = small_models.TorchFunction(lambda x: x + torch.tensor([first] + [0.0] * 999))
        proxy = create_model(tn.Sequential(nudge, tn.ReLU()), name, **options)
        x = torch.linspace(0, 1, 1000, requires_grad=True)
        proxy.backward(proxy(x).sum())
        proxy.try_dump()
        return Path(proxy.dump_path)

    base = record("base", 1e-9)
    result = conclude(compare_dumps(base, record("alone", -1e-9), LayerRules()))
    assert (result.verdict, "ReLU's threshold" in result.reason) == ("inconclusive", True)
    assert check_report(base, record("following", -1e-9, follow=base))
    assert findings(base, record("wrong", 0.5, follow=base)) == [("0", 0, "forward")]


def test_an_optimizer_is_not_blamed_for_magnifying_noise():
    """A bias before a batch norm has a gradient of zero, and Adam turns its rounding into a whole step."""
    base, other = create_model(TorchNet(tn.BatchNorm1d(4))), create_model(PaddleNet(pn.BatchNorm1D(4)))
    assert assign_weight(base, other)
    adams = (
        torch.optim.Adam(base.parameters(), 0.1),
        paddle.optimizer.Adam(0.1, parameters=other.parameters()),
    )
    for proxy, adam in zip((base, other), adams):
        proxy.backward(proxy(tensor_for(proxy, data(8, 4))).square().mean())
        adam.step()
        proxy.try_dump()
    result = conclude(compare_dumps(Path(base.dump_path), Path(other.dump_path), LayerRules()))
    assert (result.verdict, "magnifies" in result.reason) == ("inconclusive", True)
    base.dump_grads("a"), other.dump_grads("b")  # with no calls, only the other weights give it a scale
    assert check_grads("a", "b")


def test_an_error_that_following_removed_is_never_lost():
    def record(name, layer, **options):
        proxy = create_model(TorchNet(layer), name, **options)
        assert name == "base" or assign_weight("padiff_dump/base", proxy)
        if name == "coarse":
            proxy.update_black_list(layer)
        proxy(torch.ones(3, 4))
        proxy.try_dump()
        return proxy.dump_path

    base, coarse = record("base", tn.Tanh()), record("coarse", tn.Tanh())
    assert check_report(base, coarse)
    assert not check_report(coarse, record("wrong", tn.Sigmoid(), follow=base))


def test_damaged_and_newer_dumps_are_refused():
    proxy = create_model(tn.Linear(64, 64))
    proxy.try_dump("a"), proxy.try_dump("b")
    file = next(Path("b/layers.tensors").iterdir())
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(InputError, match="checksum"):
        check_weights("a", "b")
    write_sealed(Path("b/layers.calls.json"), {"cinnbisect_layers": 2})
    with pytest.raises(InputError, match="has format 2"):
        check_weights("a", "b")
    with pytest.raises(InputError, match="nowhere does not exist"):
        check_weights("a", "nowhere")


def test_two_processes_and_the_command():
    script = ROOT / "examples" / "layers_record.py"
    for arguments in (["torch"], ["paddle", "1e-3"]):
        done = run(sys.executable, script, *arguments)
        assert done.returncode == 0, done.stderr
    Path("padiff_dump").rename("moved")
    done = cinnbisect("diff", "moved/torch", "moved/paddle", "--out", "out")
    (finding,) = report(Path("out"))["findings"]
    assert (done.returncode, finding["layer"], finding["confirmed"]) == (1, "1", True)
    assert "epsilon is 1e-05 in the base, and 0.001 in the other" in done.stdout
    assert Path("out/report.html").exists()


@pytest.mark.slow
def test_a_compiled_custom_operator():
    Path("op.cc").write_text("""
        #include "paddle/extension.h"
        std::vector<paddle::Tensor> Triple(const paddle::Tensor& x) { return {x + x + x}; }
        PD_BUILD_OP(triple).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(Triple));
    """)
    from paddle.utils.cpp_extension import load

    triple = load("triple_op", ["op.cc"], build_directory=str(Path.cwd())).triple
    models = TorchNet(glue=lambda x: x * 2), PaddleNet(glue=triple)
    assert small_models.compared(*models, api=True, diff_phase="forward").findings[0].kernels == ["triple"]
