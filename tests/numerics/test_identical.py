import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.model.tensor import CHUNK, DTYPES, ArrayTensor
from cinnbisect.numerics.identical import identical, identical_sets


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex128"])
def test_nan_equals_nan_and_zero_equals_minus_zero(dtype):
    first, second, third = (
        ArrayTensor(np.array(numbers).astype(DTYPES[dtype]))
        for numbers in ([np.nan, 0.0, 1], [-np.nan, -0.0, 1], [np.nan, 0.0, 1.01])
    )
    assert identical(first, second) and not identical(first, third)


def test_shape_and_dtype_count_and_layout_does_not():
    array = np.arange(6, dtype="int32").reshape(2, 3)
    others = array.T.copy().T, array.reshape(3, 2), array.view("uint32"), np.int32(0)
    assert [identical(ArrayTensor(array), ArrayTensor(other)) for other in others] == [True] + [False] * 3


@given(st.lists(st.sampled_from([None, 1, CHUNK - 1, CHUNK, CHUNK + 4]), min_size=1, max_size=5))
def test_one_element_anywhere_sets_a_tensor_apart(places):
    tensors = {ArrayTensor(np.zeros(CHUNK + 5, "int8")): place for place in places}
    for tensor, place in tensors.items():
        tensor.array()[[] if place is None else place] = 1
    expected = {tuple(tensor for tensor in tensors if tensors[tensor] == place) for place in places}
    assert set(map(tuple, identical_sets(list(tensors)))) == expected
