"""Finding and checking a model's files. No Paddle runs, but for the export."""

import codecs
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS

from cinnbisect.formats.foreign import pir_json
from cinnbisect.formats.foreign.paddle_tensor import read_tensors
from cinnbisect.formats.foreign.pir_json import read_model
from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Value
from cinnbisect.probe.model_files import is_model, open_model, write_parameters
from cinnbisect.probe.tensor_table import parse_ids


@pytest.fixture
def path(models, tmp_path):
    return shutil.copytree(models / "two_scales", tmp_path / "模型 v1.2") / "inference.json"


def ops_of(document):
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def edit(path, op, change):
    document = json.loads(path.read_text())
    change(next(found for found in ops_of(document) if found["#"] == op))
    path.write_text(json.dumps(document))


def refusal(path):
    with pytest.raises(InputError) as caught:
        open_model(path)
    return str(caught.value)


def test_a_model_is_found_by_file_prefix_or_directory(path):
    (path.parent / "config.json").write_text("{}")
    for given_path in (path, path.with_suffix(""), path.with_suffix(".pdiparams"), path.parent):
        assert is_model(given_path)
        model = open_model(given_path)
        assert (model.path, model.program.inputs) == (path, {"x": Value("float32", (-1, 4))})


def test_scripts_are_not_models(path):
    for name in ("inference", "train.py", "run.sh"):
        (path.parent / name).touch()
        assert not is_model(path.parent / name)
    assert not is_model(path.parent / "absent")


def test_two_models_in_a_directory_are_both_named(path):
    for suffix in (".json", ".pdiparams"):
        shutil.copy(path.with_suffix(suffix), path.with_name(f"other{suffix}"))
    assert "several models: inference.json, other.json" in refusal(path.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_an_editor_saved_reads_the_same(path, encoding):
    before = read_model(path)
    path.write_bytes(
        json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n").encode(encoding)
    )
    assert read_model(path) == before
    assert not before.text.startswith(codecs.BOM_UTF8)


def test_missing_parameters_are_an_error(path):
    path.with_suffix(".pdiparams").unlink()
    assert "needs 6 parameters, but" in refusal(path) and "inference.pdiparams is missing" in refusal(path)


def test_parameters_that_do_not_belong_are_an_error(path, models):
    parameters = path.with_suffix(".pdiparams")
    whole = parameters.read_bytes()
    parameters.write_bytes(whole[:-4])
    assert "truncated" in refusal(path)
    shutil.copy(models / "convs" / "inference.pdiparams", parameters)
    assert "needs 6 parameters" in refusal(path) and "holds 4" in refusal(path)
    parameters.write_bytes(whole)
    path.write_text(path.read_text().replace("[4,6]", "[6,4]"))
    assert "linear_0.w_0 as float32[6,4]" in refusal(path)


def test_only_a_recurrent_layers_state_may_be_unsaved(path, models):
    assert len(open_model(models / "text").program.scratch) == 1
    edit(path, "p", lambda op: op.update(OA=[0, 0, 1]))
    assert len(read_model(path).parameters) == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b'{"name": "package"}', "not a PIR model"),
        (b"[1, 2]", "not a PIR model"),
        (b"hello", "is not JSON"),
        (b"\x89PNG\xff\xfe\r\n", "is not JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"[" * 100_000, "nests deeper"),
        (b'{"base_code": {"magic": "pir", "version": 4}, "program": {"regions": 3}}', "program is malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named_for_what_they_are(path, content, message):
    path.write_bytes(content)
    assert message in refusal(path) and str(path) in refusal(path)


def test_the_size_is_limited(path, monkeypatch):
    monkeypatch.setattr(pir_json, "MAX_BYTES", 100)
    assert "larger than the limit" in refusal(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("1.save_combine", "touches files"),
        ("1.load_combine", "touches files"),
        ("1.read_file", "touches files"),
        ("1.py_func_", "runs other code"),
        ("1.c_allreduce_sum_", "talks to other processes"),
        ("pd_op.read_file", "not one of Paddle's plain ops"),
        ("onednn_op.fc", "not one of Paddle's plain ops"),
    ],
)
def test_ops_that_reach_outside_are_refused_even_in_a_region(path, name, message):
    inner = {"#": name, "A": [], "I": [], "O": []}
    edit(path, "1.sin", lambda op: op.update(regions=[{"blocks": [{"ops": [inner]}]}]))
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda op: op.update(I=[{"%": 777}]), "reads the value 777, which no op before it makes"),
        (lambda op: op.update(I=[{"%": op["O"][0]["%"]}]), "which no op before it makes"),
        (lambda op: op["O"][0].update({"%": 1}), "the id 1 is given to two values"),
    ],
)
def test_dangling_cyclic_and_repeated_ids_are_refused(path, change, message):
    edit(path, "1.sin", change)
    assert message in refusal(path)


