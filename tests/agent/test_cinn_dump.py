import contextlib
import re
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ACCURACY

import cinnbisect
from cinnbisect.agent.common import cinn_dump
from cinnbisect.agent.common.cinn_dump import DumpError, parse
from cinnbisect.formats.run_dir import open_run

F32 = "self.t_dtensor([-1, 4], self.t_f32())"


def declare(name, number, inputs=0, outputs=1, attrs="{}", wrapped=False):
    types = [f"{side}_types=[{', '.join([F32] * n)}]" for side, n in (("input", inputs), ("output", outputs))]
    parts = [f'"{name}"', str(number), *types, f"attrs={attrs}"]
    inner = "".join(f"\n      {part}," for part in parts) + "\n    " if wrapped else ", ".join(parts)
    return f"    self.{name.partition('.')[2]}_{number} = self.Op({inner})"


def method(name, statements):
    body = "".join(f"      {statement}\n" for statement in statements)
    return f"  def {name}_block00(self, call, *free):\n    def ret_lambda():\n{body}    return ret_lambda"


def fake_dump(bodies, attrs="{}", wrapped=False):
    """Write a chain of fusion ops, each with the given unary ops, and a matmul after each."""
    declarations = [declare("builtin.module", 0, 0, 0), declare("pd_op.data", 1)]
    methods, main, value, number = [], ["data_10, = call(self.data_1)"], "data_10", 2
    for body in bodies:
        statements, free = [], value
        for name in body:
            declarations.append(declare(f"pd_op.{name}", number, 1, 1, attrs, wrapped))
            statements.append(f"{name}_{number}0, = call(self.{name}_{number}, {value}, None)")
            value, number = f"{name}_{number}0", number + 1
        for name, inputs, outputs in (("cf.yield", 1, 0), ("cinn_op.fusion", 0, 1), ("pd_op.matmul", 1, 1)):
            declarations.append(declare(name, number, inputs, outputs, wrapped=wrapped))
        methods.append(
            method(f"fusion_{number}", [*statements, f"return call(self.yield_{number}, {value})"])
        )
        main.append(f"out, = call(self.fusion_{number}, blocks=[[(self.fusion_{number}_block00, {free})]])")
        main.append(f"matmul_{number}0, = call(self.matmul_{number}, out)")
        value, number = f"matmul_{number}0", number + 1
    entry = (
        "  def __call__(self, call):\n    return call(self.module_0, blocks=[[(self.module_0_block00,)]])\n"
    )
    return "\n\n".join(
        [
            "class PirProgram_7:",
            "  def __init__(self):",
            *declarations,
            *methods,
            method("module_0", main),
            entry,
        ]
    )


DUMP = fake_dump([["exp", "abs"], ["sin"]])


@given(
    st.lists(st.lists(st.sampled_from(["exp", "abs", "cast"]), min_size=1, max_size=4), max_size=5),
    st.booleans(),
)
def test_what_is_written_is_read(bodies, wrapped):
    (program,) = parse(fake_dump(bodies, wrapped=wrapped))
    fusions = program.fusions()
    assert [fusion.members for fusion in fusions] == [[f"pd_op.{name}" for name in body] for body in bodies]
    assert len({fusion.op.id for fusion in fusions}) == len(bodies)
    for fusion in fusions:
        assert fusion.yields == fusion.members[-1:]
        assert fusion.input_types == fusion.output_types == [("float32", [-1, 4])]


TOKENS = re.findall(r"\w+|\s+|.", DUMP)
JUNK = st.sampled_from(
    ["", "None", "[]", "-1", "1e999", "'x'", "self.x", "f()", "*a", "\0", "\n", "(", "\udc80"]
)


@given(st.lists(st.tuples(st.integers(0, len(TOKENS) - 1), JUNK), min_size=1, max_size=2))
def test_damage_gives_a_dump_error_or_a_listing(tmp_path, edits):
    tokens = list(TOKENS)
    for place, junk in edits:
        tokens[place] = junk
    (tmp_path / "dump.py").write_text("".join(tokens), errors="surrogateescape")
    with contextlib.suppress(cinnbisect.InputError):
        assert len(cinnbisect.load(tmp_path / "dump.py").graph()) <= 2


