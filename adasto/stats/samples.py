"""What a statistic reads: values with runs on the last axis, from a result or an array."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from adasto.results.divergence import ENDED_EARLY, LOSSES, diverged_by
from adasto.results.labels import locate
from adasto.results.names import PER_RUN
from adasto.results.result import Result
from adasto.results.run_axis import diverged_entries, run_axis
from adasto.results.status import Status
from adasto.stats.estimate import Estimate, Interval, assembled, tail

type Worst = Literal["high", "low"] | None
_ENDS = {"high": math.inf, "low": -math.inf, None: math.nan}


class Row(NamedTuple):
    """The runs behind one entry of an estimate."""

    values: np.ndarray
    """Of the runs that had not diverged."""
    above: int = 0
    """Diverged runs that count as higher than any of those."""
    below: int = 0
    unknown: int = 0
    """Diverged runs that could lie on either side."""
    terms: Sequence[np.ndarray] = ()
    """Arrays that add up to the values, if those are paired differences."""

    @classmethod
    def of(cls, values: np.ndarray, terms: Sequence[np.ndarray] = ()) -> Row:
        """From values in which +inf, −inf and NaN stand for the three kinds of diverged run."""
        is_finite = np.isfinite(values)
        if is_finite.all():
            return cls(values, terms=terms)
        rest = values[~is_finite]
        above, below, unknown = (int(x.sum()) for x in (rest > 0, rest < 0, np.isnan(rest)))
        return cls(values[is_finite], above, below, unknown, [x[is_finite] for x in terms])

    @property
    def diverged(self) -> int:
        return self.above + self.below + self.unknown

    @property
    def runs(self) -> int:
        return len(self.values) + self.diverged


class Sample(NamedTuple):
    """Values over (*coords, run). Those of diverged runs are not finite, as `Row.of` reads them."""

    values: np.ndarray
    coords: dict[str, np.ndarray]
    subject: str = ""
    """What the values are, for an estimate's name."""
    is_boolean: bool = False
    terms: Sequence[np.ndarray] = ()
    counted: Any = 0
    """Per row, the diverged runs whose values are already right, and so are not marked."""

    def rows(self) -> Iterator[Row]:
        for index in np.ndindex(self.values.shape[:-1]):
            yield Row.of(
                np.ascontiguousarray(self.values[index]), [term[index] for term in self.terms]
            )

    def estimate(
        self,
        name: str,
        intervals: Callable[[Row, float], list[Interval]],
        confidence: float,
        *,
        survivors: bool = False,
        simultaneous: bool = False,
        axis: dict[str, np.ndarray] | None = None,
    ) -> Estimate:
        """`intervals(row, miss)` gives one interval, or one for each label of a further `axis`."""
        coords = self.coords | (axis or {})
        shape = tuple(map(len, coords.values()))
        miss, entries, counts = tail(confidence, math.prod(shape) if simultaneous else 1), [], []
        for row in self.rows():
            found = intervals(Row(row.values, terms=row.terms) if survivors else row, miss)
            entries += found
            counts += [row.diverged] * len(found)
        return assembled(
            entries,
            coords,
            confidence=confidence,
            runs=self.values.shape[-1],
            name=f"{name} {self.subject}".strip() + " of the survivors" * survivors,
            diverged=np.reshape(counts, shape) + (0 if axis else self.counted),
            simultaneous=simultaneous,
        )


def require_result(result: Any) -> None:
    if not isinstance(result, Result):
        raise TypeError(f"This statistic needs an adasto.Result, not {type(result).__name__}.")


def read(
    source: Any,
    metric: str | None = None,
    step: Any = None,
    *,
    axis: int | None = None,
    worst: Worst = None,
    frozen: bool = False,
    ever: bool = False,
) -> Sample:
    """A result's metric, or an array, in which a value that is not finite marks a diverged run."""
    if isinstance(source, Result) and axis is None:
        return from_metric(source, metric or "loss", step, worst=worst, frozen=frozen, ever=ever)
    if metric is not None or step is not None or isinstance(source, Result):
        raise TypeError("metric and step go with a result, and axis with an array.")
    return from_array(source, axis, worst=worst, frozen=frozen, ever=ever)


def from_array(
    array: Any,
    axis: int | None = None,
    *,
    worst: Worst = None,
    frozen: bool = False,
    ever: bool = False,
) -> Sample:
    """Runs are on `axis`. By default: an xarray's "run", a result's own axis, or else the last.

    With `ever`, every diverged run that the array knows of counts as one, whatever its value.
    """
    if np.ma.is_masked(array):
        raise ValueError("The sample has masked values. Fill them, or leave their runs out.")
    if axis is None and "run" in getattr(array, "coords", ()) and "run" not in array.dims:
        raise ValueError("The selection holds a single run, and a statistic is over runs.")
    if axis is None and "run" in getattr(array, "dims", ()):
        return _from_xarray(array.transpose(..., "run"), worst, frozen, ever)
    values = _numbers(array)
    # A loss of +inf shows its side by itself.
    marked = _marked(values, diverged_entries(array) & (values != np.inf), worst)
    marked = np.moveaxis(marked, run_axis(array) if axis is None else axis, -1)
    coords = {f"axis_{k}": np.arange(size) for k, size in enumerate(marked.shape[:-1])}
    return Sample(marked, coords, is_boolean=values.dtype == bool)


