"""Decode the text files that users and other tools write."""

from __future__ import annotations

import codecs


def encoding_of(start: bytes) -> str:
    """Text is UTF-8, unless it starts with UTF-16's mark, which PowerShell's ``>`` writes."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
