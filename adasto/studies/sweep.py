"""Many runs in every cell of a grid."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from adasto.engine.host.execution import Execution
from adasto.engine.step.record import Metric, Record
from adasto.engine.tracing.programs import built, program_for
from adasto.results.result import Result
from adasto.studies.grid import Axis, groups, read_axes
from adasto.studies.part import Part
from adasto.studies.study import Study

_NEEDS_A_VALUE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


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

    `build(**cell)` returns `(problem, optimizer)`. Axes of floats are traced, so they compile
    once. Axes of integers, strings or booleans, and dicts of label: object, compile once per
    value. With `keep_state=False` the result holds no `params` or `opt_state`, and the grid goes
    in pieces, so its states need not fit in memory together.
    """
    if not callable(build):
        raise TypeError(f"build must be a function from a cell to (problem, optimizer): {build!r}.")
    study, axes = Study.of(steps, runs, seed, record, execution), read_axes(grid)
    try:
        parts = _parts(build, axes, stop, record)
    except TypeError as error:
        needs_a_value = isinstance(error, _NEEDS_A_VALUE) or "Tracer" in str(error)
        if not (needs_a_value and any(axis.traced for axis in axes.values())):
            raise
        static = {name: dataclasses.replace(axis, traced=False) for name, axis in axes.items()}
        parts = _parts(build, static, stop, record)
        warnings.warn(
            "A float of the grid is used as a plain Python number, so every cell is compiled on "
            f"its own. jax.numpy would compile once. {str(error).splitlines()[0]}",
            stacklevel=2,
        )
    if clash := axes.keys() & parts[0].program.columns.keys():
        raise ValueError(f"{clash.pop()!r} names both an axis and a metric.")
    if len({str({k: x.shape for k, x in part.program.columns.items()}) for part in parts}) > 1:
        raise ValueError("A metric's shape differs between cells. Record scalars, such as norms.")
    return study.run(parts, {name: axis.labels for name, axis in axes.items()}, keep_state)


def _parts(
    build: Callable[..., Any], axes: dict[str, Axis], stop: Metric | None, record: Record | None
) -> list[Part]:
    parts, dtype = [], jax.dtypes.canonicalize_dtype(float)
    for fixed, cells, places in groups(axes):
        for cell in _cells_to_check(cells):
            try:
                built(build, fixed | cell)
            except ValueError as error:
                raise ValueError(f"In the cell {fixed | cell}: {error}") from error
        example = {name: float(values[0]) for name, values in cells.items()}
        program, digests = program_for(build, fixed, example, stop, record)
        values = {name: x.astype(dtype) for name, x in cells.items()}
        parts.append(Part(program, digests, values, places))
    return parts


def _cells_to_check(cells: dict[str, np.ndarray]) -> list[dict[str, float]]:
    """Traced settings escape every check, so the grid's corners are also built with plain ones."""
    ends = [sorted({float(values.min()), float(values.max())}) for values in cells.values()]
    return [dict(zip(cells, corner, strict=True)) for corner in itertools.product(*ends) if corner]
