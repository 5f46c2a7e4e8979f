"""Read a text file that a user or another tool wrote."""

from __future__ import annotations

from pathlib import Path

from cinnbisect.agent.common.text import encoding_of
from cinnbisect.model.errors import InputError


def decode(content: bytes, path: Path) -> str:
    """No other encoding is guessed, since nearly any bytes pass for GBK and would be misread silently."""
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 text, at line {line}. Save it as UTF-8; "
            "`iconv -f gb18030 -t utf-8` converts a file from Chinese Windows."
        ) from error


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
