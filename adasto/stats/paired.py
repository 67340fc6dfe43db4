"""Two optimizers on the same noise, run by run."""

import dataclasses
from typing import Any

import numpy as np

from adasto.results.result import Result
from adasto.stats.binomial import share
from adasto.stats.estimate import Estimate
from adasto.stats.location import student
from adasto.stats.samples import Sample, read, require_result


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """A paired comparison of a first result with a second."""

    difference: Estimate
    """The mean of first − second, over the pairs in which neither diverged."""
    first_lower: Estimate
    """The probability that the first is strictly lower. A diverged run loses to one that is not."""
    second_lower: Estimate

    def __repr__(self) -> str:
        return f"{self.difference}\n{self.first_lower}\n{self.second_lower}"


def compare(
    first: Result,
    second: Result,
    metric: str = "loss",
    *,
    step: Any = None,
    confidence: float = 0.95,
) -> Comparison:
    """Compare a metric at one checkpoint, by default the last.

    Both need the same seed and runs, so that each pair shares its noise. A result without a grid
    is compared with every cell of the other.
    """
    require_result(first)
    require_result(second)
    if first.seed != second.seed or not np.array_equal(first.run_indices, second.run_indices):
        raise ValueError(
            "A paired comparison needs the same seed and the same runs in both results."
        )
    grids = [[(name, x.tolist()) for name, x in each.grid.items()] for each in (first, second)]
    if all(grids) and grids[0] != grids[1]:
        raise ValueError("The results have different grids. Choose cells with result.cell(...).")
    if step is None and len(first.checkpoints):
        step = first.checkpoints[-1]
    a, b = read(first, metric, step), read(second, metric, step)
    with np.errstate(invalid="ignore"):
        gaps = a.values.astype(float) - b.values
    pairs = Sample(gaps, a.coords or b.coords, a.diverged | b.diverged)
    triples = (student(row, confidence) for row in pairs.rows())

    def lower(this: Sample, other: Sample, name: str) -> Estimate:
        wins = ~this.diverged & (other.diverged | (this.values < other.values))
        return share(
            wins.sum(axis=-1),
            wins.shape[-1],
            confidence,
            name=f"probability that the {name} is lower",
            coords=pairs.coords,
            diverged=this.diverged.sum(axis=-1),
        )

    return Comparison(
        pairs.estimate(triples, confidence, f"mean {metric}, first − second"),
        lower(a, b, "first"),
        lower(b, a, "second"),
    )
