"""What every kind of reproducer needs before it is offered: room, a fresh run, and facts for its report."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from pathlib import Path

from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report import wording
from cinnbisect.runner.environment import script_variables
from cinnbisect.runner.processes import ProcessTree
from cinnbisect.runner.worker import START_SECONDS
from cinnbisect.search.reproducer import SCRIPT
from cinnbisect.search.worker import plain_environment

DIRECTORY = "repro"
_OUTPUT_LINES, _LINE_CHARACTERS = 12, 1000  # from the end, where Paddle puts an error's summary and advice
_VERSIONS = "import platform as p; print('Python', p.python_version()); print(p.platform())"


def check_room(out: OutDir, force: bool) -> None:
    out.check_replaceable(DIRECTORY)
    if (out.path / DIRECTORY).exists() and not force:
        raise InputError(f"{out.path / DIRECTORY} holds an earlier reproducer. Add --force to replace it.")


def run_reproducer(python: str, directory: Path, timeout: float, *args: str) -> tuple[int | None, list[str]]:
    """Return its exit status in a fresh process, or None if it hangs, and the last lines that it prints."""
    command, env = [python, SCRIPT, *args], plain_environment() | script_variables(python)
    with (
        tempfile.TemporaryFile() as printed,
        ProcessTree(command, env, cwd=directory, stdout=printed, stderr=subprocess.DEVNULL) as tree,
    ):
        try:
            status = tree.root.wait(timeout + START_SECONDS)
        except subprocess.TimeoutExpired:
            return None, []
        printed.seek(0)
        lines = printed.read(1 << 20).decode(errors="replace").splitlines()
    return status, [wording.printable(line)[:_LINE_CHARACTERS] for line in lines if line.strip()][
        -_OUTPUT_LINES:
    ]


def _code_span(text: str) -> str:
    """Quote the user's text for Markdown, whatever backticks it holds."""
    text = wording.printable(" ".join(text.split()))
    fence = "`" * (text.count("`") + 1)
    return text and (f"{fence} {text} {fence}" if "`" in text else f"`{text}`")


def surroundings(result: Result, python: str) -> dict[str, str]:
    """Return the fields of ``surroundings.md.jinja``. ``python`` is the one that ran the reproducer."""
    versions = ["an unknown Python", "an unknown system"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        asked = subprocess.run(
            [python, "-c", _VERSIONS], capture_output=True, text=True, check=True, timeout=60
        )
        versions[:] = [*versions, *asked.stdout.splitlines()][-2:]
    finding = result.findings[0] if result.findings and result.verdict != "crash" else None
    sources = result.sources_of_fault
    place = f"{_code_span(wording.places(sources))} {_code_span(sources[-1].text)}" if sources else ""
    return {
        "python": versions[0],
        "system": versions[1],
        "source": place.strip(),
        "layer": _code_span(finding.layer if finding else ""),
    }
