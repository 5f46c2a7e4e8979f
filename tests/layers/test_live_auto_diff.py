"""auto_diff on real Paddle and torch models."""

import copy
import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
from layers import small_models
from layers.small_models import (
    BadTanh,
    PaddleFunction,
    PaddleNet,
    TorchFunction,
    TorchNet,
    blamed,
    compared,
    data,
    inputs,
    pn,
    role,
    sgd,
    tn,
)
from support import ROOT, line_of, report

from cinnbisect.layers import InputError, auto_diff, check_dataloader, create_model


@pytest.fixture(autouse=True)
def _seeded():
    small_models.seed()


@pytest.mark.parametrize("base", [TorchNet, PaddleNet])
@pytest.mark.parametrize("other", [TorchNet, PaddleNet])
def test_identical_models_agree_at_the_default_tolerance(base, other, capsys):
    left, right = base(), other()
    pair = tuple({"x": given[0]} for given in inputs(left, right))
    assert auto_diff(left, right, pair, None, sgd(left, right), steps=3) is True
    assert "steps 0-2" in capsys.readouterr().out
    assert not any("forward" in vars(layer) for layer in (left.first, right.first))


@pytest.mark.parametrize("fault", [lambda x: paddle.tanh(x).flip(0), lambda x: paddle.tanh(x).T])
def test_flipped_and_transposed_outputs_are_named_with_both_lines(fault):
    result = compared(TorchNet(), PaddleNet(PaddleFunction(fault)), data(4, 4))
    assert blamed(result) == [("middle", "forward")]
    assert result.findings[0].confirmed
    lines = [line_of(small_models.__file__, f"the {name} call") for name in ("torch", "Paddle")]
    assert [source.line for source in result.findings[0].sources] == lines


@pytest.mark.parametrize(
    ("mode", "sign", "verdict"), [("mean", 1, "match"), ("mean", -1, "mismatch"), ("abs_mean", -1, "match")]
)
def test_means_are_compared_only_on_request(mode, sign, verdict):
    base, other = TorchFunction(torch.exp), PaddleFunction(lambda x: sign * x.exp().T)
    assert compared(base, other, compare_mode=mode).verdict == verdict


def test_a_fault_at_the_second_step():
    calls = []

    def tiring(x):
        calls.append(1)
        return paddle.tanh(x) + (len(calls) == 2) * 0.01

    base, other = TorchNet(), PaddleNet(PaddleFunction(tiring))
    result = compared(base, other, optimizers=sgd(base, other), steps=3)
    assert [(f.layer, f.step) for f in result.findings] == [("middle", 1)]


def test_a_wrong_layer_gradient():
    other = PaddleNet(PaddleFunction(BadTanh.apply))
    assert blamed(compared(TorchNet(), other)) == [("middle", "backward")]
    assert compared(TorchNet(), other, diff_phase="forward").verdict == "match"
    assert compared(TorchFunction(torch.tanh), PaddleFunction(BadTanh.apply)).verdict == "mismatch"


def test_a_wrong_gradient_is_not_blamed_on_another_reader_of_the_input():
    class Branches(pn.Layer):
        def __init__(self, function):
            super().__init__()
            self.a, self.b, self.c = pn.Sigmoid(), PaddleFunction(function), pn.Softsign()

        def forward(self, x):
            return x + self.a(x) + self.b(x) + self.c(x)

    assert blamed(compared(Branches(paddle.tanh), Branches(BadTanh.apply))) == [("b", "backward")]


@pytest.mark.parametrize("scale", [1.0, 1e-7])
def test_a_small_gradient_is_judged_at_its_own_scale(scale):
    base, other = TorchFunction(lambda x: x * scale), PaddleFunction(lambda x: (x + x - x.detach()) * scale)
    assert blamed(compared(TorchNet(base), PaddleNet(other))) == [("middle", "backward")]


