"""Many runs in every cell of a grid."""

from collections.abc import Callable, Mapping
from typing import Any

from adasto.engine.host.execution import Execution, usual_jax
from adasto.engine.step.record import Metric, Record
from adasto.results.result import Result
from adasto.studies.grid import read_axes, trace_grid
from adasto.studies.study import Study


@usual_jax()
def sweep(
    build: Callable[..., tuple[Any, Any]],
    grid: Mapping[str, Any],
    *,
    steps: float,
    runs: float,
    seed: int = 0,
    record: Record | None = Record(),
    stop: Metric | None = None,
    execution: Execution = Execution(),
    keep_state: bool = True,
) -> Result:
    """`simulate` in every cell of a grid, with the same noise for run i in all of them.

    `build(**cell)` returns `(problem, optimizer)`, and a cell equals `simulate` of those. Cells
    whose code differs only in floats or data are compiled once.
    With `keep_state=False` the result holds no `params` or `opt_state`, and the grid goes
    in pieces, so its states need not fit in memory together.
    """
    if not callable(build):
        raise TypeError(f"build must be a function from a cell to (problem, optimizer): {build!r}.")
    study, axes = Study.of(steps, runs, seed, record, execution), read_axes(grid)
    return study.run(trace_grid(build, axes, study.steps, stop, record), keep_state)
