import argparse
import io
import os
import re
import subprocess

import pytest
from fakes import fake_base_run, fake_compiled_run, fake_fuse, fake_program, fake_replayer
from report.made_up import fake_runs
from rich.cells import cell_len
from support import BIN, ENV

from cinnbisect.analysis.diff import diff_runs
from cinnbisect.cli.parsers import build_parser
from cinnbisect.report.group_text import print_groups
from cinnbisect.report.terminal import Screen, print_result
from cinnbisect.report.wording import measured_error

STYLE = re.compile(r"\x1b\[[\d;]*m")


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def printed(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(stream, text="", **env):
        for name, value in {"TERM": "xterm", "COLUMNS": "80", **env}.items():
            monkeypatch.setenv(name, value)
        result = diff_runs(*fake_runs(text=text))
        print_result(result, stream)
        print_groups(Screen(stream), result.groups, True)
        stream.seek(0)
        return stream.read()

    return run


def test_colour_only_on_a_terminal_that_wants_it(printed):
    assert "\x1b[1;31mMISMATCH" in printed(FakeTerminal())
    assert not re.search(r"[\[;]3\dm", printed(FakeTerminal(), NO_COLOR="1"))
    assert "\x1b" not in printed(FakeTerminal(), TERM="dumb") + printed(io.StringIO())


@pytest.mark.parametrize("width", [24, 40, 60])
def test_a_narrow_window_is_never_overrun(printed, width):
    text = STYLE.sub("", printed(FakeTerminal(), "中文的名字", COLUMNS=str(width)))
    assert max(map(cell_len, text.splitlines())) <= width
    assert "worst at [3,3], 4 became 104" in " ".join(text.split())


def test_a_pipe_gets_whole_lines(printed):
    assert "5 of 32 elements off; worst at [3,3], 4 became 104\n" in printed(io.StringIO(), COLUMNS="20")


def test_names_cannot_drive_the_terminal(printed):
    text = STYLE.sub("", printed(FakeTerminal(), "[red]\x1b]0;x\x07", COLUMNS="200"))
    assert "\x1b" not in text
    assert "[red]\\x1b]0;x\\x07" in text


def test_a_job_words_its_own_proof():
    result, stream = diff_runs(*fake_runs()), io.StringIO()
    result.findings[0].evidence = "the layer differs on the same input"
    print_result(result, stream)
    assert "  proof    the layer differs on the same input\n" in stream.getvalue()


def test_an_ascii_stream(printed):
    assert "\\u4e2d | step 0" in printed(io.TextIOWrapper(io.BytesIO(), "ascii"), "中")


def test_a_closed_pipe_is_quiet_and_not_taken_for_a_mismatch(mismatch):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [BIN / "cinnbisect", "show", mismatch], stdout=writer, stderr=subprocess.PIPE, env=ENV
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from parsers(inner)


def test_every_help_has_an_example():
    for parser in parsers(build_parser()):
        assert re.search(rf"example:\n(  .*\n)*  .*{parser.prog} ", parser.format_help()), parser.prog


def test_a_wrong_output_that_has_no_counterpart_is_not_shown_as_an_error_of_zero():
    ops = fake_program(1, 8)
    compiled, wrong = (
        fake_compiled_run(ops, *fake_fuse(ops, 1), faults, data=(0, 1))
        for faults in ({}, {3: "tail", 4: "scale"})
    )
    compiled.calls[1].tensors = wrong.calls[1].tensors
    group = diff_runs(fake_base_run(ops, (0, 1)), compiled, replayer=fake_replayer).groups[3]
    healthy, faulty = (measured_error(group, check) for check in group.checks)
    assert (group.status, healthy < 1e-6, faulty > 1e-3) == ("wrong", True, True)
