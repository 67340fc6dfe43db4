"""Choosing among the cells of a grid."""

import dataclasses
from typing import Any

import numpy as np

from adasto.results.labels import cell_label
from adasto.results.result import Result
from adasto.stats.estimate import Estimate, tail
from adasto.stats.location import mean_rule
from adasto.stats.paired import is_worse, worst_of
from adasto.stats.samples import Row, Sample, from_metric, last_checkpoint

_TIES_SHOWN = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Best:
    """The cell that did best, and those that the runs cannot tell from it."""

    cell: dict[str, Any]
    """Its coordinates, for `result.cell(**best.cell)`."""
    candidates: list[dict[str, Any]]
    """That cell and then its ties, better ones first. The truly best is among them."""
    estimate: Estimate
    """Its mean, with an interval that allows for its having been chosen."""
    labels: list[str]
    """The candidates as text."""

    def __repr__(self) -> str:
        ties = self.labels[1:]
        lines = [f"best: {self.labels[0]}", f"  {self.estimate}"]
        lines += ["cannot be told from:" if ties else "every other cell is worse"]
        lines += [f"  {label}" for label in ties[:_TIES_SHOWN]]
        return "\n".join(
            lines + [f"  and {len(ties) - _TIES_SHOWN:,} more"] * (len(ties) > _TIES_SHOWN)
        )


def best(
    result: Result,
    metric: str = "loss",
    *,
    step: Any = None,
    confidence: float = 0.95,
    maximize: bool = False,
    frozen: bool = False,
) -> Best:
    """The best cell of a sweep, and every cell that its paired runs cannot tell from it.

    The best has the fewest diverged runs, and among such cells the best mean. With the stated
    confidence, `.candidates` holds the cell that is truly best.

    Args:
        result: a sweep. Narrow it first with `result.cell(...)` to choose within a part.
        metric: the name of a metric.
        step: a checkpoint, by default the last. A run that diverged later counts as diverged.
        confidence: the chance that the truly best cell is among the candidates.
        maximize: whether higher values are better.
        frozen: allow runs that `stop` has ended, at the values where they stopped.
    """
    at = last_checkpoint(result) if step is None else step
    if not result.grid:
        raise ValueError("best chooses among the cells of a sweep, and this result has no grid.")
    sample = from_metric(
        result, metric, at, worst=worst_of(metric, maximize), frozen=frozen, ever=True
    )
    cells = list(np.ndindex(sample.values.shape[:-1]))

    def standing(row: Row) -> tuple[int, float]:
        centre = row.values.mean(dtype=float) if len(row.values) else 0.0
        return row.diverged, -centre if maximize else centre

    standings = dict(zip(cells, map(standing, sample.rows()), strict=True))
    first, *others = sorted(cells, key=standings.__getitem__)
    if standings[first][0] == sample.values.shape[-1]:
        raise ValueError("Every run of every cell diverged, so no cell is best.")
    # The truly best cell could lose to any of the others by chance.
    miss, values = 2 * tail(confidence, max(1, len(others))), sample.values
    kept = [first, *(x for x in others if not is_worse(values[x], values[first], miss, maximize))]
    chosen = Sample(values[first], {}, sample.subject, sample.is_boolean)
    each = 1 - 2 * tail(confidence, len(cells))
    estimate = chosen.estimate("mean", mean_rule(sample.is_boolean), each)
    candidates = [
        {name: axis[k].item() for (name, axis), k in zip(result.grid.items(), cell, strict=True)}
        for cell in kept
    ]
    return Best(
        candidates[0],
        candidates,
        dataclasses.replace(estimate, confidence=confidence),
        [cell_label(result.grid, cell) for cell in kept],
    )
