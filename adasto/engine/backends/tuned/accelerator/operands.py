"""The rows of an array as operands of a fused kernel.

The time that XLA takes to fuse grows much faster than their number, so many float32 rows enter as
half as many complex ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from adasto.engine.backends.tuned.accelerator.tuning import PAIRED_ROWS
from adasto.engine.backends.tuned.batching.layout import stored


class Rows(NamedTuple):
    array: jax.Array
    """Over (..., place, lane). With fewer places than rows, the later rows are imaginary parts."""
    rows: int

    @classmethod
    def of(cls, array: jax.Array, store: bool) -> Rows:
        """`array` is over (..., row, lane)."""
        count = array.shape[-2]
        if array.dtype != jnp.float32 or count < PAIRED_ROWS:
            return cls(stored(array) if store else array, count)
        half = (count + 1) // 2
        later = lax.concatenate([array[..., half:, :], array[..., : count % 2, :]], array.ndim - 2)
        return cls(stored(lax.complex(array[..., :half, :], later)), count)

    @property
    def _places(self) -> int:
        return self.array.shape[-2]

    def place(self, row: int) -> int:
        return row % self._places

    def number(self, entry: jax.Array, row: int) -> jax.Array:
        """A row, from the entry at its place."""
        if self._places == self.rows:
            return entry
        return lax.real(entry) if row < self._places else lax.imag(entry)

    def unpacked(self, entries: Sequence[jax.Array]) -> list[jax.Array]:
        return [self.number(entries[self.place(row)], row) for row in range(self.rows)]

    def packed(self, numbers: list[jax.Array]) -> list[jax.Array]:
        if self._places == self.rows:
            return numbers
        return [
            lax.complex(numbers[k], numbers[(k + self._places) % self.rows])
            for k in range(self._places)
        ]
