import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from saved_files import diff, tensor_bytes
from support import SAMPLES, cinnbisect, run

from cinnbisect.formats.foreign.paddle_tensor import read_tensor, read_tensors
from cinnbisect.model.errors import InputError

pytestmark = pytest.mark.usefixtures("own_directory")

ARRAYS = arrays(
    st.sampled_from(["float32", "int64", "bool", "complex64"]), array_shapes(min_dims=0, min_side=0)
)


def test_every_sample_that_paddle_wrote():
    directory = SAMPLES / "tensors"
    expected, paths = np.load(directory / "expected.npz"), sorted(directory.glob("*.tensor"))
    assert len(paths) == 19
    for path in paths:
        tensor, wanted = read_tensor(path), expected[path.stem]
        assert tensor.dtype == (
            path.stem if path.stem.startswith(("bfloat", "float8")) else wanted.dtype.name
        )
        np.testing.assert_array_equal(tensor.array().astype(wanted.dtype), wanted, strict=True)


@given(st.lists(ARRAYS, min_size=1, max_size=3), st.data())
def test_records_come_back_and_a_cut_one_is_an_error(written, data):
    path, content = Path("t"), b"".join(map(tensor_bytes, written))
    path.write_bytes(content)
    for tensor, array in zip(read_tensors(path), written, strict=True):
        np.testing.assert_array_equal(tensor.array(), array, strict=True)
    path.write_bytes(content[: -data.draw(st.integers(1, len(tensor_bytes(written[-1])) - 1))])
    with pytest.raises(InputError, match="truncated"):
        read_tensors(path)


@given(st.integers(0, 25), st.binary(min_size=1, max_size=9))
def test_a_damaged_header_is_refused_or_still_fits(position, noise):
    content = bytearray(tensor_bytes(np.ones((2, 3), "float32")))
    content[position : position + len(noise)] = noise
    Path("t").write_bytes(content)
    with contextlib.suppress(InputError):
        assert read_tensor(Path("t")).array().nbytes <= len(content)


def test_the_command_compares_files_and_refuses_a_truncated_one():
    first, second = np.arange(6, dtype="float32"), np.ones(2, "int64")
    Path("a").write_bytes(tensor_bytes(first) + tensor_bytes(second))
    Path("b").write_bytes(tensor_bytes(first) + tensor_bytes(second * 2))
    Path("c").write_bytes(tensor_bytes(first)[:-1])
    assert diff("a", "a").verdict == "match"
    assert [finding.kernels for finding in diff("a", "b").findings] == [["tensor 1"]]
    done = cinnbisect("diff", "a", "c")
    assert (done.returncode, "c is not a whole Paddle tensor: it is truncated" in done.stderr) == (2, True)


def test_neither_framework_is_imported():
    code = "import sys, cinnbisect.saved_tensors.compare, cinnbisect.layers; "
    code += "print({'paddle', 'torch'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
