"""What lies ahead of a run: the horizon, the checkpoints, and the cost of getting to them."""

import dataclasses
from collections.abc import Callable

import numpy as np

from adasto.engine.tracing.program import Program
from adasto.random.streams import MAX_INDEX
from adasto.results.labels import with_step

_COUNTS_AT_ONCE = 2**14

type BatchSizes = Callable[[int, np.ndarray], np.ndarray]
"""From a cell's number and some counts, its schedule's values there."""


@dataclasses.dataclass(frozen=True)
class Pacing:
    """`effort` is the estimated cumulative cost, tabulated at `knots`. The first step costs 1."""

    steps: int
    checkpoints: np.ndarray
    samples: np.ndarray
    """Gradient samples drawn by each checkpoint, over (cell, checkpoint)."""
    knots: np.ndarray
    effort: np.ndarray

    @classmethod
    def of(
        cls, program: Program, cells: int, sizes: BatchSizes, steps: int, checkpoints: np.ndarray
    ) -> Pacing:
        if isinstance(program.batch_size, int):
            knots = with_step(checkpoints, 0)
            samples = np.broadcast_to(knots * program.batch_size, (cells, len(knots)))
            effort = knots
        else:
            even = np.linspace(0, steps, 1025).astype(np.int64)
            knots = np.union1d(
                np.union1d(even, checkpoints), np.geomspace(1, steps).astype(np.int64)
            )
            samples = _cumulative_samples(sizes, cells, knots)
            effort = knots + samples.max(axis=0) / 8
        per_checkpoint = program.measure.cost.work / program.step.cost.work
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


def _cumulative_samples(batch_sizes: BatchSizes, cells: int, knots: np.ndarray) -> np.ndarray:
    """The sums of a schedule in int64, read a piece at a time."""
    totals = np.zeros((cells, len(knots)), np.int64)
    for cell, sums in enumerate(totals):
        before = 0
        for first in range(0, knots[-1], _COUNTS_AT_ONCE):
            counts = np.arange(first, min(knots[-1], first + _COUNTS_AT_ONCE), dtype=np.int32)
            sizes = batch_sizes(cell, counts)
            if sizes.max() > MAX_INDEX:
                raise ValueError(
                    f"The batch_size schedule is NaN or above {MAX_INDEX:,} at step "
                    f"{first + np.argmax(sizes > MAX_INDEX) + 1:,}."
                )
            running = before + np.cumsum(sizes, dtype=np.int64)
            inside = slice(*np.searchsorted(knots, [first, first + len(sizes)], side="right"))
            sums[inside], before = running[knots[inside] - first - 1], running[-1]
    return totals
