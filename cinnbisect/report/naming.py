"""Short names for the two sides of a comparison."""

from __future__ import annotations

from pathlib import Path


def side_names(base: Path, other: Path) -> tuple[str, str]:
    """Return as much of the end of each path as tells them apart."""
    left, right = base.resolve().parts, other.resolve().parts
    depth = next((n for n in range(1, len(left)) if left[-n:] != right[-n:]), 1)
    return str(Path(*left[-depth:])), str(Path(*right[-depth:]))