def test_lost_and_frozen_gradients():
    result = compared(TorchNet(), PaddleNet(glue=lambda x: x.detach()))
    assert blamed(result)[0] == ("PaddleNet", "backward")
    other = PaddleNet()
    other.first.bias.stop_gradient = True
    result = compared(TorchNet(), other)
    assert blamed(result) == [("first", "backward")]
    assert "gradient of first.bias" in result.findings[0].note


@pytest.mark.parametrize("single_step", [True, False])
def test_a_layer_that_doubles_its_input(single_step):
    other = PaddleNet(PaddleFunction(lambda x: 2 * x))
    result = compared(TorchNet(tn.Identity()), other, single_step=single_step)
    assert blamed(result) == [("middle", "forward")]


def test_tolerated_errors_add_up_unless_stepping_singly():
    base = tn.Sequential(*(TorchFunction(lambda x: x * 1.0) for _ in range(12)))
    other = pn.Sequential(*(PaddleFunction(lambda x: x * 1.004) for _ in range(12)))
    assert compared(base, other, rtol=0.01).verdict == "inconclusive"
    assert compared(base, other, rtol=0.01, single_step=True).verdict == "match"


def test_errors_below_the_tolerance_do_not_add_up_unseen():
    for count, verdict in ((5, "match"), (60, "inconclusive")):
        base = tn.Sequential(*(TorchFunction(lambda x: x * 1.0) for _ in range(count)))
        other = pn.Sequential(*(PaddleFunction(lambda x: x * 1.00008) for _ in range(count)))
        result = compared(base, other)
        assert (result.verdict, "add up" in result.reason) == (verdict, count == 60)
    assert blamed(compared(base, other, rtol=1e-5))[0] == ("0", "forward")


def test_models_that_return_only_nan_are_no_match():
    assert "only NaN" in compared(TorchNet(), PaddleNet(), data(3, 4) * np.nan).reason


class Tanh(BadTanh):
    @staticmethod
    def backward(ctx, dy):
        return dy * (1 - ctx.saved_tensor()[0] ** 2)


class Careless(PaddleNet):
    def forward(self, x):
        with paddle.set_grad_enabled(not x.stop_gradient):
            return super().forward(x)


def test_making_the_inputs_need_a_gradient_cures_nothing():
    for models in ((TorchNet(), Careless()), (Careless(), TorchNet())):
        assert ("first", "backward") in blamed(compared(*models))


def test_a_second_look_leaves_the_running_statistics_alone():
    base, other = TorchNet(tn.BatchNorm1d(4)), PaddleNet(pn.BatchNorm1D(4), glue=Tanh.apply)
    base.glue = torch.tanh
    assert compared(base, other, steps=2).verdict == "match"
    mean = base.first(torch.tensor(data(3, 4))).mean(0).detach().numpy()
    np.testing.assert_allclose(other.middle._mean.numpy(), mean * (1 - 0.9**2), atol=1e-6)


def test_channels_last_is_named():
    base, other = tn.Conv2d(4, 4, 1), pn.Conv2D(4, 4, 1, data_format="NHWC")
    note = compared(base, other, data(2, 4, 4, 4)).findings[0].note
    assert "data_format is channels first in the base, and channels last in the other" in note


def test_code_between_layers_is_blamed_and_not_the_next_layer():
    result = compared(TorchNet(), PaddleNet(glue=lambda x: x + 1))
    assert (blamed(result), role(result)) == ([("PaddleNet", "forward")], "code")
    assert (result.findings[0].kernels, "lambda x: x + 1" in result.findings[0].source.text) == (
        ["add"],
        True,
    )


def test_a_write_that_autograd_cannot_see():
    def sneaky(x):
        x.data.mul_(2)
        return x

    assert blamed(compared(PaddleNet(pn.Identity()), TorchNet(TorchFunction(sneaky)))) == [
        ("middle", "forward")
    ]


