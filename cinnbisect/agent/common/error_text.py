"""Read Paddle's errors, which wrap one line that says what happened in call stacks and hints."""

from __future__ import annotations

import re

# As in "ValueError: (InvalidArgument) The shapes differ" or "NotFoundError: No such kernel".
_NAMES_ITS_CLASS = re.compile(r"(\w+: )?(\(\w+\)|\w+Error:) \S")
_DEVICE_FAULT = re.compile(r"\b(CUDA|CUDNN|CUBLAS|CUSOLVER|CURAND|CU|Hip) error\b|\bcudaError\w+", re.I)
_NO_MEMORY = re.compile(
    r"MemoryError\b|\bResourceExhausted|Out of memory error on|\bout of memory\b|std::bad_alloc"
    r"|[Cc]annot allocate memory|Memory allocation still failed|failed to map segment"
)
_OPERATOR_TAG = re.compile(r"(\[operator < \S+ > error\]\s*)+")  # it follows every error of an op
_LINE_CHARACTERS = 1000  # Paddle's longest messages of one line, which end with the advice, have about 500
_ADVICE_LINES = 12


def error_line(error: str, limit: int = _LINE_CHARACTERS) -> str:
    """Return the line that says what happened. Of several, the last is the innermost."""
    lines = [line.strip() for line in error.splitlines() if line.strip()] or [""]
    named = [line for line in lines if _NAMES_ITS_CLASS.match(line) and "In user code" not in line]
    if named:
        return named[-1][:limit]
    return (" ".join(lines) if lines[0].endswith(":") else lines[0])[:limit]


def lines_after_error(error: str) -> str:
    """Return what follows the line that says what happened. Paddle puts its hints and advice there."""
    lines, said = [line.strip() for line in error.splitlines() if line.strip()], error_line(error)
    places = [number for number, line in enumerate(lines) if line[:_LINE_CHARACTERS] == said]
    after = [line for line in lines[places[-1] + 1 :] if not _OPERATOR_TAG.fullmatch(line)] if places else []
    return "\n".join(line[:_LINE_CHARACTERS] for line in after[:_ADVICE_LINES])


def error_class(error: str) -> str:
    """Return the word by which to know an error again: Paddle's "(InvalidArgument)", or else "KeyError:"."""
    line = error_line(error)
    found = re.search(r"\([A-Z]\w+\)", line) or re.search(r"\w+:", line)
    return found[0] if found else ""


def is_lack_of_memory(error: str) -> bool:
    return bool(_NO_MEMORY.search(error))


def is_device_fault(error: str) -> bool:
    """After such an error the card may refuse all further work of the process."""
    return bool(_DEVICE_FAULT.search(error))
