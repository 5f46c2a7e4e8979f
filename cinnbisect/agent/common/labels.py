"""Names for what goes into a call and comes out of it. Paddle's own names vary by run, and these do not.

A label is a prefix and a place, as in ``output:0`` or ``param:linear_0.w_0``. The last three prefixes below
stand before another label, as in ``grad:input:1``.
"""

from __future__ import annotations

INPUT, PARAM, OUTPUT = "input:", "param:", "output:"
SAVED = "saved:"  # what the forward program keeps for the backward program
SENT = "sent:"  # what the program hands to another process or to Python code, in the middle of a call
GRAD = "grad:"
STATE = "state:"  # an input as the call leaves it
EARLIER = "earlier:"  # an output of the call before, as this call leaves it
EXECUTOR_PROGRAM = "Executor program"  # stands for a name, since no function is behind such a program

_AROUND = {GRAD: "the gradient of {}", STATE: "{} after the call", EARLIER: "{} of the call before"}
_BEFORE = {INPUT: "input {}", PARAM: "parameter {}", OUTPUT: "output {}", SENT: "what it hands to {}"}


def variance_beside(label: str) -> str:
    """If a label is that of a running mean, as Paddle names them, return that of the variance."""
    for mean, variance in (("mean", "variance"), (".w_1", ".w_2")):
        if label.startswith(STATE) and label.endswith(mean):
            return label.removesuffix(mean) + variance
    return ""


def describe_label(label: str) -> str:
    kind, colon, rest = label.partition(":")
    if kind + colon in _AROUND:
        return _AROUND[kind + colon].format(describe_label(rest))
    return _BEFORE[kind + colon].format(rest.partition("#")[0]) if kind + colon in _BEFORE else label
