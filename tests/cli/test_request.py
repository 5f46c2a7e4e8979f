"""A request prints itself as a command line, and knows the files that its output must spare."""

import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import SAMPLES, run

from cinnbisect.cli.parsers import build_parser, options_of
from cinnbisect.jobs.request import PASSED_ON, Request
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import claim

FULL = Request(
    Path("我的 train.py"), ["--batch", "8 9"], "p.yaml", "static", Path("x.npz"), 0, ["x=1,2", "y=3"],
    "0-2,9", "5m", "venv/python", 0.0, 1e-5, 30.0, "Net",
)  # fmt: skip


def parsed(line):
    words = shlex.split(line)[1:]
    split = words.index("--")
    return Request.of(build_parser().parse_args(words[:split])).replace(script_args=words[split + 1 :])


def test_a_printed_request_reads_back_the_same():
    assert parsed(FULL.command_line("bisect")) == FULL


def test_a_command_gets_only_the_options_that_it_takes():
    assert parsed(FULL.command_line("run")) == FULL.replace(inputs=None, seed=None, shape=())
    assert parsed(FULL.command_line("record")).rtol is None


@pytest.mark.parametrize("name", ["run", "bisect"])
def test_no_option_is_lost_on_the_way_to_the_request(name):
    assert options_of(name) - {"handler"} <= set(vars(FULL))
    assert (
        options_of(name) - {"handler", "script", "script_args", "out", "force", "budget"} == PASSED_ON[name]
    )


@pytest.mark.parametrize(
    ("asked", "compiler", "seen", "options"),
    [
        ({"profile": "onednn"}, "passes", "", []),
        ({"profile": "mine.yaml"}, "/x/mine.py:compile", "", ["--profile", "mine.yaml"]),
        ({"python": sys.executable}, "passes", sys.executable, ["--python", sys.executable]),
        ({}, "passes", "/activated/bin/python", ["--python", "/activated/bin/python"]),
    ],
)
def test_the_suggested_reduce_has_the_plugin_and_the_interpreter(asked, compiler, seen, options):
    base, other = RunInfo("base", python=seen), RunInfo("other", settings={"compiler": compiler})
    result = SimpleNamespace(base=base, other=other)
    line = Request(Path("train.sh"), **asked).reduce_line(result, Path("out"))
    assert shlex.split(line) == ["cinnbisect", "reduce", "out", *options]


@pytest.mark.parametrize(
    "line",
    [
        "run out/kept.py",
        "record out/kept.py",
        "bisect out/kept.py",
        "ops trace out/kept.py",
        "ops trace train.py --config out/kept.yaml",
        "ops trace train.py -- out/kept.npz",
        "run train.py --profile out/kept.yaml",
        "run train.py --base out/kept.yaml",
        "run train.py --profile child.yaml",
        "record train.py --profile plugin.yaml",
        "bisect train.py -- --data=out/kept.npz",
        "bisect MODEL --inputs out/kept.npz",
        "probe MODEL --inputs out/kept.npz",
    ],
)
def test_no_command_replaces_its_own_input(command, own_directory, line):
    with claim(Path("out")) as out:
        out.own("kept.py").touch()
        out.own("kept.yaml").write_text("{}")
        np.savez(out.own("kept.npz"), x=np.ones((2, 4), "float32"))
    Path("train.py").touch()
    Path("child.yaml").write_text("extends: out/kept.yaml")
    Path("plugin.yaml").write_text("compiler: out/kept.py:compile")
    ours, _, theirs = line.replace("MODEL", shlex.quote(str(SAMPLES / "pir_json/mlp"))).partition(" -- ")
    said = command(*shlex.split(f"{ours} --out out --force -- {theirs}"), status=2)
    assert "replace, the input" in said
    assert len(list(Path("out").glob("kept.*"))) == 3


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from cinnbisect.cli.main import build_parser; build_parser().format_help();"
        "print(*sorted({'numpy', 'networkx', 'msgspec', 'rich', 'yaml', 'psutil'} & set(sys.modules)))"
    )
    assert run(sys.executable, "-c", code).stdout == "\n"