@pytest.mark.parametrize("returned", [True, False])
def test_writes_in_place_keep_their_gradients(returned):
    def net(kind, holder, function):
        class Net(kind):
            def forward(self, x):
                hidden = self.first(x)
                result = self.middle(hidden)
                return self.last(result if returned else hidden)

        return Net(holder(function))

    for other in (
        net(TorchNet, TorchFunction, torch.relu_),
        net(PaddleNet, PaddleFunction, pn.functional.relu_),
    ):
        assert compared(TorchNet(tn.ReLU()), other).verdict == "match"


def test_different_data_losses_weights_and_optimizers_are_each_named():
    base, other = TorchNet(), PaddleNet()
    assert role(compared(base, other, auto_init=False)) == "weights"
    assert role(compared(base, other, loss_fns=[torch.mean, paddle.sum])) == "loss"
    assert role(compared(base, other, optimizers=sgd(base, other, (0.1, 0.2)))) == "optimizer"
    pair = [torch.tensor(data(3, 4))], [paddle.to_tensor(data(3, 4) + 1)]
    assert auto_diff(base, other, pair, out="out") is False
    found = report(Path("out"))
    assert found["details"]["layers"]["findings"][0]["role"] == "inputs"


def test_an_optimizer_may_be_a_callable():
    base, other = TorchNet(), PaddleNet()
    optimizers, start = sgd(base, other), base.last.bias.clone()
    assert compared(base, other, optimizers=[o.step for o in optimizers], steps=2).verdict == "match"
    assert not torch.equal(start, base.last.bias)
    assert compared(base, other, optimizers=[optimizers[0].step, lambda: None]).verdict == "mismatch"


def test_gradients_that_cancel_raise_no_alarm_even_under_adam():
    base = tn.Sequential(
        tn.Conv2d(3, 8, 3), tn.BatchNorm2d(8), tn.Flatten(), tn.LayerNorm(288), tn.Softmax(1)
    )
    other = pn.Sequential(
        pn.Conv2D(3, 8, 3), pn.BatchNorm2D(8), pn.Flatten(), pn.LayerNorm(288), pn.Softmax(1)
    )
    optimizers = torch.optim.Adam(base.parameters()), paddle.optimizer.Adam(parameters=other.parameters())
    for losses in (None, [torch.mean, paddle.mean]):
        result = compared(base, other, data(4, 3, 8, 8), loss_fns=losses, optimizers=optimizers, steps=3)
        assert result.verdict == "match", (result.reason, result.findings)


def test_sums_that_a_batch_norm_cancels_are_only_rounding():
    """The first norm centres the second one's running mean, and the last undoes any scale before it."""
    base = tn.Sequential(
        tn.BatchNorm2d(4), tn.BatchNorm2d(4), tn.Conv2d(4, 4, 1, groups=4), tn.BatchNorm2d(4, 1e-12)
    )
    other = pn.Sequential(
        pn.BatchNorm2D(4), pn.BatchNorm2D(4), pn.Conv2D(4, 4, 1, groups=4), pn.BatchNorm2D(4, epsilon=1e-12)
    )
    assert compared(base, other, data(4, 4, 9, 9)).verdict == "match"


def test_a_weights_gradient_may_round_more_than_an_output():
    for error, verdict in ((5e-4, "match"), (5e-3, "mismatch")):
        other = PaddleNet()
        other.last.weight.register_hook(lambda grad, error=error: grad * (1 + error))
        assert compared(TorchNet(), other).verdict == verdict


def test_a_wrong_momentum_shows_in_the_running_statistics():
    result = compared(TorchNet(tn.BatchNorm1d(4)), PaddleNet(pn.BatchNorm1D(4, momentum=0.1)))
    assert (blamed(result), role(result)) == ([("middle", "backward")], "statistics")
    assert "momentum is 0.9 in the base, and 0.1 in the other" in result.findings[0].note


