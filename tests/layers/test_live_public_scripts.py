"""PaDiff as public scripts call it, and the ports that its users report."""

import functools
import json
import runpy
import sys
from pathlib import Path

import paddle
import pytest
import torch
from layers import small_models
from layers.small_models import (
    PaddleFunction,
    PaddleNet,
    TorchNet,
    blamed,
    compared,
    data,
    inputs,
    pn,
    sgd,
    tn,
)
from paddle.nn.functional import silu
from support import TESTS, report

from cinnbisect import layers
from cinnbisect.layers import InputError, LayerMap, assign_weight, auto_diff, create_model

IMAGE = data(2, 4, 5, 5)


@pytest.fixture(autouse=True)
def _seeded():
    small_models.seed()


@pytest.mark.parametrize(
    "command",
    [
        *(f"padiff_real_calls {call}" for call in ("auto_weights", "show_log", "options", "nested")),
        *(f"padiff_instance_norm {a} {b}" for a in ("pooled", "plain") for b in ("default", "affine")),
    ],
)
def test_reported_scripts(command, monkeypatch, capsys):
    name, *arguments = command.split()
    directory = TESTS / "data/reports" / name
    assert json.loads((directory / "truth.json").read_text())["expect"] == "match"
    monkeypatch.setattr(sys, "argv", ["model.py", *arguments])
    runpy.run_path(str(directory / "model.py"))
    assert capsys.readouterr().out.endswith("ANSWER True\n")


@pytest.mark.parametrize(
    ("command", "layer", "texts"),
    [
        ("port_recompute", "blocks.1.0", ["the other gives its weight and bias no gradient"]),
        ("port_recompute optimizers", "blocks.1.0", ["the other gives its weight and bias no gradient"]),
        ("port_lstm_layout 3", "rnn", ["(batch_first=False)", "(time_major=False)"]),
        ("port_lstm_layout 7", "rnn", ["(batch_first=False)", "(time_major=False)"]),
        ("port_resize_one", "PaddleNet", ["model.py:17,30   h = paddle.nn.functional.interpolate(h,"]),
    ],
)
def test_reported_faults(command, layer, texts, monkeypatch, capsys):
    name, *arguments = command.split()
    directory = TESTS / "data/faults" / name
    truth = json.loads((directory / "truth.json").read_text())
    monkeypatch.setattr(sys, "argv", ["model.py", *arguments])
    monkeypatch.setattr(layers, "auto_diff", functools.partial(auto_diff, out="out"))
    runpy.run_path(str(directory / "model.py"))
    shown, finding = capsys.readouterr().out, report(Path("out"))["findings"][0]
    assert shown.endswith("ANSWER False\n") and all(text in shown for text in texts), shown
    assert "Also wrong" not in shown
    assert finding["occurrences"] == (2 if name == "port_recompute" else 1)  # which has two such blocks
    assert (finding["layer"], finding["phase"], finding["step"]) == (layer, truth["phase"], 0)
    assert set(truth["lines"]) <= {source["line"] for source in finding["sources"]}


