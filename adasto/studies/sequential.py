"""Adding runs until an interval is narrow enough."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adasto.arguments import fraction, positive_number, whole_number
from adasto.engine.host.execution import Execution, usual_jax
from adasto.engine.step.record import Metric, Record
from adasto.problems.problem import Problem
from adasto.results.result import Result, more_runs
from adasto.stats.estimate import Estimate
from adasto.studies.grid import one_cell
from adasto.studies.study import Study

_FIRST_LOOK = 1024


class Sequential(NamedTuple):
    estimate: Estimate
    result: Result
    reached: bool
    """False if `max_runs` ran out first, or runs diverged. The interval is valid either way."""


@usual_jax()
def simulate_until(
    problem: Problem,
    optimizer: Any,
    statistic: Callable[..., Estimate],
    *,
    width: float,
    steps: float,
    max_runs: float = 2**20,
    confidence: float = 0.95,
    seed: int = 0,
    record: Record | None = Record(),
    stop: Metric | None = None,
    execution: Execution = Execution(),
) -> Sequential:
    """Double the runs until `statistic(result, confidence=...)` has `high - low <= width`.

    Stopping at the first narrow interval would otherwise spoil its coverage. Here the sizes are
    fixed in advance, and the K possible looks each get 1/K of the error, so all their intervals
    hold together with probability `confidence`, wherever it stops.
    """
    width, most = positive_number("width", width), whole_number("max_runs", max_runs)
    study = Study.of(steps, most, seed, record, execution)
    if execution.snapshot is not None:
        raise ValueError("simulate_until takes no snapshot. Extend a `simulate` that has one.")
    doublings = max(0, math.ceil(math.log2(most / _FIRST_LOOK)))
    sizes = [min(most, _FIRST_LOOK * 2**k) for k in range(doublings + 1)]
    each = 1 - (1 - fraction("confidence", confidence)) / len(sizes)
    grid = one_cell(problem, optimizer, study.steps, stop, record)

    def look(result: Result) -> Sequential:
        estimate = statistic(result, confidence=each)
        if not isinstance(estimate, Estimate) or estimate.confidence != each:
            raise TypeError("statistic must return an Estimate at the confidence that it is given.")
        narrow = bool(np.all(estimate.high - estimate.low <= width))
        return Sequential(
            dataclasses.replace(estimate, confidence=confidence, remake=None), result, narrow
        )

    def run(start: int, stop: int) -> Result:
        planned = max(stop - start, 8 * _FIRST_LOOK)  # so that the small looks compile once
        return dataclasses.replace(study, runs=range(start, stop), planned_runs=planned).run(grid)

    found = look(run(0, sizes[0]))
    for size in sizes[1:]:
        # Further runs cannot bring back a mean that divergence has left undefined.
        estimate = found.estimate
        is_lost = np.isnan(estimate.value) & np.isinf(estimate.high - estimate.low)
        if found.reached or np.any(is_lost & (estimate.diverged > 0)):
            break
        found = look(more_runs(found.result, run(len(found.result.run_indices), size)))
    return found