def test_dropout_is_never_a_match_across_frameworks():
    base, other = create_model(TorchNet(tn.Dropout(0.5))), create_model(PaddleNet(pn.Dropout(0.5)))
    result = compared(base, other)
    assert result.verdict == "inconclusive"
    assert "middle (Dropout, forward) draws random numbers" in result.reason
    assert compared(PaddleNet(pn.Dropout(0.5)), other).verdict == "match"
    base.toggle_dropout(), other.toggle_dropout()
    assert compared(base, other).verdict == "match"


def test_bfloat16():
    base = tn.Sequential(TorchFunction(lambda x: x.bfloat16()), TorchFunction(lambda x: x.flip(0)))
    cast = PaddleFunction(lambda x: x.astype("bfloat16"))
    for order, verdict in (([2, 1, 0], "match"), ([0, 1, 2], "mismatch")):
        pick = PaddleFunction(lambda x, order=order: x.astype("float32")[order].astype("bfloat16"))
        assert compared(base, pn.Sequential(cast, pick)).verdict == verdict
    assert (
        compared(TorchNet().bfloat16(), TorchNet().bfloat16(), torch.ones(3, 4).bfloat16()).verdict == "match"
    )


def test_models_without_parameters_or_gradients():
    assert compared(tn.ReLU(), pn.ReLU()).verdict == "match"
    assert compared(tn.ReLU(), pn.Sigmoid()).verdict == "mismatch"
    result = compared(TorchFunction(lambda x: x.argmax(1)), PaddleFunction(lambda x: x.argmax(1)))
    assert (result.verdict, "no gradient was compared" in result.notices[0]) == ("match", True)


@pytest.mark.parametrize(
    ("base", "other", "verdict"),
    [
        (lambda x: None, lambda x: None, "inconclusive"),
        (lambda x: (x * 2, x * 0), lambda x: x * 2, "mismatch"),
        (lambda x: {"a": x * 2, "b": [x * 3]}, lambda x: {"b": [x * 3], "a": x * 2}, "match"),
        (lambda x: (x * 2, 1.0), lambda x: (x * 2, 2.0), "mismatch"),
        (lambda x: x[:0], lambda x: x[:0], "match"),
        (lambda x: x.sum(), lambda x: x.sum(), "match"),
    ],
)
def test_what_a_model_returns(base, other, verdict):
    assert compared(TorchFunction(base), PaddleFunction(other)).verdict == verdict


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_models(full_graph):
    eager = PaddleNet()
    assert (
        compared(eager, paddle.jit.to_static(copy.deepcopy(eager), full_graph=full_graph)).verdict == "match"
    )
    inner = paddle.jit.to_static(pn.Sequential(pn.Linear(4, 4), pn.Sigmoid()), full_graph=full_graph)
    result = compared(PaddleNet(pn.Sequential(pn.Linear(4, 4), pn.Tanh())), PaddleNet(inner))
    assert blamed(result) == [("middle", "forward")]


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_static_function_that_calls_a_layer(full_graph):
    def call(layer, x):
        return layer(x)

    static = paddle.jit.to_static(call, full_graph=full_graph)

    class Mixed(PaddleNet):
        def forward(self, x):
            return self.last(self.middle(static(self.first, x)))

    assert compared(TorchNet(), Mixed()).verdict == "match"


def test_a_model_that_raises():
    with pytest.raises(ZeroDivisionError):
        compared(TorchNet(), PaddleNet(glue=lambda x: 1 / 0))
    result = compared(TorchNet(), PaddleNet(PaddleFunction(lambda x: x[:, :3])))
    assert blamed(result) == [("middle", "forward")]
    assert "then raised" in result.notices[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rtoll": 1}, "no option rtoll. Did you mean rtol"),
        ({"atol": -1}, "zero or more"),
        ({"compare_mode": "stric"}, "strict, mean, abs_mean"),
        ({"diff_phase": "all"}, "forward, backward, both"),
        ({"steps": 0}, "1 or more"),
        ({"loss_fns": [len]}, "must be a pair"),
        ({"optimizers": [1, 2]}, "callable"),
    ],
)
def test_bad_options(options, message):
    base, other = TorchNet(), PaddleNet()
    with pytest.raises(InputError, match=message):
        auto_diff(base, other, inputs(base, other), **options)