def test_older_arguments_take_effect():
    def agrees(*args, **options):
        models = TorchNet(), PaddleNet(glue=lambda x: x * 1.01)
        return auto_diff(*models, inputs(*models), *args, **options)

    assert not agrees(auto_weights=True, options={"atol": 1e-4})
    assert agrees(auto_weights=True, options={"atol": 0.1}, layer_map={}, loss_fn=None, optimizer=None)
    assert not agrees(auto_weights=False, options={"atol": 0.1})
    assert agrees(True, {"atol": 0.1})
    assert not agrees(False, {"atol": 0.1})
    assert not agrees(atol=0.1, loss_fn=[lambda y: y.sum(), lambda y: y.sum() + 5])
    models = TorchNet(), PaddleNet()
    assert not auto_diff(*models, inputs(*models), optimizer=sgd(*models, (0.1, 0.5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_weights": False, "auto_init": True}, "auto_init was given twice"),
        ({"atol": 1, "options": {"atol": 2}}, "atol was given twice"),
        ({"options": {"atoll": 2}}, "Did you mean atol"),
        ({"options": 3}, "must be a dictionary"),
        ({"layer_map": {tn.Tanh(): pn.Tanh()}}, "a layer of neither model"),
    ],
)
def test_bad_older_arguments(options, message):
    models = TorchNet(), PaddleNet()
    with pytest.raises(InputError, match=message):
        auto_diff(*models, inputs(*models), **options)


def test_a_layer_map_pairs_and_leaves_out():
    base, other = (
        PaddleNet(pn.Sequential(PaddleFunction(lambda x, n=n: x + n), PaddleFunction(lambda x, n=n: x - n)))
        for n in (1, 2)
    )
    maps = [LayerMap() for _ in range(4)]
    maps[0].map = {base.middle: other.middle}
    maps[1].ignore_recursively([base.middle, other.middle])
    maps[2].ignore_class(other, PaddleFunction)
    maps[3].ignore(other.middle)
    assert maps[3].auto(base, other)
    answers = [
        auto_diff(base, other, inputs(base, other), layer_map=layer_map)
        for layer_map in (*maps, {other.middle: base.middle}, None)
    ]
    assert answers == [True, True, True, False, True, False]
    other.spare = pn.Linear(4, 4)
    maps[0].ignore(other.spare)
    assert (assign_weight(base, other), assign_weight(base, other, maps[0])) == (False, True)


def test_show_log(capsys):
    proxy = create_model(PaddleNet())
    proxy.auto_layer_map("raw", show_log=False)
    proxy.auto_layer_map("raw", show_log=True)
    assert capsys.readouterr().out == "Mapped layers of PaddleNet: none\n"


NORMS = {
    "instance": (lambda: tn.InstanceNorm2d(4), lambda: pn.InstanceNorm2D(4)),
    "batch": (lambda: tn.BatchNorm2d(4, affine=False), lambda: pn.BatchNorm2D(4)),
    "group": (lambda: tn.GroupNorm(2, 4, affine=False), lambda: pn.GroupNorm(2, 4)),
    "layer": (lambda: tn.LayerNorm(5, elementwise_affine=False), lambda: pn.LayerNorm(5)),
    "no bias": (lambda: tn.LayerNorm(5, bias=False), lambda: pn.LayerNorm(5)),
    "function": (
        lambda: small_models.TorchFunction(tn.functional.instance_norm),
        lambda: pn.InstanceNorm2D(4),
    ),
}


def around(kind):
    """Each model ends in a norm whose weights have the same shapes, and must be copied to the right place."""
    theirs = tn.Sequential(tn.Conv2d(4, 4, 1), NORMS[kind][0](), tn.Tanh(), tn.InstanceNorm2d(4, affine=True))
    tn.init.uniform_(theirs[3].weight, 2, 3)
    ours = pn.Sequential(
        ("a", pn.Conv2D(4, 4, 1)), ("b", NORMS[kind][1]()), ("c", pn.Tanh()), ("d", pn.InstanceNorm2D(4))
    )
    return theirs, ours


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_with_ones_and_zeros_pairs_with_one_without(kind):
    theirs, ours = around(kind)
    if kind == "function":
        theirs, ours = theirs[:3], pn.Sequential(("a", ours.a), ("b", ours.b), ("c", ours.c))
    for models in ((theirs, ours), (ours, theirs)):
        result = compared(*models, IMAGE)
        assert result.verdict == "match", (result.reason, result.findings)
        assert "weights of ones and zeros in b" in result.notices[0]


def test_such_a_norm_is_still_compared():
    theirs, ours = around("instance")
    ours.b._epsilon = 0.1
    assert blamed(compared(theirs, ours, IMAGE)) == [("b", "forward")]


def test_extra_weights_that_do_something_are_no_match():
    theirs, ours = around("instance")
    trained = compared(theirs, ours, IMAGE, optimizers=sgd(theirs, ours))
    assert trained.verdict == "inconclusive"
    assert "only the other's b (InstanceNorm2D) has weight and bias, which its optimizer" in trained.reason
    assert not assign_weight(theirs, ours)


@pytest.mark.parametrize("mode", ["strict", "mean"])
def test_pooling_what_a_norm_has_centred_leaves_only_rounding(mode):
    theirs = tn.Sequential(tn.Conv2d(4, 4, 1), tn.InstanceNorm2d(4), tn.AdaptiveAvgPool2d(1), tn.Tanh())
    ours = pn.Sequential(pn.Conv2D(4, 4, 1), pn.InstanceNorm2D(4), pn.AdaptiveAvgPool2D(1), pn.Tanh())
    assert compared(theirs, ours, IMAGE, compare_mode=mode).verdict == "match"
    ours[2] = pn.AdaptiveMaxPool2D(1)
    assert blamed(compared(theirs, ours, IMAGE, diff_phase="forward", compare_mode=mode))[0] == (
        "2",
        "forward",
    )


class Imported(PaddleNet):
    def forward(self, x):
        return self.last(silu(self.middle(self.first(x))))


class Unlayered(PaddleNet):
    def forward(self, x):
        return self.last(pn.functional.relu(self.first(x)))


TF, PF = tn.functional, pn.functional


@pytest.mark.parametrize(
    ("base", "other", "note"),
    [
        (TF.gelu, lambda x: PF.relu(x), "the base calls gelu where the other calls relu"),
        (TF.gelu, PF.relu, "the base calls gelu where the other calls relu"),
        (torch.sin, paddle.cos, "the base calls sin where the other calls cos"),
        (TF.gelu, Imported, "the base calls gelu where the other calls silu"),
        (None, Unlayered, "the base calls Tanh where the other calls relu"),
        (lambda x: x.exp() * x, lambda x: x + x.exp(), "the base calls multiply where the other calls add"),
        (lambda x: x.exp(), lambda x: x.exp().sqrt(), "only the other calls sqrt"),
        (TF.leaky_relu, lambda x: PF.leaky_relu(x, 0.2), "both call leaky_relu on the same tensor"),
        (
            lambda x: (y := x.sin()) + torch.ones_like(y),
            lambda x: (y := x.cos()) + paddle.ones_like(y),
            "the base calls sin where the other calls cos",
        ),
    ],
)
def test_the_two_functions_that_differ_are_named(base, other, note):
    model = other() if isinstance(other, type) else PaddleNet(glue=other)
    glue = model.glue
    assert note in compared(TorchNet(glue=base), model, api=True).findings[0].note
    assert model.glue is glue and silu is PF.silu
