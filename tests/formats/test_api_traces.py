import contextlib
import json
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import SAMPLES

from cinnbisect.agent.api.writer import statistics
from cinnbisect.formats.api_trace import TracedTensor
from cinnbisect.formats.foreign import safe_pickle
from cinnbisect.formats.foreign.apex_results import read_details
from cinnbisect.model.errors import InputError
from cinnbisect.ops import draw_inputs
from cinnbisect.ops.replay import choose, open_trace
from cinnbisect.ops.tracing import load_options

NUMBERS = st.sampled_from(["?", "<i4", "<u2", "<f2", ">f4", "<f8", "<c8"])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "file"


@given(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0)), st.integers(2, 5), st.booleans())
def test_arrays_are_read_back(scratch, array, protocol, transposed):
    array = array.T if transposed else array
    scratch.write_bytes(pickle.dumps([True, ("name", array), None, 1.5], protocol))
    flag, (name, found), *rest = safe_pickle.load(scratch)
    assert (flag, name, rest, found.dtype.name, found.shape) == (
        True,
        "name",
        [None, 1.5],
        array.dtype.name,
        array.shape,
    )
    np.testing.assert_array_equal(found, array)


def test_nothing_but_arrays_and_plain_values_is_unpickled(tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    loop, wide = [], [0]
    loop.append(loop)
    for _ in range(12):
        wide = [wide] * 10
    for value in (Command(), np.array([None]), np.array(["text"]), loop, wide, {"a": 1}):
        (tmp_path / "file").write_bytes(pickle.dumps(value))
        with pytest.raises(InputError, match="is not a pickle of arrays"):
            safe_pickle.load(tmp_path / "file")
    assert not (tmp_path / "made").exists()


@given(st.integers(0, 160), st.binary(max_size=3))
def test_a_damaged_pickle_is_read_or_refused(scratch, start, junk):
    content = pickle.dumps(("name", np.ones(2, "float32")), 4)
    scratch.write_bytes(content[:start] + junk + content[start + 1 :])
    with contextlib.suppress(InputError):
        assert isinstance(
            safe_pickle.load(scratch), (tuple, list, str, bytes, int, float, np.ndarray, type(None))
        )


@pytest.mark.parametrize(
    ("name", "calls"), [("trace_real", 12), ("trace_stats", 3), ("trace_stats_paddle26", 3)]
)
def test_paddleapexs_traces_are_read(name, calls):
    trace = open_trace(SAMPLES / f"apex/{name}")
    chosen = choose(trace, [])
    assert len(chosen) == calls and not any(entry.call.skipped for entry in chosen)
    for tensor in (t for entry in chosen for t in (*entry.call.inputs, *entry.call.gradients.values())):
        array = (
            trace.data("rank0_step0", tensor)
            if tensor.pickle
            else draw_inputs.draw(tensor, draw_inputs.generator())
        )
        assert (array.dtype.name, array.shape) == ("float32", tensor.shape)
        assert np.float32(tensor.min) <= array.min() <= array.max() <= np.float32(tensor.max)


def test_a_traces_paths_stay_in_its_directory(tmp_path):
    (tmp_path / "outside.pt").write_bytes(pickle.dumps(("name", np.ones(1, "float32"))))
    tensor = {"type": "paddle.Tensor", "dtype": "FP32", "shape": [1], "real_data_path": "../outside.pt"}
    file = tmp_path / "rank0_step0/forward_rank0_all.json"
    file.parent.mkdir()
    file.write_text(
        json.dumps({f"paddle.abs*{n}": {"args": [tensor], "kwargs": {}} for n in (1, 11)}), "utf-8-sig"
    )
    trace = open_trace(file)
    (chosen,) = choose(trace, ["paddle.abs*1"])
    with pytest.raises(InputError, match="lacks the real data"):
        chosen.data(chosen.call.inputs[0])


WORDS = st.sampled_from(["type", "value", "dtype", "shape", "Max", "paddle.Tensor", "slice", "FP32"])
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x)
)


@given(JSON, JSON)
def test_any_json_is_read_or_refused(scratch, first, second):
    tensor = {"type": "paddle.Tensor", "dtype": "FP32", "shape": [], "Max": second}
    scratch.write_text(
        json.dumps({"paddle.abs*0": {"args": [first, tensor], "kwargs": {}, "dout_list": second}})
    )
    with contextlib.suppress(InputError):
        assert [entry.name for entry in choose(open_trace(scratch), [])] == ["paddle.abs*0"]


@given(st.text(',;"\n *0.5x', max_size=30))
def test_any_table_is_read_or_refused(scratch, text):
    header = "API Name,DEVICE Dtype,小值域错误占比,均方根误差,"
    header += "相对误差最大值,相对误差平均值,误差均衡性,二进制一致错误率"
    scratch.write_text(f"{header}\na*0.forward.output.0,paddle.float16,0,0.25, , , , \n{text}", "utf-8")
    with contextlib.suppress(InputError):
        assert read_details(scratch)["a*0", "forward", 0].figures == {"small_error_rate": 0, "rmse": 0.25}


@given(arrays.arrays(st.sampled_from(["?", "i1", "i8", "f2", "f8"]), st.integers(1, 30)))
def test_drawn_inputs_stay_in_the_recorded_range(array):
    tensor = TracedTensor(**statistics(array, array.dtype.name) | {"shape": array.shape})
    drawn = draw_inputs.draw(tensor, draw_inputs.generator("call"))
    assert (drawn.dtype, drawn.shape) == (array.dtype, array.shape) and np.isfinite(drawn).all()
    assert tensor.min is None or tensor.min <= float(drawn.min()) <= float(drawn.max()) <= tensor.max


def test_paddleapexs_configuration_is_read(tmp_path, monkeypatch):
    (tmp_path / "ops.yaml").write_text("target_op:\n  - paddle.add\nignored_op:\ntarget_class:\n")
    (tmp_path / "tool.yaml").write_text(
        'op_target_path: ops.yaml\ndump_root_path: "./dump"\ndump_mode: "random"\ntarget_step: [0, 1, 5]\n'
        "Async_dump: False\nremote_path: /far\nprofile_mode: True\ndump_unique: False\nsplit_dump: True\n"
    )
    monkeypatch.setenv("APEX_CONFIG_PATH", str(tmp_path / "tool.yaml"))
    options = load_options(None)
    assert (options.targets, options.ignored, options.steps) == (["paddle.add"], [], [[0, 1], [5, 5]])
    assert (options.out, options.real_data, options.unique) == ("./dump", False, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target_steps: [0]", "Did you mean 'target_step'"),
        ("target_step: [-1]", "target_step in"),
        ("dump_mode: real", "unknown dump_mode"),
        ("dump_unique: perhaps", "true or false"),
        ("target_op: {a: b}", "must be a list"),
        ("op_target_path: none.yaml", "cannot read"),
    ],
)
def test_a_bad_configuration_names_its_fault(tmp_path, text, message):
    (tmp_path / "tool.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_options(tmp_path / "tool.yaml")