def test_a_model_is_not_compared_with_itself():
    model = PaddleNet()
    with pytest.raises(InputError, match="deep copy"):
        compared(model, paddle.jit.to_static(model))


def test_api_calls_narrow_a_finding_down():
    softmax = pn.functional.softmax

    def torch_glue(x):
        x = torch.sigmoid(x * 2)
        return tn.functional.softmax(x, 1)

    def paddle_glue(x):
        x = pn.functional.sigmoid(x + x + 0)
        return pn.functional.softmax(x, 0)  # the wrong axis

    (finding,) = compared(TorchNet(glue=torch_glue), PaddleNet(glue=paddle_glue), api=True).findings
    assert (finding.ops, finding.kernels) == (["softmax"], ["softmax"])
    assert finding.sources[-1].text.endswith("# the wrong axis")
    assert (
        compared(TorchNet(glue=lambda x: x * 2), PaddleNet(glue=lambda x: x + x), api=True).verdict == "match"
    )
    assert pn.functional.softmax is softmax


def test_a_custom_operator_with_a_wrong_gradient(monkeypatch):
    monkeypatch.setenv("PADIFF_API_CHECK", "ON")
    result = compared(
        TorchNet(glue=lambda x: torch.tanh(x) * 3), PaddleNet(glue=lambda x: BadTanh.apply(x) * 3)
    )
    assert [(f.phase, f.ops, f.kernels) for f in result.findings] == [("backward", ["tanh"], ["BadTanh"])]


def test_a_third_party_function(monkeypatch):
    monkeypatch.setattr(small_models, "fused", lambda x: x.exp().sin(), raising=False)
    monkeypatch.setenv("PADDLE_THIRDPARTY_API", "layers.small_models.fused")
    result = compared(TorchNet(glue=torch.cos), PaddleNet(glue=lambda x: small_models.fused(x)), api=True)
    assert result.findings[0].kernels == ["fused"]


def test_data_loaders(capsys):
    rows = data(6, 3)
    ours = paddle.io.DataLoader(paddle.io.TensorDataset([paddle.to_tensor(rows)]), batch_size=2)

    def theirs(array):
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(array)), batch_size=2)

    assert check_dataloader(theirs(rows), ours)
    assert not check_dataloader(theirs(rows[[0, 1, 3, 2, 4, 5]]), ours)
    assert "batch 1, item 0" in capsys.readouterr().out
    assert not check_dataloader(theirs(rows[:4]), ours)
    assert not check_dataloader([], [])
    assert not check_dataloader([{"text": "a", "x": rows}], [{"x": rows, "text": "b"}])
    assert check_dataloader([np.float32(1)], [np.float32(1.01)], rtol=0.1)


@pytest.mark.parametrize("fault", [None, "epsilon", "padding", "padding mode"])
def test_resnet18(fault):
    example = runpy.run_path(str(ROOT / "examples" / "layers_resnet.py"))
    base, other = paddle.vision.models.resnet18(), example["TorchResNet18"]()
    if fault == "epsilon":
        other.layer3[0].bn1.eps = 1e-3
    elif fault:
        changed = {"padding": 0} if fault == "padding" else {"padding": 1, "padding_mode": "reflect"}
        other.layer3[0].conv2 = tn.Conv2d(256, 256, 3, bias=False, **changed)
    result = compared(base, other, data(2, 3, 64, 64))
    wanted = {None: [], "epsilon": ["layer3.0.bn1"]}.get(fault, ["layer3.0.conv2"])
    assert [finding.layer for finding in result.findings] == wanted
    assert result.verdict == ("mismatch" if fault else "match")
    assert not fault or f"{fault.replace(' ', '_')} is" in result.findings[0].note
