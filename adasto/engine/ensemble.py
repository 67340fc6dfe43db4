"""The runs of some cells, held on the host between calls to the device."""

import dataclasses
from typing import Any

import jax
import numpy as np

from adasto.engine.plan import tree_bytes
from adasto.engine.program import PUSHED, RUNNING, Program, Tracked

UNBORN = -1
"""The step of a run that has not been started."""


@dataclasses.dataclass
class Ensemble:
    """NumPy arrays that lead with the axes (cell, run). Each run is at a step of its own."""

    cells: dict[str, np.ndarray]
    indices: np.ndarray
    state: Tracked
    records: dict[str, np.ndarray]
    suspect: np.ndarray
    """Runs that diverged somewhere past their step, which the guarded kernel must find."""

    @classmethod
    def unborn(
        cls, program: Program, cells: dict[str, np.ndarray], indices: np.ndarray, checkpoints: int
    ) -> "Ensemble":
        shape = (count_cells(cells), len(indices))

        def zeros(types: Any, *extra: int) -> Any:
            return jax.tree.map(lambda x: np.zeros((*shape, *extra, *x.shape), x.dtype), types)

        state = zeros(program.types)
        state.run.step[...] = UNBORN
        records = {name: zeros(like, checkpoints) for name, like in program.columns.items()}
        return cls(cells, indices, state, records, np.zeros(shape, bool))

    @property
    def step(self) -> np.ndarray:
        return self.state.run.step

    @property
    def running(self) -> np.ndarray:
        return self.state.status == RUNNING

    def stuck(self) -> np.ndarray:
        """Live runs with a coordinate that was pushed and never moved."""
        return self.running & self.any_coordinate(lambda flags: flags == PUSHED)

    def any_coordinate(self, test: Any) -> np.ndarray:
        """Whether the motion flags of any coordinate of a run pass a test."""
        found = np.zeros(self.step.shape, bool)
        for flags in jax.tree.leaves(self.state.motion):
            hits = test(flags)
            if hits.any():
                found |= hits.reshape(*found.shape, -1).any(axis=-1)
        return found


def count_cells(cells: dict[str, np.ndarray]) -> int:
    """With no traced axis there is one cell."""
    return len(next(iter(cells.values()), [None]))


def bytes_per_run(program: Program, checkpoints: int) -> tuple[int, int]:
    """What one run takes on the host: its state, and its records."""
    return tree_bytes(program.types) + 1, checkpoints * tree_bytes(program.columns)