def test_paddle_never_sees_a_call_stack_that_names_files(path):
    frame = {"#": "0.a_str", "D": '  File "private.txt", line 1'}
    edit(
        path,
        "1.sin",
        lambda op: op["A"].append({"N": "op_callstack", "AT": {"#": "0.a_array", "D": [frame]}}),
    )
    assert b"private.txt" not in read_model(path).text


def test_ids_are_read_as_people_write_them(path):
    model = open_model(path)
    assert parse_ids(["%3", "1,2，3", "5-7"], model) == [3, 1, 2, 5, 6, 7]
    for word in ("x", "", "7-5", "0"):
        with pytest.raises(InputError):
            parse_ids([word], model)


@given(st.data())
def test_every_prefix_is_called_truncated(models, tmp_path, data):
    whole, path = (models / "text" / "inference.json").read_bytes(), tmp_path / "cut.json"
    path.write_bytes(whole[: data.draw(st.integers(1, len(whole.rstrip()) - 1))])
    assert "truncated" in refusal(path)


JUNK = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(["p", "1.fetch", "1.data"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("#%DAIO"), inner, max_size=2),
    max_leaves=3,
)


@given(st.data())
def test_damage_anywhere_is_refused_or_leaves_a_sound_graph(models, tmp_path, data):
    document = json.loads((models / "text" / "inference.json").read_text())
    holder = data.draw(st.sampled_from(ops_of(document)))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], (dict, list)) and holder[key] and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(JUNK)
    (tmp_path / "damaged.json").write_text(json.dumps(document))
    try:
        model = read_model(tmp_path / "damaged.json")
    except InputError as error:
        assert "damaged.json" in str(error)
    else:
        assert {n for value in model.values.values() for n in value.operands} <= {0, *model.values}


OLD = TESTS / "data" / "faults" / "old_format_model" / "model"


def test_an_old_model_is_read_as_it_is():
    for given_path in (OLD, OLD / "inference", OLD / "inference.pdmodel", OLD / "inference.pdiparams"):
        model = open_model(given_path)
        assert model.is_old and model.program.text == (OLD / "inference.pdmodel").read_bytes()
        assert model.program.inputs == {"x": Value("float32", (-1, 3, -1, -1))}
        assert list(model.program.outputs) == ["sigmoid_0.tmp_0"]
        assert model.program.parameters["conv2d_0.w_0"] == Value("float32", (8, 3, 3, 3))


def test_an_old_model_may_only_compute(tmp_path):
    path = shutil.copytree(OLD, tmp_path / "old") / "inference.pdmodel"
    path.write_bytes(path.read_bytes().replace(b"\x1a\x04relu", b"\x1a\x04save"))
    assert "holds the op save, which touches files" in refusal(path)


@given(st.data())
def test_a_damaged_old_model_is_read_or_refused_by_name(tmp_path_factory, data):
    content, path = (
        bytearray((OLD / "inference.pdmodel").read_bytes()),
        tmp_path_factory.mktemp("old") / "m.pdmodel",
    )
    start = data.draw(st.integers(0, len(content)))
    content[start : data.draw(st.sampled_from([start + 1, None]))] = data.draw(st.binary(max_size=12))
    path.write_bytes(content)
    assert str(path) in refusal(path)  # at the latest for its missing parameters


def test_parameters_are_written_as_paddle_writes_them(models, tmp_path):
    original = models / "text" / "inference.pdiparams"
    write_parameters([tensor.array() for tensor in read_tensors(original)], tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == original.read_bytes()
