"""Choosing runs of an ensemble for one call to the device, and copying them out and back."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from adasto.engine.backends.protocol import BlockShape, even_share


class Block(NamedTuple):
    """A rectangle of the ensemble, of which only the `active` runs count."""

    cells: np.ndarray
    runs: np.ndarray
    active: np.ndarray

    def by_step(self, steps: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[int, Block]]:
        """The same rectangle once for each step that its wanted runs are at, with those active."""
        rows = slice(self.cells[0], self.cells[-1] + 1)
        left, at = self.active & wanted[rows].take(self.runs, 1), steps[rows].take(self.runs, 1)
        while left.any():
            step = int(at.flat[np.argmax(left)])
            yield step, self._replace(active=left & (at == step))
            left = left & (at != step)

    def take(self, tree: Any, shape: tuple[int, int]) -> Any:
        """A copy in a kernel's shape. Repeats of real runs fill it, and their results go unused."""
        cells, runs = np.resize(self.cells, shape[0]), np.resize(self.runs, shape[1])
        if shape[0] == 1:
            # An inactive run may not have started, and its zeros could make the user's code raise.
            runs = np.where(np.resize(self.active, shape[1]), runs, self.runs[self.active.argmax()])
            return jax.tree.map(lambda array: array[cells[0]].take(runs, axis=0)[None], tree)
        return jax.tree.map(lambda array: array[cells[:, None], runs], tree)

    def put(self, chosen: np.ndarray, arrays: Any, values: Any) -> None:
        """Copy the chosen runs of a kernel's output into the ensemble."""
        rows, columns = chosen.shape
        if chosen.all():
            first, last = self.runs[[0, -1]]
            runs = slice(first, last + 1) if last - first == columns - 1 else self.runs
            source = np.s_[:rows, :columns]
            target = (slice(self.cells[0], self.cells[-1] + 1), runs)
        else:
            source = np.nonzero(chosen)
            target = (self.cells[source[0]], self.runs[source[1]])
        for array, value in zip(jax.tree.leaves(arrays), jax.tree.leaves(values), strict=True):
            array[target] = np.asarray(value)[source]


def cover(members: np.ndarray, shape: BlockShape, threads: int) -> Iterator[Block]:
    """Cover some runs with full tiles, in blocks that the threads can share evenly."""
    groups = range(0, len(members), shape.cells)
    width, sharers = shape.width * shape.devices, math.ceil(threads / len(groups))
    for first in groups:
        cells = np.arange(first, min(first + shape.cells, len(members)))
        active = members[first : first + shape.cells]
        runs = np.flatnonzero(active.any(axis=0))
        size = width * even_share(max(1, math.ceil(len(runs) / width)), shape.tiles, sharers)
        for start in range(0, len(runs), size):
            some = runs[start : start + size]
            yield Block(cells, some, active.take(some, axis=1))
