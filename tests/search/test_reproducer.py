"""A reproducer's text and its inputs, without Paddle. The faults here are fakes: plain predicates."""

import ast
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cinnbisect.agent.common import agreement
from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.rounding import Experiments
from cinnbisect.agent.common.trial_results import compare_results
from cinnbisect.model.tensor import DTYPES, ArrayTensor
from cinnbisect.numerics.compare import compare
from cinnbisect.runner.profiles import load_profile
from cinnbisect.search.inputs import generated, of_calls, smaller
from cinnbisect.search.journal import TrialOutcome
from cinnbisect.search.reproducer import MAX_LINES, FaultCheck, literal, of_ops
from cinnbisect.search.static import edits
from cinnbisect.search.static.case import FunctionCase

X = ArrayTensor(np.ones((2, 3), "float32"))


def saved_program(compiler="none", gradients=False, inputs=1, **rest):
    names = [f"x{number}" for number in range(inputs)]
    fields = {
        "profile": load_profile("static").replace(compiler=compiler, prim=gradients),
        "plugin": {"file": "mine.py", "function": "compile"},
        "device": "cpu",
        "parameters": names[:1],
        "trainable": names * gradients,
        "backward": not gradients,
    }
    calls, rest = (
        [dict.fromkeys(names, X)] * 3,
        {"about": "", "env": {"A": "1"}, "files": {"program.json": b""}} | rest,
    )
    return of_ops("executor", fields, dict.fromkeys(names, (-1, 3)), calls, None, **rest)


def check(kind="values", bfloat16=False):
    return FaultCheck(TrialOutcome("bad", kind), {"out0": (0.1, 0.1)} if kind == "values" else {}, bfloat16)


def test_text_stays_text_in_a_reproducer():
    data = {'a"\n\\': ["中文 🙂", (1, 2.5, True)]}
    assert ast.literal_eval(literal(data)) == data


@pytest.mark.parametrize("compiler", ["none", "passes", "cinn", "mine.py:compile"])
def test_the_longest_forms_of_a_reproducer_are_python_and_fit(compiler, tmp_path):
    for kind, gradients in itertools.product(["values", "type", "signal", "error", "hang"], [False, True]):
        reproducer = saved_program(compiler, gradients, inputs=30)
        reproducer = type(reproducer)(**vars(reproducer) | {"inputs": generated(reproducer.inputs, bool)})
        assert reproducer.write(tmp_path, check(kind, bfloat16=kind == "values")) <= MAX_LINES
        ast.parse((tmp_path / "repro.py").read_text())
        ast.parse(reproducer.script(check(kind), test="add"))


def test_a_secret_variable_and_constants_do_not_pass_unseen():
    reproducer = saved_program(
        env={"HF_TOKEN": "abcd1234", "A": "1"}, files={"program.json": b'"1.assign_value_"'}
    )
    assert 'os.environ.update({"A": "1"})' in reproducer.script(check())
    assert reproducer.recorded == ["x0", "the program's constants"]


def script_functions(bfloat16):
    tree = ast.parse(saved_program().script(check(bfloat16=bfloat16)))
    found = {"np": np, "print": lambda _: None}
    functions = [node for node in tree.body if getattr(node, "name", "") in ("differs", "numbers")]
    exec(compile(ast.Module(functions, []), "repro.py", "exec"), found)
    return found


DIFFERS = {bfloat16: script_functions(bfloat16)["differs"] for bfloat16 in (False, True)}


@st.composite
def results(draw):
    """A result and a damaged copy. The elements include masks, NaN and infinities."""
    dtype = draw(st.sampled_from(["float64", "float32", "float16", "bfloat16", "complex64", "int64", "bool"]))
    special = st.sampled_from([0, -1e4, -1e9, np.nan, np.inf, -np.inf] if "float" in dtype else [0])
    shape = draw(st.sampled_from([(), (1,), (6,), (3, 4)]))
    elements = st.integers(-400, 400).map(lambda n: n / 97)
    base = draw(arrays(float, shape, elements=st.one_of(elements, elements, special)))
    other, at = base.copy(), draw(st.integers(0, base.size - 1))
    size = draw(st.sampled_from([0, 1e-9, 1e-6, 1e-4, 3e-3, 0.05, 2, 1000]))
    other.flat[at] = draw(
        st.one_of(st.just(other.flat[at] + size), st.just(other.flat[at] * (1 + size)), special)
    )
    other = other.reshape(-1) if draw(st.integers(0, 9)) == 9 else other
    with np.errstate(all="ignore"):
        return dtype, base.astype(DTYPES[dtype]), other.astype(DTYPES[dtype])


