"""The runs of some cells, held on the host between calls to the device."""

import dataclasses
from typing import Any

import jax
import numpy as np

from adasto.engine.step.tracked import MOVED, PUSHED, RUNNING, Tracked
from adasto.engine.tracing.program import Program
from adasto.pytrees import tree_bytes
from adasto.results.status import Status

UNBORN = -1
"""The step of a run that has not been started."""
_UNWATCHED = 4
"""A motion flag: something happened before a study was extended, perhaps in its new second half."""


@dataclasses.dataclass
class Ensemble:
    """NumPy arrays that lead with the axes (cell, run). Each run is at a step of its own."""

    cells: dict[str, np.ndarray]
    indices: np.ndarray
    state: Tracked
    records: dict[str, np.ndarray]
    suspect: np.ndarray
    """Runs that diverged somewhere past their step, which the guarded kernel must find."""
    goal: np.ndarray
    """The end of a run's latest round, over a last axis of (unguarded, guarded)."""

    @classmethod
    def unborn(
        cls, program: Program, cells: dict[str, np.ndarray], indices: np.ndarray, checkpoints: int
    ) -> Ensemble:
        shape = (count_cells(cells), len(indices))

        def zeros(types: Any, *extra: int) -> Any:
            return jax.tree.map(lambda x: np.zeros((*shape, *extra, *x.shape), x.dtype), types)

        state = zeros(program.types)
        state.run.step[...] = UNBORN
        records = {name: zeros(like, checkpoints) for name, like in program.columns.items()}
        return cls(
            cells,
            indices,
            state,
            records,
            np.zeros(shape, bool),
            np.full((*shape, 2), UNBORN, np.int32),
        )

    @property
    def step(self) -> np.ndarray:
        return self.state.run.step

    @property
    def running(self) -> np.ndarray:
        return self.state.status == RUNNING

    def stuck(self) -> np.ndarray:
        """Live runs with a coordinate that was pushed and never moved."""
        return self.running & self._any_coordinate(lambda flags: flags == PUSHED)

    def arrays(self) -> dict[str, np.ndarray]:
        """All that changes, under the names that a snapshot uses."""
        leaves = jax.tree.leaves_with_path(self.state)
        state = {f"state{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
        records = {f"records/{name}": values for name, values in self.records.items()}
        return records | state | {"suspect": self.suspect, "goal": self.goal}

    def restore(self, saved: dict[str, np.ndarray], columns: np.ndarray) -> None:
        """Take over saved runs. `columns` picks, of their checkpoints, our first ones."""
        require_fit(self.arrays(), saved, leading=3)
        for name, array in self.arrays().items():
            source = saved[name].view(array.dtype)
            if name.startswith("records/"):
                array, source = array[:, :, : len(columns)], source[:, :, columns]
            array[:, : source.shape[1]] = source

    def move_horizon(self, steps: int, dropped: np.ndarray) -> None:
        """Prepare restored runs for a longer study, which lacks the `dropped` checkpoints."""
        late = self.step > steps // 2
        for flags in jax.tree.leaves(self.state.motion):
            flags[~late] = 0
            flags[flags != 0] = _UNWATCHED
        # The loss may have ended these at a step where the longer study does not look at it.
        self.restart((self.state.status == Status.DIVERGED) & np.isin(self.step, dropped))

    def restart_unwatched(self) -> None:
        """Repeat the extended runs whose new steps leave open whether they are stuck."""
        self.restart(
            self.running & self._any_coordinate(lambda x: x & (_UNWATCHED | MOVED) == _UNWATCHED)
        )

    def restart(self, runs: np.ndarray) -> None:
        self.step[runs], self.state.status[runs], self.suspect[runs] = UNBORN, RUNNING, False
        self.goal[runs] = UNBORN

    def _any_coordinate(self, test: Any) -> np.ndarray:
        """Whether the motion flags of any coordinate of a run pass a test."""
        found = np.zeros(self.step.shape, bool)
        for flags in jax.tree.leaves(self.state.motion):
            hits = test(flags)
            if hits.any():
                found |= hits.reshape(*found.shape, -1).any(axis=-1)
        return found


def require_fit(arrays: dict[str, np.ndarray], saved: dict[str, np.ndarray], leading: int) -> None:
    """Raise unless saved arrays have our names, and our types past the `leading` axes."""

    def types(named: dict[str, np.ndarray]) -> dict[str, Any]:
        return {
            name: (
                x.itemsize,
                x.shape[leading if name.startswith("records/") else min(leading, 2) :],
            )
            for name, x in named.items()
        }

    if types(arrays) != types(saved):
        raise ValueError("its arrays have other shapes or another precision")


def count_cells(cells: dict[str, np.ndarray]) -> int:
    """With no traced axis there is one cell."""
    return len(next(iter(cells.values()), [None]))


def bytes_per_run(program: Program, checkpoints: int) -> tuple[int, int]:
    """What one run takes on the host: its state, and its records."""
    return tree_bytes(program.types) + 9, checkpoints * tree_bytes(program.columns)
