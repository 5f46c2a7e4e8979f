"""The one rule for rounding, on programs that NumPy runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.rounding import Experiments, Nudge

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((64, 32), np.float32), RNG.standard_normal((32, 16), np.float32)


def judge(program, inputs, actual, label="output:0", **options):
    """Return the difference that is left, if any, and how often the program ran again."""
    given, runs = {name: (array, array.dtype.name) for name, array in inputs.items()}, []

    def results(found):
        array = np.asarray(program(**{name: array for name, (array, _) in found.items()}))
        return {label: (array, array.dtype.name)}

    def run(nudge):
        runs.append(nudge)
        return results({name: nudge(copy) for name, copy in given.items()})

    experiments = Experiments(results(given), run, inputs=lambda: given, **options)
    return experiments.unexplained({label: (actual, actual.dtype.name)}).get(label), len(runs)


def in_float64(program, inputs):
    return np.asarray(program(**{name: array.astype("float64") for name, array in inputs.items()}), "float32")


def layer(x, w):
    return np.tanh(x) @ w


def test_plain_rounding_needs_no_experiment():
    assert judge(layer, {"x": X, "w": W}, in_float64(layer, {"x": X, "w": W})) == (None, 0)


@given(st.integers(0, 1000), st.sampled_from([1.0, 1e3]))
def test_a_more_precise_kernel_is_never_wrong(seed, offset):
    def normalise(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / np.sqrt(np.abs((x * x).mean(-1, keepdims=True) - mean * mean) + 1e-3)

    x = np.random.default_rng(seed).standard_normal((8, 40), np.float32) + np.float32(offset)
    assert judge(normalise, {"x": x}, in_float64(normalise, {"x": x}))[0] is None


def test_a_value_that_passed_through_float16_is_no_rounding_unless_the_user_says_so():
    narrowed = np.tanh(X).astype("float16").astype("float32") @ W
    assert judge(layer, {"x": X, "w": W}, narrowed)[0].within_tolerance
    assert judge(layer, {"x": X, "w": W}, narrowed, tolerance=Tolerance(1e-3)) == (None, 0)


@pytest.mark.parametrize("rate", [1e-3, 1e-5])
def test_an_update_is_held_to_its_change(rate):
    def update(weight, gradient):
        return weight - np.float32(rate) * gradient

    inputs = {"weight": X, "gradient": X[::-1].copy()}
    assert judge(update, inputs, in_float64(update, inputs), saturates=False)[0] is None
    assert judge(update, inputs, X.copy(), saturates=False)[0].off.mean() > 0.5


@pytest.mark.parametrize("huge_rows", [1, 28])
def test_rows_of_zeros_beside_huge_rows_are_wrong(huge_rows):
    def gradient(x, dy):
        return x.T @ dy

    inputs = {"x": X * np.where(np.arange(32) < huge_rows, 1e8, 1).astype("float32"), "dy": X[:, :16].copy()}
    cut = in_float64(gradient, inputs)
    assert judge(gradient, inputs, cut, "grad:param:w", saturates=False)[0] is None
    cut[-2:] = 0
    assert judge(gradient, inputs, cut, "grad:param:w", saturates=False)[0].off.sum() == 2 * 16


def test_a_jump_at_a_threshold_excuses_its_own_elements_alone():
    x = X.copy()
    x[0, 0] = 0.3 + 1e-7

    def step(x):
        return np.where(x > np.float32(0.3), x + 5, x * 2)

    crossed = step(x)
    crossed[0, 0] = 0.6
    assert judge(step, {"x": x}, crossed)[0] is None
    crossed[1, 1] += 1
    assert np.argwhere(judge(step, {"x": x}, crossed)[0].off).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "program", [lambda x: (x == 3) * x, lambda x: np.floor(x), lambda x: np.round(x / 2)]
)
def test_moving_whole_numbers_excuses_no_fault_in_a_program_that_tests_them(program):
    labels = (np.arange(48, dtype="float32") % 6).reshape(6, 8)
    wrong = program(labels) + np.float32(1) * (labels == 3)
    assert judge(program, {"x": labels}, wrong)[0].off.sum() == 8


def test_where_runs_are_dear_a_plain_fault_is_not_tested_again():
    wrong = layer(X, W) * np.float32(1.1)
    assert [judge(layer, {"x": X, "w": W}, wrong, thrifty=thrifty)[1] for thrifty in (True, False)] == [6, 14]


def test_what_one_call_has_shown_spares_the_next_its_experiments():
    def amplify(x):
        return np.sin(x * np.float32(2000))

    shown, actual = {}, in_float64(amplify, {"x": X * np.float32(1)})
    assert [judge(amplify, {"x": X}, actual, shown=shown) for _ in range(2)] == [(None, 2), (None, 0)]


def test_a_nudge_keeps_equal_elements_equal_and_moves_by_each_dtypes_own_step():
    for dtype, step in (("float32", 16 * 2.0**-23), ("float16", 2.0**-10)):
        values = np.tile(X[0], 2).astype(dtype)
        moved = Nudge(16, 0)((values, dtype))[0]
        assert (moved[:32] == moved[32:]).all()
        assert step / 2 < np.abs(moved.astype("float64") / values - 1).max() <= 1.5 * step


@pytest.mark.parametrize(("shift", "is_wrong"), [(2e-8, False), (2e-5, True)])
def test_a_running_mean_near_zero_is_judged_at_the_scale_of_its_terms(shift, is_wrong):
    mean, variance = np.full(8, 3e-7, "float32"), np.ones(8, "float32")
    expected = {"state:param:bn.w_1": (mean, "float32"), "state:param:bn.w_2": (variance, "float32")}
    experiments = Experiments(expected, lambda nudge: expected)
    assert (
        bool(experiments.unexplained({"state:param:bn.w_1": (mean + np.float32(shift), "float32")}))
        == is_wrong
    )
