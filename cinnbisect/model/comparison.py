"""How strictly two tensors are compared, and how they differ."""

from __future__ import annotations

from msgspec import Struct


class Tolerance(Struct, frozen=True):
    """``None`` means the default: ``rtol`` by dtype, and ``atol = rtol * RMS(base)``."""

    rtol: float | None = None
    atol: float | None = None


class Element(Struct, frozen=True):
    """One position of two tensors. The values are text, because JSON has no NaN and no complex numbers."""

    index: tuple[int, ...]
    base: str
    other: str


class Comparison(Struct, frozen=True, omit_defaults=True):
    """How a tensor differs from the base's."""

    agrees: bool
    dtype: str
    shape: tuple[int, ...]
    needed_rtol: float | None  # the smallest that would pass; None if none would
    base_type: str = ""  # such as "float32[2,3]", set when the shapes or dtypes differ
    identical: bool = False
    summarized: bool = False  # judged from summaries, so `off` counts blocks of elements
    off: int = 0
    worst: Element | None = None  # set when they disagree
    max_abs: float = 0.0  # this and the next two are over the finite elements
    mean_abs: float = 0.0
    base_rms: float = 0.0  # without an attention mask's entries
    base_nan: int = 0
    other_nan: int = 0
    base_inf: int = 0
    other_inf: int = 0

    @property
    def error(self) -> float:
        return float("inf") if self.needed_rtol is None else self.needed_rtol