@settings(max_examples=400)
@given(results(), st.sampled_from([Tolerance(), Tolerance(rtol=0.01), Tolerance(0.0, 0.1)]))
def test_the_comparator_the_watch_and_a_reproducer_agree(pair, tolerance):
    dtype, base, other = pair
    verdict = not compare(ArrayTensor(base), ArrayTensor(other), tolerance).agrees
    left, right = (
        a.view("uint16") if dtype == "bfloat16" else a for a in (base, other)
    )  # as Paddle has them
    expected, actual = {"output:0": (left, dtype)}, {"output:0": (right, dtype)}
    # The watch, on a program whose results rounding does not move.
    seen = Experiments(expected, lambda _: expected, tolerance).unexplained(actual)
    assert any(not difference.within_tolerance for difference in seen.values()) == verdict
    (trial,) = compare_results(expected, actual, tolerance)
    assert bool(trial["error"]) == verdict
    assert DIFFERS[dtype == "bfloat16"]("out0", left, right, trial["rtol"], trial["atol"]) == verdict


def values_of(inputs):
    return {name: x.array(seed) for seed, (name, x) in enumerate(inputs.items())}


def reduced(fault, **recorded):
    def shows(inputs):
        return fault(**values_of(inputs))

    inputs = of_calls([{name: ArrayTensor(np.array(array)) for name, array in recorded.items()}])
    return smaller(generated(inputs, shows), shows)


@pytest.mark.parametrize(
    ("recorded", "fault"),
    [
        (np.full(64, 71234.0), lambda x: x.min() > 1e4),
        (np.array([0.0, 3.7] * 32), lambda x: (x == 0).any()),
        (np.arange(64) * 9, lambda x: x.max() > 100),
    ],
    ids=["large", "zero", "index"],
)
def test_a_fault_that_needs_a_kind_of_value_gets_generated_ones(recorded, fault):
    (x,) = reduced(fault, x=recorded).values()
    assert x.draw is not None
    assert x.shape[0] <= 16


def test_only_the_part_of_the_input_that_the_fault_needs_stays_recorded():
    x = np.arange(64.0).reshape(16, 4) + 0.123
    found = reduced(lambda x, w: x.shape[1] == len(w) and 62.123 in x, x=x, w=np.full((4, 32), 0.777))
    assert found["x"].recorded.array().tolist() == x[14:, 2:].tolist()
    assert (found["x"].draw, found["w"].draw is None, found["w"].shape) == (None, False, (2, 2))


def test_a_weight_stays_the_same_in_all_calls():
    calls = [{"x": ArrayTensor(np.full(2, call)), "w": ArrayTensor(np.ones(2))} for call in range(2)]
    assert list(of_calls(calls)) == ["x", "w", "x in call 0"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_the_line_that_generates_an_input_gives_its_stored_form(dtype, shape):
    (x,) = generated(of_calls([{"x": ArrayTensor(np.ones(shape, DTYPES[dtype]))}]), bool).values()
    drawn = eval(x.as_python(7))
    assert (agreement.as_numbers(drawn, dtype).shape, drawn.dtype) == (shape, x.array(7).dtype)
    assert drawn.tobytes() == x.array(7).tobytes()


def test_data_in_a_functions_arguments_is_replaced_and_settings_stay():
    code = "def calls(to_static):\n    yield f('NCHW', 1e-05, 8, {!r}, {}, {}, token={!r})"
    case = FunctionCase(code.format("my diary", 71234.5, [101, 7, 8, 9, 5, 3], "abcd1234"), {})
    plain = edits.with_plain_literals(edits.without_secrets(case), kept=())
    assert plain.code == code.format("text", 1.0, [1] * 6, "REDACTED")
