"""Pairing layers and copying weights, on real models."""

import itertools

import numpy as np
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
    pn,
    sgd,
    tensor_for,
    tn,
)

from cinnbisect.layers import InputError, add_special_init, assign_weight, create_model
from cinnbisect.layers.capture import copy_weights

IMAGE, SEQUENCE, IDS = data(2, 4, 5, 5), data(2, 3, 4), np.array([[1, 0, 3]])
RECURRENT = {"batch_first": True, "bidirectional": True}
KINDS = {
    "linear": (lambda: tn.Linear(4, 4), lambda: pn.Linear(4, 4), SEQUENCE),
    "conv": (lambda: tn.Conv2d(4, 4, 3, groups=2), lambda: pn.Conv2D(4, 4, 3, groups=2), IMAGE),
    "conv1d": (lambda: tn.Conv1d(3, 2, 2), lambda: pn.Conv1D(3, 2, 2), SEQUENCE),
    "deconv": (lambda: tn.ConvTranspose2d(4, 4, 2), lambda: pn.Conv2DTranspose(4, 4, 2), IMAGE),
    "embedding": (lambda: tn.Embedding(4, 4), lambda: pn.Embedding(4, 4), IDS),
    "sparse": (lambda: tn.Embedding(4, 4, sparse=True), lambda: pn.Embedding(4, 4, sparse=True), IDS),
    "batch norm": (lambda: tn.BatchNorm2d(4), lambda: pn.BatchNorm2D(4), IMAGE),
    "layer norm": (lambda: tn.LayerNorm([3, 4]), lambda: pn.LayerNorm([3, 4]), SEQUENCE),
    "group norm": (lambda: tn.GroupNorm(2, 4), lambda: pn.GroupNorm(2, 4), IMAGE),
    "instance norm": (lambda: tn.InstanceNorm2d(4, affine=True), lambda: pn.InstanceNorm2D(4), IMAGE),
    "prelu": (lambda: tn.PReLU(4), lambda: pn.PReLU(4), IMAGE),
    "attention": (
        lambda: tn.MultiheadAttention(4, 2, batch_first=True),
        lambda: pn.MultiHeadAttention(4, 2),
        SEQUENCE,
    ),
    "lstm": (lambda: tn.LSTM(4, 4, 2, **RECURRENT), lambda: pn.LSTM(4, 4, 2, "bidirect"), SEQUENCE),
    "gru": (lambda: tn.GRU(4, 4, 2, **RECURRENT), lambda: pn.GRU(4, 4, 2, "bidirect"), SEQUENCE),
    "encoder": (
        lambda: tn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
        lambda: pn.TransformerEncoderLayer(4, 2, 8, 0.0),
        SEQUENCE,
    ),
}


@pytest.fixture(autouse=True)
def _seeded():
    small_models.seed()
    yield
    copy_weights.SPECIAL_INITS.clear()


def scramble(model):
    draw = np.random.default_rng(2)
    for weight in model.state_dict().values():
        if "float" in str(weight.dtype) and weight.ndim:
            values = draw.uniform(0.2, 1, list(weight.shape)).astype("float32")
            weight.copy_(torch.tensor(values)) if isinstance(weight, torch.Tensor) else weight.set_value(
                values
            )


@pytest.mark.parametrize(("kind", "way"), list(itertools.product(KINDS, [(0, 1), (1, 0), (1, 1)])))
def test_copied_weights_give_the_same_outputs_and_training(kind, way):
    base, other = (KINDS[kind][side]() for side in way)
    arrays = [KINDS[kind][2]] * (3 if kind == "attention" else 1)
    scramble(base)
    assert assign_weight(base, other)
    outputs = []
    for model in (base, other):
        model.eval()
        output = model(*(tensor_for(model, array) for array in arrays))
        outputs.append((output[0] if isinstance(output, tuple) else output).detach().numpy())
        model.train()
    np.testing.assert_allclose(*outputs, rtol=1e-4, atol=1e-5)
    result = compared(base, other, *arrays, optimizers=sgd(base, other), steps=2, auto_init=False)
    assert result.verdict == "match", (result.reason, result.findings)


def test_time_major_attention_against_batch_first():
    class Theirs(tn.Module):
        def __init__(self):
            super().__init__()
            self.attention = tn.MultiheadAttention(4, 2)

        def forward(self, x):
            x = x.transpose(0, 1)
            return self.attention(x, x, x)[0].transpose(0, 1)

    class Ours(pn.Layer):
        def __init__(self, heads):
            super().__init__()
            self.mha = pn.MultiHeadAttention(4, heads)

        def forward(self, x):
            return self.mha(x)

    assert compared(Theirs(), Ours(2), SEQUENCE).verdict == "match"
    assert blamed(compared(Theirs(), Ours(1), SEQUENCE)) == [("mha", "forward")]


class Renamed(pn.Layer):
    """Defined in another order than it runs in."""

    def __init__(self, names, activation=paddle.tanh):
        super().__init__()
        self.names, self.activation = names, activation
        for name in reversed(names):
            setattr(self, name, pn.Linear(4, 4))

    def forward(self, x):
        first, second = (getattr(self, name) for name in self.names)
        return second(self.activation(first(x)))


