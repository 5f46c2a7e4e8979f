"""Whether tensors hold the very same numbers. This stops at the first difference, unlike ``compare``.

NaN counts as equal to NaN, and zero to minus zero.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cinnbisect.agent.common.agreement import off_elements
from cinnbisect.model.tensor import Array, ArrayTensor, Tensor

# Tensors that differ mostly do so nearly everywhere, so this many elements are looked at first.
_SAMPLE = 64


def identical(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if isinstance(first, ArrayTensor) and isinstance(second, ArrayTensor):
        return _same_numbers(first.array(), second.array())  # chunks of a transposed array would be copies
    return len(identical_sets([first, second])) == 1


def identical_sets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Sort tensors into sets of identical ones. Each is read once, and only until it stands alone."""
    by_type: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in dict.fromkeys(tensors):
        by_type[tensor.dtype, tensor.shape].append(tensor)
    readers: dict[Tensor, Iterator[Array]] = {}
    undecided, finished = list(by_type.values()), []
    while undecided:
        members = undecided.pop()
        if len(members) > 1:
            readers |= {tensor: tensor.chunks() for tensor in members if tensor not in readers}
            chunks = {
                tensor: chunk for tensor in members if (chunk := next(readers[tensor], None)) is not None
            }
            if chunks:
                undecided += _split(chunks)
                continue
        finished.append(members)
    return finished


def _split(chunks: dict[Tensor, Array]) -> list[list[Tensor]]:
    sets: list[list[Tensor]] = []
    for tensor, chunk in chunks.items():
        if home := next((found for found in sets if _same_numbers(chunks[found[0]], chunk)), None):
            home.append(tensor)
        else:
            sets.append([tensor])
    return sets


def _same_numbers(first: Array, second: Array) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    sample = slice(None, None, first.size // _SAMPLE | 1)
    return all(
        _same_bits(left, right) or not off_elements(left, right, 0.0, 0.0).any()
        for left, right in ((first.flat[sample], second.flat[sample]), (first, second))
    )


def _same_bits(first: Array, second: Array) -> bool:
    """NumPy compares integers many times faster than 16-bit floats."""
    kind = f"u{first.itemsize}" if first.itemsize <= 8 else first.dtype
    return bool((first.view(kind) == second.view(kind)).all())
