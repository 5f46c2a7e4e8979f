"""Compare the two sides of a reproducer, and find the limits that its own script is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .agreement import Copy, limits, numbers, scale_of
from .compare import Tolerance, compare_arrays

GRADIENT = "gradient of"  # is in the name of such a result
# A gradient whose true value is zero holds only noise. So none is judged at a smaller scale than this
# share of the largest gradient's.
_GRADIENT_NOISE = 0.01


def compare_results(
    expected: Mapping[str, Copy], actual: Mapping[str, Copy], tolerance: Tolerance
) -> Iterator[dict[str, Any]]:
    """Yield each result's ``rtol`` and ``atol``, and its error: 0 if it agrees, and at most 1."""
    scales = {name: scale_of(numbers(copy)) for name, copy in expected.items()}
    noise = _GRADIENT_NOISE * max((scales[name] for name in scales if GRADIENT in name), default=0)
    for name in {**expected, **actual}:
        if name not in expected or name not in actual:
            yield {"name": name, "kind": "type", "error": 1.0}
            continue
        dtype, is_noise = expected[name][1], GRADIENT in name and scales[name] < noise
        rtol, atol = limits(dtype, noise if is_noise else scales[name], tolerance.rtol, tolerance.atol)
        seen = compare_arrays(expected[name], actual[name], Tolerance(rtol, atol) if is_noise else tolerance)
        yield {
            "name": name,
            "kind": "type" if seen.base_type else "values",
            "error": 0.0 if seen.agrees else min(seen.error, 1.0),
            "base_not_finite": seen.base_nan + seen.base_inf - seen.other_nan - seen.other_inf >= seen.off,
            "rtol": rtol,
            "atol": atol,
            "bfloat16": dtype == "bfloat16",
        }
