import math

import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.agent.common.store import TensorStore
from cinnbisect.formats.run_files import TensorEntry
from cinnbisect.formats.tensor_files import TensorFiles
from cinnbisect.model.tensor import CHUNK, ArrayTensor
from cinnbisect.numerics.compare import compare


def judge(base, other, **tolerance):
    return compare(ArrayTensor(np.asarray(base)), ArrayTensor(np.asarray(other)), Tolerance(**tolerance))


def rms(values):
    return math.sqrt(sum(v * v for v in values) / max(len(values), 1))


def scale_by_definition(values):
    mask, rest = [v for v in values if abs(v) >= 1000], [abs(v) for v in values if abs(v) < 1000]
    one_sign = len({v > 0 for v in mask}) == 1
    apart = one_sign and rest and min(map(abs, mask)) >= 10 * max(rest)
    return max(rms(rest), 1) if apart else rms(values)


pairs = arrays.arrays("float32", st.tuples(st.just(2), st.integers(1, 12)), elements=st.floats(width=32))


@given(pairs, st.sampled_from([0.0, 1e-3, 0.5]), st.sampled_from([None, 0.0, 1.0]))
def test_the_count_is_that_of_the_definition(pair, rtol, atol):
    base, other = (side.tolist() for side in pair)
    finite = [value for value in base if math.isfinite(value)]
    limit = rtol * scale_by_definition(finite) if atol is None else atol

    def agree(b, a):
        if math.isfinite(a) and math.isfinite(b):
            return abs(a - b) <= limit + rtol * abs(b)
        return a == b or (math.isnan(a) and math.isnan(b))

    found = judge(*pair, rtol=rtol, atol=atol)
    assert found.off == sum(not agree(*element) for element in zip(base, other))
    assert found.agrees == (found.off == 0)


@given(pairs, st.sampled_from([None, 0.25]))
def test_the_needed_tolerance_is_the_smallest_that_passes(pair, atol):
    needed = judge(*pair, atol=atol).needed_rtol
    assert judge(*pair, rtol=1e30 if needed is None else needed * 1.001, atol=atol).agrees == (
        needed is not None
    )
    if needed and needed > 1e-30:
        assert not judge(*pair, rtol=needed * 0.999, atol=atol).agrees


def test_the_worst_element_is_found_across_chunks():
    base = np.ones((3, CHUNK), "float32")
    other = base.copy()
    other[0, 5], other[2, 7] = 1.5, 4
    found = judge(base, other)
    assert (found.off, found.worst.index, found.worst.other, found.max_abs) == (2, (2, 7), "4.0", 3)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("float32").min])
def test_a_mask_hides_no_error_beside_it(mask):
    base = np.float32([0.5, -1.5, mask, mask])
    found = judge(base, base + np.float32([0.25, 0, 0, 0]))
    assert (found.off, found.worst.index) == (1, (0,))


def test_large_values_that_are_no_mask_set_the_scale():
    base = np.linspace(0, 1e5, 1000, dtype="float32")
    assert judge(base, base + 1).agrees


def test_tiny_gradients_are_judged_at_their_own_scale():
    assert not judge(np.float32([1e-20, 2e-20]), np.float32([2e-20, 4e-20])).agrees


def test_shapes_and_dtypes_are_never_broadcast_or_cast():
    assert judge(np.ones((1, 3)), np.ones(3)).base_type == "float64[1,3]"
    assert not judge(np.ones(3, "float32"), np.ones(3)).agrees
    assert judge(np.ones((0, 3)), np.ones((0, 3))).agrees


def test_integers_are_exact_at_any_size_and_tolerance():
    assert not judge([2**60], [2**60 + 1], rtol=0.5).agrees
    assert not judge(True, False).agrees


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16, np.complex64])
def test_narrow_and_complex_types_are_compared_as_numbers(dtype):
    base = np.array([0.0, 1, 2]).astype(dtype)
    assert judge(base, np.array([-0.0, 1, 2]).astype(dtype)).agrees
    assert judge(base, np.array([0.0, 1, 4]).astype(dtype)).max_abs == 2


@given(st.integers(0, 299_999), st.sampled_from([0.01, -0.01, np.nan, np.inf]), st.booleans())
def test_a_summary_reveals_one_wrong_element_and_passes_rounding(
    tmp_path_factory, place, error, base_is_whole
):
    directory = tmp_path_factory.mktemp("store")
    store, files = TensorStore(directory, budget=100_000), TensorFiles(directory)

    def summarized(array):
        return files.open(msgspec.convert(store.put(array, "float32"), TensorEntry), directory)

    base = np.random.default_rng(0).standard_normal(300_000, np.float32)
    rounded = base * np.float32(1 + 2e-7)
    wrong = rounded.copy()
    wrong[place] += error
    reference = ArrayTensor(base) if base_is_whole else summarized(base)
    healthy, faulty = (compare(reference, summarized(side), Tolerance()) for side in (rounded, wrong))
    assert (healthy.agrees, healthy.summarized) == (True, True)
    assert (faulty.agrees, faulty.off) == (False, 1)
