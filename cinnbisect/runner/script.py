"""The user's script, and how to start it."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.model.errors import InputError
from cinnbisect.runner.cases import python_arguments


def find_python(python: str | None = None) -> str:
    """Return ``--python``, or the interpreter on ``PATH``. Links are kept: they select a virtualenv."""
    found = (
        shutil.which(python)
        if python
        else shutil.which("python") or shutil.which("python3") or sys.executable
    )
    if found is None:
        raise InputError(
            f"--python {python} is not an executable. Give the path of a Python that has Paddle."
        )
    return os.path.abspath(found)


def command_for(script: Path, args: Sequence[str] = (), python: str | None = None) -> list[str]:
    if not script.is_file():
        program = shutil.which(str(script)) if len(script.parts) == 1 and not script.exists() else None
        if program is None:
            state = "is a directory" if script.is_dir() else "does not exist"
            raise InputError(
                f"the script {script} {state}. Give a shell script, a .py file or an executable."
            )
        return [program, *args]
    try:
        with open(script, "rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise InputError(
            f"cannot read the script {script}: {error.strerror}. Check its permissions."
        ) from error
    path = os.path.abspath(script)
    if script.suffix == ".py":
        return [find_python(python), *python_arguments(script), *args]
    if b"\0" in head:
        if not os.access(script, os.X_OK):
            raise InputError(
                f"{script} is neither a script nor executable. Give a shell script or a .py file."
            )
        return [path, *args]
    return [*_interpreter(script, head), *args]


def _interpreter(script: Path, head: bytes) -> list[str]:
    path = os.path.abspath(script)
    first = os.fsdecode(head.removeprefix(b"\xef\xbb\xbf").split(b"\n")[0]).strip()
    words = first[2:].split(None, 1) if first.startswith("#!") else []
    words = words or [shutil.which("bash") or "sh"]
    is_shell = os.path.basename(words[-1] if words[0].endswith("env") else words[0]) in (
        "sh",
        "bash",
        "dash",
        "zsh",
    )
    if is_shell and (b"\r\n" in head or head.startswith(b"\xef\xbb\xbf")):
        # A shell takes a byte order mark or a carriage return for part of a word. `$0` stays the script.
        text = os.fsdecode(script.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        return [*words, "-c", text, path]
    return [*words, path]


def files_among(args: Sequence[str]) -> list[Path]:
    """Return the files that a script's arguments name, as ``FILE`` or ``--option=FILE``."""
    return [Path(word) for arg in args for word in (arg, arg.partition("=")[2]) if os.path.isfile(word)]


def quoted(words: Sequence[object]) -> str:
    return shlex.join(map(str, words))
