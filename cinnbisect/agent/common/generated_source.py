"""Find a kernel's functions in the file of generated source that CINN writes."""

from __future__ import annotations

import re

# A kernel becomes one CUDA function for each range of sizes, and one function for the host.
_HEADER = re.compile(r"^.*?\b(fn_\w+?)(?:__COND_\w*__kernel|_kernel|_CX86) ?\(", re.MULTILINE)


def function_names(source: str) -> set[str]:
    return set(_HEADER.findall(source))


def source_of(name: str, source: str) -> str:
    """Return the functions that were generated for a kernel. Each ends with a brace at a line's start."""
    starts = (found.start() for found in _HEADER.finditer(source) if found[1] == name)
    texts = (source[start:].partition("\n}")[0] + "\n}" for start in starts)
    return "\n\n".join(dict.fromkeys(texts))
