import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.formats.foreign.pir_json import PirModel, read_model
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value
from cinnbisect.probe.inputs import get_inputs, write_inputs

MODEL = PirModel(inputs={"x": Value("float32", (-1, 4))})
X = np.arange(8, dtype="float32").reshape(2, 4)


def refusal(file=None, shapes=(), model=MODEL):
    with pytest.raises(InputError) as caught:
        get_inputs(model, file, 0, shapes)
    return str(caught.value)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": X}, "no array named 'x': it holds image, and the model takes x float32[-1,4]"),
        ({"x": X.T}, "has the shape [4, 2], but the model takes [-1, 4]"),
        ({"x": X[0]}, "has the shape [4], but"),
        ({"x": X.astype("float64")}, "has the dtype float64, but the model takes float32"),
        ({"x": X.astype(object)}, "has the dtype object"),
    ],
)
def test_a_wrong_name_shape_or_dtype_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    assert message in refusal(tmp_path / "in.npz")


@pytest.mark.parametrize("array", [np.asfortranarray(X), X.astype(">f4")])
def test_any_memory_order_gives_the_same_numbers(tmp_path, array):
    np.savez_compressed(tmp_path / "in.npz", x=array)
    assert get_inputs(MODEL, tmp_path / "in.npz", 0, []).arrays["x"].tobytes() == X.tobytes()


def test_a_traced_input_goes_by_its_arguments_name(tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    model = PirModel(inputs={"_jst.0.x.0": MODEL.inputs["x"]})
    inputs = get_inputs(model, tmp_path / "in.npz", 0, [])
    assert (list(inputs.arrays), inputs.notices) == (["_jst.0.x.0"], [])


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 4)}
        )
    assert "more than the limit" in refusal(tmp_path / "in.npz")
    assert "more than the limit" in refusal(shapes=["x=99999999999,4"])


def test_other_files_are_named(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert "numpy.savez(FILE, x=ARRAY)" in refusal(tmp_path / "x.npy")
    assert "No such file" in refusal(tmp_path / "absent.npz")


@given(st.data())
def test_a_damaged_file_is_refused_or_reads_right(tmp_path, data):
    buffer = io.BytesIO()
    data.draw(st.sampled_from([np.savez, np.savez_compressed]))(buffer, x=X)
    content = bytearray(buffer.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    (tmp_path / "in.npz").write_bytes(content)
    try:
        assert get_inputs(MODEL, tmp_path / "in.npz", 0, []).arrays["x"].tobytes() == X.tobytes()
    except InputError as error:
        assert "in.npz" in str(error)


@pytest.mark.parametrize("text", ["x=3,4", "x:3x4", "3,4", "x=[3, 4]", "x = (3，4)", "3 4"])
def test_shapes_are_read_as_people_write_them(text):
    assert get_inputs(MODEL, None, 0, [text]).arrays["x"].shape == (3, 4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (["x=-1,4"], "sizes above zero"),
        (["y=3,4"], "names no input"),
        (["x=3,4", "3,4"], "given twice"),
        (["x=3,4,1"], "the model takes [-1, 4]"),
    ],
)
def test_bad_shapes_are_named(shapes, message):
    assert message in refusal(shapes=shapes)


@given(st.text("x=:,[] 0134-", max_size=8))
def test_any_shape_text_fits_or_is_refused(text):
    try:
        assert get_inputs(MODEL, None, 0, [text]).arrays["x"].shape[1:] == (4,)
    except InputError as error:
        assert "--shape" in str(error)


def test_generated_inputs_follow_the_seed_and_read_back(models, tmp_path):
    model = read_model(models / "text" / "inference.json")
    first, again, other = (get_inputs(model, None, seed, ["ids=200,5"]).arrays for seed in (1, 1, 2))
    assert (first["ids"] == again["ids"]).all() and (first["ids"] != other["ids"]).any()
    assert set(first["ids"].flat) == set(range(50))  # the embedding's rows
    write_inputs(first, tmp_path / "in.npz")
    back = get_inputs(model, tmp_path / "in.npz", 0, []).arrays
    assert (back["shift"].dtype.name, back["shift"].tobytes()) == ("bfloat16", first["shift"].tobytes())
