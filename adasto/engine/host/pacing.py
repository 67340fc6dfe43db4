"""What lies ahead of a run: the horizon, the checkpoints, and the cost of getting to them."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from adasto.engine.host.ensemble import count_cells
from adasto.engine.tracing.program import Program
from adasto.jaxprs.traced import Traced
from adasto.random.streams import MAX_INDEX
from adasto.results.labels import with_step

_COUNTS_AT_ONCE = 2**14


@dataclasses.dataclass(frozen=True)
class Course:
    """Effort is counted in first steps, and known at the `knots`. It paces the driver."""

    steps: int
    checkpoints: np.ndarray
    samples: np.ndarray
    """Gradient samples drawn by each checkpoint, over (cell, checkpoint)."""
    knots: np.ndarray
    effort: np.ndarray

    @classmethod
    def of(
        cls, program: Program, cells: dict[str, np.ndarray], steps: int, checkpoints: np.ndarray
    ) -> Course:
        if isinstance(program.batch_size, int):
            knots = with_step(checkpoints, 0)
            samples = np.broadcast_to(knots * program.batch_size, (count_cells(cells), len(knots)))
            effort = knots
        else:
            even = np.linspace(0, steps, 1025).astype(np.int64)
            knots = np.union1d(
                np.union1d(even, checkpoints), np.geomspace(1, steps).astype(np.int64)
            )
            samples = _cumulative_samples(program.batch_size, cells, knots)
            effort = knots + samples.max(axis=0) / 8
        per_checkpoint = program.measure.cost.work / program.advance.cost.work
        effort = effort + per_checkpoint * np.searchsorted(checkpoints, knots, side="right")
        return cls(
            steps, checkpoints, samples[:, np.searchsorted(knots, checkpoints)], knots, effort
        )

    def effort_at(self, step: int) -> float:
        return float(np.interp(step, self.knots, self.effort))

    def share(self, start: int, end: int) -> float:
        """The part of a run's whole effort that lies between two steps."""
        return (self.effort_at(end) - self.effort_at(start)) / (self.effort[-1] - self.effort[0])

    def leg(self, step: int, target: int, effort: float, most: int) -> tuple[slice, int]:
        """Up to `most` next checkpoints, and the step that an effort reaches from `step`."""
        start = max(step, 0)
        reach = int(np.interp(self.effort_at(start) + effort, self.effort, self.knots))
        end = min(target, max(start + 1, reach))
        first, last = np.searchsorted(self.checkpoints, [step, end], side="right")
        if last - first > most:
            return slice(first, first + most), int(self.checkpoints[first + most - 1])
        return slice(first, last), end


def _cumulative_samples(
    batch_size: Traced, cells: dict[str, np.ndarray], knots: np.ndarray
) -> np.ndarray:
    """The sums of a schedule in int64, read a piece at a time."""
    totals = np.zeros((count_cells(cells), len(knots)), np.int64)
    for row, sums in enumerate(totals):
        cell, before = {name: values[row] for name, values in cells.items()}, 0
        for first in range(0, knots[-1], _COUNTS_AT_ONCE):
            counts = np.arange(first, first + _COUNTS_AT_ONCE, dtype=np.int32)
            sizes = np.asarray(_vectorised(batch_size)(cell, counts))[: knots[-1] - first]
            if sizes.max() > MAX_INDEX:
                raise ValueError(
                    f"The batch_size schedule is NaN or above {MAX_INDEX:,} at step "
                    f"{first + np.argmax(sizes > MAX_INDEX) + 1:,}."
                )
            running = before + np.cumsum(sizes, dtype=np.int64)
            inside = slice(*np.searchsorted(knots, [first, first + len(sizes)], side="right"))
            sums[inside], before = running[knots[inside] - first - 1], running[-1]
    return totals


@functools.lru_cache(maxsize=32)
def _vectorised(batch_size: Traced) -> Any:
    return jax.jit(jax.vmap(batch_size, (None, 0)))
