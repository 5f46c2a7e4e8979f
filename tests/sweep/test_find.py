"""Which files are cases, and of which kind."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, cinnbisect

from cinnbisect.model.errors import InputError
from cinnbisect.runner.cases import kind_of
from cinnbisect.sweep.find import find_cases

SCRIPT = "import paddle\nprint(paddle.ones([1]))\n"
SUITE = "import unittest, paddle\nclass T(unittest.TestCase):\n    def test_a(self): pass\n"
LAYER = "import paddle\nclass LayerCase(paddle.nn.Layer): pass\n"


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(text.encode())


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.py", SUITE, "unittest"),
        ("a.py", "\ufeff" + SUITE.replace("\n", "\r\n"), "unittest"),
        ("a.py", SUITE + "if __name__ == '__main__':\n    unittest.main()\n", "script"),
        ("a.py", SUITE + "unittest.main()\n", "script"),
        ("test_a.py", "def test_a(): pass\n", "pytest"),
        ("test_a.py", "class TestA:\n    def test_a(self): pass\n", "pytest"),
        ("test_net.py", "def test_net(): pass\ntest_net()\n", "script"),
        ("train.py", "def test(): pass\n", "script"),
        ("SIR_4.py", LAYER + "def create_paddle_inputs(): pass\n" + SUITE, "layercase"),
        ("test_sub_graph_3.py", LAYER + SUITE, "unittest"),
        ("a.py", "print 'x'\n", "script"),
    ],
)
def test_the_kind_of_a_file(tmp_path, name, text, kind):
    write(tmp_path, {name: text})
    assert kind_of(tmp_path / name) == kind


def test_a_directory_gives_its_cases_and_runs_nothing_else(tmp_path):
    cases = {
        "a/train.py": "import net\nnet.train()\n",
        "b/run.sh": "python -u \\\n  fit.py --fast\n",
        "c 模型/inference.json": '{"base_code":{"magic":"pir"}}',
        "d/test_x.py": "from base import *\nclass TestX(TestBase): pass\n",
        "e/half_written.py": "import paddle\ndef f(:\n",
    }
    others = {
        "a/clean.py": "import shutil\nshutil.rmtree('data')\n",
        "a/net.py": "import paddle\npaddle.seed(1)\ndef train(): pass\n",
        "a/unused.py": "import paddle\npaddle.set_device('cpu')\nclass Net: pass\n",
        "b/fit.py": SCRIPT,
        "b/upload.sh": "# python fit.py\nscp fit.py elsewhere:\n",
        "d/base.py": SUITE.replace("T(", "TestBase("),
    }
    unseen = {"c 模型/config.json": "{}", "old/.cinnbisect": "", "old/repro.py": SCRIPT, ".git/x.py": SCRIPT}
    write(tmp_path, cases | others | unseen)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    found, passed_over = find_cases([tmp_path])
    assert [str(path.relative_to(tmp_path)) for path in found] == list(cases)
    assert [str(path.relative_to(tmp_path)) for path in passed_over] == list(others)
    assert find_cases([tmp_path / "a/clean.py"]) == ([tmp_path / "a/clean.py"], [])


def test_a_sample_is_one_case_however_it_is_named():
    sample = ROOT / "examples" / "nightly" / "upsampler"
    assert find_cases([sample / "model.py", sample]) == ([sample], [])


def test_no_case_is_an_error(tmp_path):
    with pytest.raises(InputError, match="there is no case in"):
        find_cases([tmp_path])
    with pytest.raises(InputError, match="absent does not exist"):
        find_cases([tmp_path / "absent"])


@given(
    st.binary()
    | st.lists(st.sampled_from([*SUITE.splitlines(True), LAYER, "\0"])).map(lambda x: "".join(x).encode())
)
def test_any_file_is_a_case_or_passed_over(tmp_path, data):
    write(tmp_path, {"good.py": SCRIPT})
    for name in ("any.py", "any.sh"):
        (tmp_path / name).write_bytes(data)
    found, passed_over = find_cases([tmp_path])
    assert sorted(path.name for path in found + passed_over) == ["any.py", "any.sh", "good.py"]


def test_a_sample_with_infinite_statistics_and_unnamed_arguments_gets_finite_inputs(tmp_path):
    model = (
        "import paddle\nclass GraphModule(paddle.nn.Layer):\n"
        "    def forward(self, *args, **kwargs):\n        return paddle.exp(args[0])\n"
    )
    meta = (
        "class Scores:\n    name, shape, max_val = 'scores', [4, 8], 6.0\n"
        "    min_val, mean, std = float('-inf'), float('-inf'), float('nan')\n"
    )
    write(tmp_path, {"sample/model.py": model, "sample/input_meta.py": meta, "sample/weight_meta.py": ""})
    done = cinnbisect("run", tmp_path / "sample", "--profile", "onednn", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout
