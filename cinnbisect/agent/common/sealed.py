"""JSON files that carry their own checksum, and appear whole or not at all."""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import Any

_OPENING = b'{"crc32":"%08x","data":'
_OPENING_SIZE = len(_OPENING % 0)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_sealed(path: Path, data: Any) -> None:
    """``data`` may hold dataclasses."""
    body = json.dumps(data, separators=(",", ":"), allow_nan=False, default=vars).encode()
    write_atomically(path, _OPENING % zlib.crc32(body) + body + b"}")


def unseal(content: bytes) -> bytes:
    """Return the JSON text inside a sealed file. Raise ``ValueError`` if it was changed."""
    body = content[_OPENING_SIZE:-1]
    if content[:_OPENING_SIZE] != _OPENING % zlib.crc32(body) or content[-1:] != b"}":
        raise ValueError("its checksum does not match")
    return body