@pytest.mark.parametrize("names", [("0", "2"), ("a", "b"), ("2", "3")])
def test_layers_pair_by_name_or_by_running_order(names):
    base, other = tn.Sequential(tn.Linear(4, 4), tn.Tanh(), tn.Linear(4, 4)), Renamed(names)
    assert compared(base, other, optimizers=sgd(base, other), steps=2).verdict == "match"
    (finding,) = compared(base, Renamed(names, paddle.sin)).findings
    assert "no counterpart was found for the base's 1 (Tanh)" in finding.note


def test_wrappers_and_idle_layers_on_one_side():
    base = tn.Sequential(tn.Linear(4, 3), tn.ReLU(), tn.Linear(3, 2), tn.Sigmoid())
    other = pn.Sequential(
        pn.Sequential(pn.Linear(4, 3), pn.Dropout(0.0), pn.ReLU()),
        pn.Identity(),
        pn.Linear(3, 2),
        pn.Sigmoid(),
    )
    assert compared(base, other).verdict == compared(other, base).verdict == "match"


def test_weights_that_cannot_be_paired_are_explained_and_nothing_is_copied(capsys):
    base, other = TorchNet(tn.Linear(4, 4, bias=False)), PaddleNet(pn.Linear(4, 4))
    before = other.last.weight.numpy()
    assert assign_weight(base, other) is False
    assert "only the base has middle (Linear) with weight [4, 4]" in capsys.readouterr().out
    np.testing.assert_array_equal(other.last.weight.numpy(), before)
    result = compared(base, other)
    assert result.verdict == "inconclusive"
    assert "only the other has middle (Linear) with weight [4, 4], bias [4]" in result.reason


def test_an_unused_layer_on_one_side_needs_the_black_list():
    base, other = TorchNet(), create_model(PaddleNet())
    other.model.spare = pn.Linear(4, 4)
    assert compared(base, other).verdict == "inconclusive"
    other.update_black_list(other.model.spare)
    assert compared(base, other).verdict == "match"


def shifted_pair():
    """Two models that agree, though their middles differ inside."""
    middles = [
        pn.Sequential(PaddleFunction(lambda x, n=n: x + n), PaddleFunction(lambda x, n=n: x - n))
        for n in (1, 2)
    ]
    return [create_model(PaddleNet(middle)) for middle in middles]


@pytest.mark.parametrize(
    ("mark", "verdict"),
    [
        (lambda p: None, "mismatch"),
        (lambda p: p.update_black_list(p.model.middle), "match"),
        (lambda p: p.update_black_list([p.model.middle], "sublayers"), "match"),
        (lambda p: p.update_black_list(p.model.middle, "self"), "mismatch"),
        (lambda p: p.update_black_list_with_class(PaddleFunction), "match"),
        (lambda p: p.update_white_list(p.model.middle), "match"),
        (lambda p: p.update_white_list(p.model.middle, "all"), "mismatch"),
        (lambda p: p.update_white_list_with_class(pn.Linear), "match"),
        (lambda p: p.set_layer_map([p.model.middle]), "match"),
    ],
)
def test_lists_and_maps_choose_what_is_compared(mark, verdict):
    proxies = shifted_pair()
    for proxy in proxies:
        mark(proxy)
    assert compared(*proxies).verdict == verdict


def test_bad_lists_and_maps():
    base, other = shifted_pair()
    with pytest.raises(InputError, match="not a layer of PaddleNet"):
        base.update_black_list(other.model.middle)
    with pytest.raises(InputError, match="self, sublayers, all"):
        base.update_white_list(base.model.middle, "every")
    base.set_layer_map([base.model.middle])
    assert compared(base, other).reason == "the layer maps have 1 and 0 entries"


def test_unassigned_weights_stay():
    base, other = TorchNet(), create_model(PaddleNet())
    before = other.model.first.weight.numpy()
    other.update_unassigned_weights_list([other.model.first])
    assert assign_weight(base, other)
    np.testing.assert_array_equal(other.model.first.weight.numpy(), before)
    np.testing.assert_array_equal(other.model.last.weight.numpy(), base.last.weight.detach().numpy().T)


@pytest.mark.parametrize("mapping", ["none", "auto", "set"])
def test_a_special_init_copies_an_unknown_layout(mapping):
    class Turned(pn.Layer):
        def __init__(self):
            super().__init__()
            self.matrix = self.create_parameter([4, 4])

        def forward(self, x):
            return x @ self.matrix.T

    class Plain(tn.Linear):
        pass

    base, other = create_model(TorchNet(Plain(4, 4, bias=False))), create_model(PaddleNet(Turned()))
    assert compared(base, other).verdict == "mismatch"
    add_special_init(
        "torch", "Plain", "paddle", "Turned", lambda a, b: b.matrix.set_value(a.weight.detach().numpy())
    )
    for proxy, place in ((base, "base"), (other, "raw")):
        if mapping != "none":
            proxy.auto_layer_map(place) if mapping == "auto" else proxy.set_layer_map([proxy.model.middle])
    result = compared(base, other, optimizers=sgd(base.model, other.model), steps=2)
    assert result.verdict == "match"
    assert result.notices == ["the weights of these mapped or listed layers were not compared: middle"]