def from_metric(
    result: Result,
    metric: str,
    step: Any = None,
    *,
    worst: Worst = None,
    frozen: bool = False,
    ever: bool = False,
) -> Sample:
    """A scalar metric at one checkpoint, or at all of them.

    With `ever`, a run counts as diverged even if it did so only later.
    """
    require_result(result)
    if metric not in result.metrics:
        raise ValueError(f"The result has no metric {metric!r}, only {list(result.metrics)}.")
    values = np.asarray(result.metrics[metric])
    if values.ndim != result.status.ndim + 1:
        raise ValueError(
            f"The metric {metric!r} is an array per run. Pass result.data[{metric!r}] instead."
        )
    if np.ndim(step):
        raise TypeError(f"step must be one checkpoint, or None for all of them, not {step!r}.")
    (chosen,), steps = locate({"step": result.checkpoints}, {} if step is None else {"step": step})
    at, diverged = result.checkpoints[chosen], False
    _require_live(result.status, result.ended_at, at.max(), frozen)
    values = _numbers(np.swapaxes(values, -1, -2)[..., chosen, :])
    values = np.ascontiguousarray(values) if not steps else values  # it is read several times
    if (result.status == Status.DIVERGED).any():
        by = np.full_like(result.checkpoints, result.steps) if ever else result.checkpoints
        diverged = np.swapaxes(diverged_by(result.status, result.ended_at, by), -1, -2)
        diverged = diverged[..., chosen, :]
    marked = _marked(values, diverged, worst or ("high" if metric in LOSSES else None))
    subject = metric + " (stopped runs at their last value)" * (frozen and result.has_stop)
    return Sample(marked, result.grid | steps, subject, values.dtype == bool)


def last_checkpoint(result: Result) -> int:
    require_result(result)
    if not len(result.checkpoints):
        raise ValueError("The result has no metrics: it was run with record=None.")
    return int(result.checkpoints[-1])


def _from_xarray(array: Any, worst: Worst, frozen: bool, ever: bool) -> Sample:
    """`result.data` carries each run's status along as coordinates."""
    values, diverged = _numbers(array), False
    coords = {dim: np.array(array[dim].values.tolist()) for dim in array.dims[:-1]}
    sample = Sample(values, coords, is_boolean=values.dtype == bool)
    if array.name in PER_RUN or "flag_meanings" in array.attrs:  # it is about the status itself
        return sample
    if {"status", "ended_at"} <= set(array.coords):
        status, ended_at = array["status"].variable, array["ended_at"].variable
        step = array["step"].variable if "step" in array.coords else None
        if status.values.any():  # not all COMPLETED
            _require_live(status, ended_at, step, frozen)
            failed = (status == Status.DIVERGED) & (ever or step is None or ended_at <= step)
            diverged = failed.set_dims(dict(array.sizes)).transpose(*array.dims).values
    elif ENDED_EARLY in array["run"].attrs:
        raise ValueError(
            "Some of these runs diverged or stopped, and the array no longer says which, as when "
            "two results or cells are combined. Use stats.compare, or pass .values to take the "
            "numbers as they are."
        )
    if array.name in LOSSES and not worst:
        if sample.is_boolean and not ever:  # a comparison keeps the name, and is right for +inf
            return sample._replace(
                counted=np.count_nonzero(diverged, axis=-1) if np.any(diverged) else 0
            )
        # Arithmetic may have turned +inf into −inf, which then still shows the side.
        diverged = diverged & np.isfinite(values)
    return sample._replace(values=_marked(values, diverged, worst))


def _require_live(status: Any, ended_at: Any, step: Any, frozen: bool) -> None:
    """`step` is None where it is not known."""
    stopped = (status == Status.STOPPED) if step is None else (ended_at < step)
    if not frozen and ((status != Status.DIVERGED) & stopped).any():
        raise ValueError(
            "Some runs stopped early, and their records stand still from then on. Run without "
            "`stop`, choose an earlier step, or pass frozen=True to use the values at which they "
            "stopped."
        )


def _numbers(array: Any) -> np.ndarray:
    values = np.asarray(array)
    if values.dtype == object or values.dtype.kind in "USc":
        raise TypeError(
            f"Expected an array of real numbers, not {type(array).__name__} of {values.dtype}."
        )
    if values.ndim == 0 or values.size == 0:
        raise ValueError("Expected one value per run, and at least one run.")
    return values if values.dtype.kind in "biuf" else values.astype(np.float32)  # bfloat16


def _marked(values: np.ndarray, diverged: Any, worst: Worst) -> np.ndarray:
    if worst not in _ENDS:
        raise ValueError(f'worst must be "high", "low" or None, not {worst!r}.')
    if worst and values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        diverged = diverged | ~is_finite
    return np.where(diverged, _ENDS[worst], values) if np.any(diverged) else values
