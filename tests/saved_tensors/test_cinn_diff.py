"""Directories of PaDiff's cinn_diff.

Only ``runtime_dump`` was written by Paddle. No released build writes clusters, variable maps or dot
files, so those are built here from the layout that Paddle's source describes.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved_files import diff, tensor_bytes
from support import SAMPLES, cinnbisect, report

from cinnbisect import cinn_diff
from cinnbisect.formats.foreign import paddle_tensor
from cinnbisect.formats.foreign.paddle_tensor import read_tensor
from cinnbisect.model.errors import InputError

pytestmark = pytest.mark.usefixtures("own_directory")

# Each fusion group: its op, inputs and output. They are listed against their order, and `a` has two readers.
GROUPS = [("add", ["b", "c"], "d"), ("exp", ["a"], "c"), ("relu", ["a"], "b"), ("scale", ["x"], "a")]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def values(wrong):
    found = {"x": np.linspace(-1, 1, 6, dtype="float32") + (wrong == "x")}
    steps = {"a": lambda v: 2 * v["x"], "b": lambda v: v["a"].clip(0), "c": lambda v: np.exp(v["a"])}
    steps |= {"d": lambda v: v["b"] + v["c"], "e": lambda v: -v["d"], "f": lambda v: v["e"] * 3}
    for name, step in steps.items():
        found[name] = step(found) + (wrong == name)
    return {name: tensor_bytes(array) for name, array in found.items()}


def dot():
    lines, edges = ["digraph G {", '  v_x[label="var_x\\n[6]\\nfloat32" color="#FFDC85"]'], []
    for number, (op, inputs, output) in enumerate(GROUPS):
        lines += [f"  subgraph cluster_{number} {{", f'    label="group_{number}(size=1)"']
        lines += [
            f'    op_{number}[label="{op}" shape="Mrecord"]',
            f'    v_{output}[label="var_{output}\\n[6]\\nfloat32"]',
            "  }",
        ]
        edges += [*(f"  v_{name}->op_{number}" for name in inputs), f"  op_{number}->v_{output}"]
    return "\n".join([*lines, *edges, "} // end G"])


def build(wrong=None, unsaved="", groups=True):
    """Cluster 10 computes d from x, an op outside CINN e from d, and cluster 2 f from e."""
    for directory in ("base", "cinn"):
        shutil.rmtree(directory, ignore_errors=True)
    base, cinn = values(None), values(wrong)
    for op, inputs, output in [*GROUPS, ("neg", ["d"], "e"), ("scale", ["e"], "f")]:
        for role, name in [*(("input", name) for name in inputs), ("output", output)]:
            write(f"base/saved_tensors/{op}-{role}-{name}", base[name])
            if name not in unsaved:
                kernel = op if op == "neg" else "cinn_instruction_run"
                write(
                    f"cinn/saved_tensors/{kernel}-{role}-{f'var_{name}' if name in 'abc' else name}",
                    cinn[name],
                )
    for number, ops, read, written in ((10, "scale, relu, exp, add", "x", "d"), (2, "scale", "e", "f")):
        for part, text in (("ops", ops), ("inputs", read), ("outputs", written)):
            write(f"cinn/cluster_{number}/cluster_{part}.txt", f"[{text}, ]")
        write(f"cinn/cluster_{number}/graph_compilation_key.txt", f"77{number}")
        nodes = f"nodes: \nnode_1 : [{ops.split()[-1]}, op]\nnode_2 : [{written}, var]\n"
        write(f"cinn/cluster_{number}/subgraph.txt", f"{nodes}edges: \nnode_1 -> node_2\n")
    names = "".join(f"{name}:var_{name}\n" for name in "xabcd")
    write("cinn/paddle2cinn_varmap/paddle2cinn_varmap.txt", f"graph_compilation_key:7710\n{names}")
    if groups:
        write("cinn/cinn_pass/fusion_groups_0/pass_9_OpFusionPass_after.dot", "digraph G {}")
        write("cinn/cinn_pass/fusion_groups_0/pass_10_FusionMergePass_after.dot", dot())
        write(
            "cinn/cinn_graph/fusion_groups_0/cinn_subgraph.dot", 'digraph G {\n n1[label="d\n[6]\nfloat"]\n}'
        )


def blamed():
    return [(finding.kernels[0], finding.ops) for finding in diff("base", "cinn").findings]


@pytest.mark.parametrize(
    ("wrong", "kernel", "ops"),
    [
        ("x", "input", ["input"]),
        ("a", "cluster_10/group_3", ["scale"]),
        ("b", "cluster_10/group_2", ["relu"]),
        ("c", "cluster_10/group_1", ["exp"]),
        ("d", "cluster_10/group_0", ["add"]),
        ("e", "neg", ["neg"]),
        ("f", "cluster_2", ["scale"]),
    ],
)
def test_only_the_group_that_makes_the_error_is_blamed(wrong, kernel, ops):
    build(wrong)
    assert blamed() == [(kernel, ops)]


def test_the_command_on_healthy_and_faulty_directories():
    build()
    assert diff("base", "cinn").verdict == "match"
    build("c")
    assert cinnbisect("diff", "base", "cinn", "--out", "out").returncode == 1
    found = report(Path("out"))
    order = [group["kernels"][0] for group in found["groups"]]
    assert order[:2] == ["input", "cluster_10/group_3"]
    assert order[-3:] == ["cluster_10/group_0", "neg", "cluster_2"]
    assert (found["findings"][0]["confirmed"], found["findings"][0]["inherited_by"]) == (False, 3)


def test_groups_are_joined_where_tensors_or_dot_files_are_lacking():
    build("c", unsaved="c")
    assert blamed() == [("cluster_10/group_1+group_0", ["exp", "add"])]
    build("c", unsaved="abc", groups=False)
    assert blamed() == [("cluster_10", ["scale", "relu", "exp", "add"])]


def test_an_unsaved_result_is_no_match():
    build("f", unsaved="f")
    result = diff("base", "cinn")
    assert (result.verdict, result.reason.partition(".")[0]) == ("inconclusive", "only one run saved f")


def test_a_later_state_of_a_variable_is_not_taken_for_the_input():
    build("a")
    write("base/saved_tensors/sgd-output-x", values(None)["d"])
    write("cinn/saved_tensors/sgd-output-x", values("a")["d"])
    write("base/saved_tensors/sgd-input-d", values(None)["d"])
    write("cinn/saved_tensors/sgd-input-d", values("a")["d"])
    assert blamed() == [("cluster_10/group_3", ["scale"])]


def test_text_files_from_windows():
    build("b")
    for path in Path("cinn").rglob("*.*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert blamed() == [("cluster_10/group_2", ["relu"])]


@given(st.sampled_from(["*.dot", "*.txt"]), st.data())
def test_a_damaged_description_never_hides_a_fault(pattern, data):
    build("c")
    path = data.draw(st.sampled_from(sorted(Path("cinn").rglob(pattern))))
    text = path.read_text()
    start = data.draw(st.integers(0, len(text)))
    path.write_text(
        text[:start]
        + data.draw(st.text('{}[]"->:, \nab', max_size=4))
        + text[start + data.draw(st.integers(0, 30)) :]
    )
    try:
        assert diff("base", "cinn").verdict == "mismatch"
    except InputError as error:
        assert path.name in str(error)


def test_a_dump_that_paddle_wrote():
    for name in ("base", "cinn"):
        for path in (SAMPLES / "tensors/runtime_dump/saved_tensors").iterdir():
            write(f"{name}/saved_tensors/{path.name}", path.read_bytes())
    assert diff("base", "cinn/saved_tensors").verdict == "match"
    for path in Path("cinn/saved_tensors").iterdir():
        if path.name.endswith(("-tmp_1", "relu_0.tmp_0")):
            write(path, tensor_bytes(read_tensor(path).array() + 1))
    (finding,) = diff("base", "cinn").findings
    assert (finding.kernels, finding.note) == (["scale"], "the variable is tmp_1")
    write("cinn/saved_tensors/feed-output-x", Path("base/saved_tensors/feed-output-x").read_bytes()[:-1])
    with pytest.raises(InputError, match=r"feed-output-x .* truncated"):
        diff("base", "cinn")


def test_auto_diff_reads_these_directories_too():
    build()
    assert cinn_diff.auto_diff("base", "cinn") == []
    build("c")
    (record,) = cinn_diff.auto_diff("base", "cinn")
    assert (record["type"], record["ops"]) == ("group_output_diff", ["exp"])


@pytest.mark.parametrize(("factor", "most_reads"), [(1, 1), (1 + 1e-6, 1.75)])
def test_a_variable_that_is_saved_twice_is_compared_once(monkeypatch, factor, most_reads):
    """With rounding: each file once to find its copy, then the base's for its scale, then both sides."""
    monkeypatch.setattr(paddle_tensor, "CHUNK", 100)
    for run, scale in (("base", 1), ("cinn", factor)):
        for number in range(3):
            content = tensor_bytes(np.linspace(1, 2 + number, 1000, dtype="float32") * np.float32(scale))
            write(f"{run}/saved_tensors/op{number}-output-v{number}", content)
            write(f"{run}/saved_tensors/op{number + 1}-input-v{number}", content)
    read, chunks = [], paddle_tensor.FileTensor.chunks
    monkeypatch.setattr(
        paddle_tensor.FileTensor, "chunks", lambda self: (read.append(c.size) or c for c in chunks(self))
    )
    assert diff("base", "cinn").verdict == "match"
    assert 12_000 <= sum(read) <= 12_000 * most_reads


def test_an_error_in_the_last_element_of_a_large_file():
    array = np.ones(2 * paddle_tensor.CHUNK + 3, "float32")
    for run, last in (("base", 1), ("cinn", 2)):
        write(f"{run}/saved_tensors/exp-input-x", tensor_bytes(np.ones_like(array)))
        array[-1] = last
        for name in ("exp-output-y", "neg-input-y", "neg-output-z"):
            write(f"{run}/saved_tensors/{name}", tensor_bytes(array))
    (finding,) = diff("base", "cinn").findings
    assert (finding.ops, finding.output.worst.index) == (["exp"], (array.size - 1,))
