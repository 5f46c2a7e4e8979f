"""The commands and scripts that the README and the docs show do what they say.

A page runs from top to bottom in one directory. A command must exit 0, unless its comment says otherwise,
as in ``# exits 1``. A block of Python is run, or saved if the sentence before it names a ``.py`` file.
"""

import importlib.util
import re
import shlex
import sys
from dataclasses import dataclass

import pytest
from support import ROOT, run

from cinnbisect.cli.parsers import build_parser
from cinnbisect.pipeline.out_dir import OWNED, OutDir

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = ("README.md", "nan-logs.md")  # the other pages are marked slow
NEEDS_TORCH = ("layers.md",)
# These install packages, take many minutes, stand for the reader's own code, or have a test of their own.
NOT_RUN = re.compile(r"^make |\bpip |-m venv |\.venv-|benchmarks/|\bgpu\b|\bpaddle_model\b|nightly")
_BLOCK = re.compile(r"([^\n]*)\n+```(\w*)\n(.*?)^```", re.S | re.M)


@dataclass
class Example:
    language: str
    text: str
    file: str | None = None


def examples(page):
    for sentence, language, text in _BLOCK.findall(page.read_text("utf-8")):
        if language == "sh":
            yield from (Example(language, line) for line in text.splitlines() if line.strip())
        elif language == "python":
            yield Example(language, text, next(iter(re.findall(r"`(\w+\.py)`", sentence)), None))


def check_words(words):
    if words[0] == "cinnbisect":
        build_parser().parse_args(words[1 : words.index("--") if "--" in words else None])
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text("utf-8")
    for word in words:
        if word.startswith(("examples/", "tests/", "benchmarks/")):
            assert (ROOT / word).exists(), word


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_every_example_parses(page):
    for example in examples(page):
        if example.language == "python":
            compile(example.text, page.name, "exec")
        else:
            check_words(shlex.split(example.text, comments=True))


def runnable(page):
    return [example for example in examples(page) if not NOT_RUN.search(example.text)]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.slow)
        for page in PAGES
        if runnable(page)
    ],
)
def test_a_page_runs(page, tmp_path):
    if page.name in NEEDS_TORCH and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    for name in ("examples", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    for example in runnable(page):
        if example.file:
            (tmp_path / example.file).write_text(example.text, "utf-8")
            continue
        shell = "sh" if example.language == "sh" else sys.executable
        done = run(shell, "-c", example.text, cwd=tmp_path)
        promised = re.search(r"# exits (\d+)", example.text)
        status = int(promised[1]) if promised else 0
        assert done.returncode == status, f"{example.text}\n{done.stdout}{done.stderr}"
    for listing in list(tmp_path.rglob(OWNED)):  # `--force` must know every file that was written
        OutDir(listing.parent).clear(force=True)
