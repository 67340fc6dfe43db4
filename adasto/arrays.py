"""NumPy arrays on the host: ones that JAX can use where they lie, and a question about many."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

_ALIGNMENT = 64


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """XLA copies an array unless it starts on a multiple of 64 bytes, which NumPy's seldom do."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    first = -buffer.ctypes.data % _ALIGNMENT
    return buffer[first : first + size].view(dtype).reshape(shape)


def frozen_copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """An aligned copy that nobody can write to."""
    copy = aligned_zeros(array.shape, dtype or array.dtype)
    with np.errstate(over="ignore"):
        np.copyto(copy, array, casting="unsafe")
    for each in _with_bases(copy):
        each.flags.writeable = False
    return copy


def is_frozen(array: np.ndarray) -> bool:
    """Whether neither an array nor any that it is a view of can be written to."""
    chain = _with_bases(array)
    return chain[-1].flags.owndata and not any(each.flags.writeable for each in chain)


def _with_bases(array: np.ndarray) -> list[np.ndarray]:
    return [array, *(_with_bases(array.base) if isinstance(array.base, np.ndarray) else [])]


def any_entry(arrays: Iterable[np.ndarray], leading: tuple[int, ...]) -> np.ndarray:
    """Over the leading axes that some boolean arrays share, whether any entry is true."""
    found = np.zeros(leading, bool)
    for hits in arrays:
        if hits.any():
            found |= hits.reshape(*leading, -1).any(axis=-1)
    return found