@given(st.integers(0, len(DUMP) - 2))
def test_a_dump_cut_short_is_refused(size):
    with pytest.raises(DumpError):
        parse(DUMP[:size])


def test_the_error_names_the_line():
    text = (
        "# two programs\n"
        + DUMP
        + fake_dump([["exp"]], wrapped=True).replace("(self.data_1)", "(self.data_1 1)")
    )
    line = text[: text.index("data_1 1")].count("\n") + 1
    with pytest.raises(DumpError, match=f"line {line} "):
        parse(text)


@pytest.mark.parametrize(
    "attrs",
    [
        'dict(scale=self.a_f32("0.5"), dim=self.a_array(self.a_i64(-1)), stop_gradient=self.a_bool(True))',
        '{"scale": self.a_f32("0.5"), "dim": self.a_intarray(-1), "__results_symbols_signature__": f()}',
    ],
)
def test_attributes_in_both_forms(attrs):
    (fusion,) = parse(fake_dump([["exp"]], attrs))[0].fusions()
    assert fusion.op.blocks[0][0].attrs == "dim=[-1], scale=0.5"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_encodings_and_line_ends(tmp_path, encoding):
    (tmp_path / "转储 1.py").write_text(DUMP + "# 中文\n", encoding, newline="\r\n")
    assert cinn_dump.read(tmp_path / "转储 1.py") == parse(DUMP)


def test_a_dump_is_never_executed(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert len(parse(f"{code}\n" + fake_dump([["exp"]], f"dict(a={code})"))[0].fusions()) == 1
    assert not (tmp_path / "ran").exists()


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(DumpError):
        parse(fake_dump([["exp"]], "[" * 5000 + "]" * 5000))
    with pytest.raises(DumpError, match="unknown form"):  # a block that holds itself
        parse(DUMP.replace("(self.fusion_4_block00,", "(self.module_0_block00,"))
    monkeypatch.setattr(cinn_dump, "MAX_BYTES", 10)
    (tmp_path / "dump.py").write_text(DUMP)
    with pytest.raises(DumpError, match="larger than"):
        cinn_dump.read(tmp_path / "dump.py")


def test_show_numbers_groups_across_programs(show, tmp_path):
    path = tmp_path / "fusion_op_programs.py"
    path.write_text(DUMP + DUMP.replace("PirProgram_7", "PirProgram_8"))
    assert "4 fusion groups in 2 programs" in show(path)
    assert list(cinnbisect.load(path).graph().edges) == [(0, 1), (2, 3)]  # through the matmul
    assert "> %2 = pd_op.abs(%1) : float32[?,4]" in show(path, 2)
    assert "holds no tensors" in show(path, 2, "--npz", tmp_path / "g.npz", status=2)
    assert str(path) in show(tmp_path, status=2)


@pytest.mark.parametrize("model", ["bert", "convnet", "llama"])
def test_the_dumps_of_real_cinn_hold_one_fusion_for_each_kernel(show, tmp_path, model):
    with tarfile.open(ACCURACY / "cinn" / f"{model}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    nodes = open_run(tmp_path / "healthy").calls[0].program.kernels.nodes
    for half in ("forward", "backward"):
        kernels = [node for node in nodes if node.name == "cinn_runtime.jit_kernel" and node.block == half]
        path = tmp_path / "healthy" / "processes" / "rank-0.0" / f"program-0.{half}.cinn.txt"
        assert f"{len(kernels)} fusion groups" in show(path)
        fusions = cinn_dump.read(path)[-1].fusions()
        assert [(len(f.inputs), len(f.output_types)) for f in fusions] == [
            (len(kernel.inputs), len(kernel.outputs)) for kernel in kernels
        ]
