"""A small training script for the campaign. ``CAMPAIGN`` holds the trial's settings as JSON.

Beside the compiled function it runs the same code eagerly, so that the campaign knows without cinnbisect
whether a fault changed the loss, and whether a healthy run drifted.
"""

import copy
import json
import os

import numpy as np
import paddle
from paddle import nn

TRIAL = json.loads(os.environ["CAMPAIGN"])
WIDTH, ROWS, ODD_ROWS = 16, TRIAL["rows"], 5


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, mask, turns):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        h = self.first((x - mean) * paddle.rsqrt(variance.abs() + 1e-3)) * TRIAL["gain"]
        if TRIAL["python_op"]:
            h = h + 0 * count_rows(x)
        squashed = paddle.tanh(h)
        gate = paddle.exp(squashed)
        h = gate * self.second(gate * squashed)
        if TRIAL["dropout"]:
            h = nn.functional.dropout(h, 0.1, training=self.training)
        if TRIAL["loop"]:
            state, turn = h.detach(), paddle.zeros([], "int64")
            while turn < turns:
                state = state + 0.1 * paddle.sin(state)
                turn += 1
            h = h + state.detach()
        scores = self.last(paddle.cos(h))
        return scores - mask


@paddle.static.register_op(name="count", infer_meta=lambda x: x, input_names=["x"], output_names=["y"])
def count_rows(x):
    return x * 0 + len(x)


def loss_of(scores):
    """Class 0 is never masked."""
    return nn.functional.cross_entropy(scores, paddle.zeros([len(scores)], "int64"))


def batch(odd):
    rows = ODD_ROWS if odd else ROWS
    x = TRIAL["offset"] + rng.standard_normal((rows, WIDTH))
    x = np.round(x * 4) + 2048 if TRIAL["counts"] else x
    mask = TRIAL["mask"] * (rng.random((rows, WIDTH)) < 0.4) * (np.arange(WIDTH) > 0)
    return x.astype("float32"), mask.astype("float32")


def call(model, data):
    """Every model sees the same random numbers, and inputs of its own."""
    paddle.seed(TRIAL["seed"] + len(gaps))
    return model(*map(paddle.to_tensor, data), paddle.full([], 4, "int64"))


def distance(ours, theirs):
    ours, theirs = (np.concatenate([np.ravel(part) for part in side]) for side in (ours, theirs))
    return float(np.nan_to_num(np.abs(ours - theirs).max() / np.abs(theirs).max(), nan=1.0))


def note(gap, drift=0.0):
    print("gaps", gap, drift)


def loss_and_gradients(model, outputs):
    loss = sum(map(loss_of, outputs))
    if not model.training:
        return [float(loss)], [np.ones(1)]
    loss.backward()
    return [float(loss)], [np.array(parameter.grad) for parameter in model.parameters()]


def micro_step(calls):
    """Note how far the compiled loss and gradients are from eager mode's."""
    data = [batch(odd) for odd in calls]
    checker.set_state_dict(net.state_dict())
    expected, outputs = [call(checker, part) for part in data], []
    for part, scores in zip(data, expected):
        try:
            outputs.append(call(compiled, part))
        except SystemError:  # one bad batch must not end a long run
            return note(1.0)
        # At once, since a script that has shown a symptom is stopped at its next compiled call.
        note(distance([float(loss_of(outputs[-1]))], [float(loss_of(scores))]))
    ours, right = loss_and_gradients(compiled, outputs), loss_and_gradients(checker, expected)
    alone = loss_and_gradients(drifter, [call(drifter, part) for part in data])
    gaps.append(max(map(distance, ours, right)))
    note(gaps[-1], distance(ours[0], alone[0]))
    return checker.clear_gradients(False)


paddle.seed(TRIAL["seed"])
rng, gaps = np.random.default_rng(TRIAL["seed"]), []
net = Net()
checker, drifter = copy.deepcopy(net), copy.deepcopy(net)  # one takes the net's weights, one trains alone
compiled = paddle.jit.to_static(net, full_graph=True)
optimizer = paddle.optimizer.SGD(TRIAL["rate"], parameters=[*net.parameters(), *drifter.parameters()])
for step in range(TRIAL["steps"]):
    micro_step([[step, turn] == TRIAL["odd_call"] for turn in range(TRIAL["calls"])])
    optimizer.step()
    optimizer.clear_grad(False)
for model in (net, checker, drifter):
    model.eval()
with paddle.no_grad():
    if not TRIAL["forks"]:
        micro_step([TRIAL["odd_call"] == "evaluation"])
    elif not os.fork():
        micro_step([TRIAL["odd_call"] == "evaluation"])
        os._exit(0)
    else:
        os.wait()
