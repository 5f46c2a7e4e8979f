"""Run every op of a kernel's body in NumPy, and as Paddle's own op. Print what differs, or has no case."""

import json

import numpy as np
import paddle

from cinnbisect.agent.workers.from_body import build_body
from cinnbisect.model.graph import Node, Value
from cinnbisect.numerics.body_ops import RULES
from cinnbisect.numerics.run_body import run_op

X = np.float32([[-2.5, -0.75, 0.5, 7.25], [1.5, 7.25, -0.125, 2.5], [0, 3.5, 3.5, -9]])
Y = np.float32([[2, -0.75, 3, -2], [0.5, 1, 4, -1], [-3, 2, 3.5, 0.25]])
N, M = np.int64([[7, -7, 7, -7, 0, 6]]), np.int64([[2, 2, -2, -2, 5, 3]])
FLOAT_TO_FLOAT = """abs ceil cos cosh exp expm1 floor log log10 log1p log2 reciprocal sign sin sinh sqrt
    square tan tanh trunc asin acos atan asinh acosh atanh erf rsqrt sigmoid relu relu6 assign"""
ARITHMETIC = ["add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum"]
COMPARISONS = ["equal", "not_equal", "greater_equal", "less_equal", "greater_than", "less_than"]
ROWS, ALL = {"axis": [-1], "keepdim": True}, {"axis": [], "keepdim": False}

# The name, the attributes, the result's dtype and the operands.
CASES = [
    *((name, {}, "float32", X) for name in FLOAT_TO_FLOAT.split()),
    *((name, {}, a.dtype.name, a, b) for name in ARITHMETIC for a, b in [(X, Y), (N, M)]),
    *((name, {}, "float32", X, Y) for name in ("atan2", "elementwise_pow")),
    *((name, {}, "bool", X, Y) for name in COMPARISONS),
    *((name, {}, "bool", np.float32([1, np.inf, np.nan])) for name in ("isnan", "isinf", "isfinite")),
    *((f"logical_{name}", {}, "bool", X > 0, Y > 0) for name in ("and", "or", "xor")),
    *((f"bitwise_{name}", {}, "int64", N, M) for name in ("and", "or", "xor")),
    *((f"reduce_{name}", p, "float32", X) for name in ("sum", "max", "min", "prod") for p in (ROWS, ALL)),
    *((name, p, "int64", X) for name in ("argmax", "argmin") for p in (ROWS, ALL)),
    *((name, ROWS, "bool", X > 0) for name in ("all", "any")),
    *(("round", {"decimals": decimals}, "float32", X) for decimals in (0, 1)),
    *(("cast", {}, dtype, X) for dtype in ("int32", "bool", "float64")),
    *(("scale", {"scale": 3.0, "bias": 2.0, "bias_after_scale": b}, "float32", X) for b in (True, False)),
    *(("divide", {}, "float32", a, b) for a, b in [(X, Y), (N, M)]),
    ("logical_not", {}, "bool", X > 0),
    ("bitwise_not", {}, "int64", N),
    ("where", {}, "float32", X > 0, X, Y),
    ("variance", ROWS, "float32", X),
    ("pow", {"y": 3.0}, "float32", X),
    ("isclose", {"rtol": 0.3, "atol": 0.0, "equal_nan": False}, "bool", X, Y),
    ("arange", {"start": 2, "end": -7, "step": -2}, "int64"),
    ("arange", {"start": 0.5, "end": 2.0, "step": 0.25}, "float32"),
    ("full", {"shape": [2, 3], "value": 1.5}, "float32"),
    ("reshape", {"shape": [0, 2, -1]}, "float32", X),
    ("broadcast", {"out_shape": [2, 3, 6]}, "int64", N),
    ("transpose", {"perm": [1, 0]}, "float32", X),
    ("reverse", {"axis": [1]}, "float32", X),
    ("tril", {"diagonal": 1}, "float32", X),
    ("concat", {"axis": -1}, "float32", X, Y),
    ("slice", {"axes": [0, 1], "starts": [1, -3], "ends": [2, 99], "decrease_axis": [0]}, "float32", X),
    ("gather", {"axis": 1}, "float32", X, np.int64([3, 0])),
    ("gather_nd", {}, "float32", X, np.int64([[2, 1], [0, 3]])),
]
# These take as a tensor what decides the result's shape, so they are compared with the eager op.
EAGER = [
    ("squeeze", lambda x, axes: paddle.squeeze(x, axes.tolist()), N, np.int64([0, 1])),
    ("unsqueeze", lambda x, axes: paddle.unsqueeze(x, axes.tolist()), X, np.int64([0, -1, 2])),
    ("expand", paddle.expand, N, np.int64([3, -1])),
    ("one_hot", paddle.nn.functional.one_hot, np.int64([2, 0]), np.int64(4)),
    ("arange", paddle.arange, np.int64([1]), np.int64([8]), np.int64([3])),
    *(
        (name, lambda x, a, name=name: getattr(paddle, name)(x, a.tolist()), X, np.int64([1]))
        for name in ("sum", "max", "min", "prod")
    ),
]


def in_numpy(name, params, dtype, operands):
    return run_op(Node(f"pd_op.{name}", params=params), list(map(np.asarray, operands)), Value(dtype, (-1,)))


def in_paddle(name, params, result, operands):
    slots = list(range(len(operands)))
    node = {"name": f"pd_op.{name}", "params": params, "inputs": slots, "outputs": [len(slots)]}
    types = [(array.dtype.name, list(array.shape)) for array in (*operands, result)]
    program, places = build_body({"values": types, "inputs": dict(enumerate(slots)), "nodes": [node]})
    wanted = program.global_block().ops[places[len(slots)][0]].result(0)
    return paddle.static.Executor().run(program, dict(zip(map(str, slots), operands)), [wanted])[0]


def differs(ours, theirs):
    return ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-5, 1e-7, equal_nan=True)


wrong = []
for name, function, *operands in EAGER:
    theirs = function(*map(paddle.to_tensor, operands)).numpy()
    wrong += [name] * differs(in_numpy(name, {}, theirs.dtype.name, operands), theirs)
paddle.enable_static()
for name, params, dtype, *operands in CASES:
    ours = in_numpy(name, params, dtype, operands)
    try:
        wrong += [f"{name} of {dtype}"] * differs(ours, in_paddle(name, params, ours, operands))
    except Exception as error:
        wrong.append(f"{name}: {error}")
print(json.dumps({"wrong": wrong, "untested": sorted(RULES.keys() - {case[0] for case in CASES + EAGER})}))
