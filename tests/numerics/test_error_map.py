import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.model.tensor import CHUNK, ArrayTensor, Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.numerics.error_map import error_map


def map_of(shape, where, value=9.0, dtype="float32"):
    base = np.ones(shape, dtype)
    other = base.copy()
    other[where] = value
    return error_map(ArrayTensor(base), ArrayTensor(other), Tolerance())


@pytest.mark.parametrize(
    ("shape", "where", "pattern"),
    [
        ((100,), np.s_[96:], ["a tail: exactly the last 4 elements, from position 96"]),
        ((CHUNK * 2,), np.s_[1::32], ["a stride: one element in 32 from position 1 to 524,257"]),
        ((8, 70), np.s_[:, 64:], ["only at the last 6 indices of axis 1"]),
        ((4, 1, 6, 9), np.s_[:, :, 2], ["only at index 2 of axis 2"]),
        ((6, 10), np.s_[2], ["one run: every element from position 20 to 29", "only at index 2 of axis 0"]),
        ((9, 50), np.s_[1::3], ["only at indices 1 to 7 in steps of 3 of axis 0"]),
        ((9, 50), ([1, 3, 8], [7, 40, 12]), ["3 elements, with no exact tail, row or stride"]),
        ((9, 50), np.s_[3, 4], ["a single element is off"]),
        ((), (), ["every element is off"]),
    ],
)
def test_patterns(shape, where, pattern):
    assert map_of(shape, where).pattern == pattern


@pytest.mark.parametrize("dtype", ["int64", "bool", "float16", "complex64"])
def test_other_dtypes(dtype):
    found = map_of((2, 3), (1, 2), 0, dtype)
    assert (found.cells, found.worst[0].index) == ([bytes(3), bytes([0, 0, 100])], (1, 2))


def test_nothing_off_gives_no_map():
    assert map_of((2, 3), (1, 2), 1.00001) is None
    assert map_of((0, 3), ()) is None


def test_nan_is_worst_and_one_element_shows_in_a_large_tensor():
    found = map_of((700, 700), ([0, 699], [0, 699]), [1e9, np.nan])
    assert [(element.index, element.other) for element in found.worst] == [
        ((699, 699), "nan"),
        ((0, 0), "1e+09"),
    ]
    assert np.argwhere(list(map(list, found.cells))).tolist() == [[0, 0], [63, 127]]


@given(
    array_shapes(min_dims=0, max_dims=4, max_side=7) | st.just((3, 301, 300)),
    st.integers(0, 99),
    st.floats(0, 1),
)
def test_the_map_agrees_with_the_comparator(shape, seed, share):
    rng = np.random.default_rng(seed)
    off = np.asarray(rng.random(shape) < share)
    base, other = ArrayTensor(np.ones(shape)), ArrayTensor(1 + off * (1 + rng.random(shape)))
    found, seen = error_map(base, other, Tolerance()), compare(base, other, Tolerance())
    assert (found is None) == seen.agrees
    if found:
        assert (found.off, found.worst[0]) == (seen.off, seen.worst)
        largest = np.sort(other.array()[off])[::-1][:8]
        assert [float(element.other) for element in found.worst] == largest.tolist()
        for axis in (axis for axis, size in enumerate(shape) if 1 < size <= 128):
            expected = np.moveaxis(off, axis, 0).reshape(shape[axis], -1).mean(axis=1)
            assert list(found.axes[axis]) == pytest.approx(100 * expected, abs=1.001)


class Constant(Tensor):
    def __init__(self, value):
        self.dtype, self.shape, self._chunk = "float32", (64, CHUNK), np.full(CHUNK, value, "float32")

    def chunks(self):
        return iter([self._chunk] * 64)


def test_memory_stays_below_one_tensor():
    tracemalloc.start()
    found = error_map(Constant(1), Constant(2), Tolerance())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(map(min, found.cells)) == 100
    assert peak < 64 * CHUNK * 4 / 2
