"""What a statistic reads: values with runs on the last axis, from a result or an array."""

from typing import Any, NamedTuple

import numpy as np

from adasto.arguments import fraction
from adasto.results.labels import locate
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats.estimate import Estimate


class Sample(NamedTuple):
    """Values over (*coords, run)."""

    values: np.ndarray
    coords: dict[str, np.ndarray]
    diverged: np.ndarray
    """Shaped like `values`: whether the run had diverged by then."""

    def rows(self) -> Any:
        """For each entry of the estimate, the values of the runs that had not diverged."""
        for index in np.ndindex(self.values.shape[:-1]):
            row, failed = self.values[index], self.diverged[index]
            yield row[~failed] if failed.any() else row

    def estimate(self, triples: Any, confidence: float, name: str) -> Estimate:
        """An estimate from one (value, low, high) per row."""
        ends = np.array(list(triples), float).T.reshape(3, *self.values.shape[:-1])
        runs, diverged = self.values.shape[-1], self.diverged.sum(axis=-1)
        return Estimate(ends[0], ends[1], ends[2], confidence, runs, name, self.coords, diverged)


def tail(confidence: float) -> float:
    """The chance of missing on one side."""
    return (1 - fraction("confidence", confidence)) / 2


def tally(labels: np.ndarray, kinds: int) -> np.ndarray:
    """How often each of `range(kinds)` occurs along the last axis."""
    return np.apply_along_axis(lambda row: np.bincount(row, minlength=kinds), -1, labels)


def require_result(result: Any) -> None:
    if not isinstance(result, Result):
        raise TypeError(f"This statistic needs an adasto.Result, not {type(result).__name__}.")


def from_array(array: Any) -> Sample:
    """Runs are the last axis, or the dimension "run" of an xarray."""
    coords = None
    if "run" in getattr(array, "dims", ()):
        array = array.transpose(..., "run")
        coords = {dim: array[dim].values for dim in array.dims[:-1]}
        coords = {dim: np.array(labels.tolist()) for dim, labels in coords.items()}
    values = np.asarray(array)
    if values.dtype == object or values.dtype.kind in "USc":
        raise TypeError(
            f"Expected an array of real numbers, not {type(array).__name__} of {values.dtype}."
        )
    if values.ndim == 0 or values.shape[-1] == 0:
        raise ValueError("Expected one value per run, and at least one run.")
    if coords is None:
        coords = {f"axis_{k}": np.arange(size) for k, size in enumerate(values.shape[:-1])}
    return Sample(values, coords, np.broadcast_to(False, values.shape))


def from_metric(result: Result, metric: str, step: Any = None) -> Sample:
    """A scalar metric at one checkpoint, or at all of them."""
    require_result(result)
    if metric not in result.metrics:
        raise ValueError(f"The result has no metric {metric!r}, only {list(result.metrics)}.")
    values = result.metrics[metric]
    if values.ndim != result.status.ndim + 1:
        raise ValueError(f"The metric {metric!r} is an array per run. Record a scalar.")
    (chosen,), steps = locate({"step": result.checkpoints}, {} if step is None else {"step": step})
    values, failed = np.swapaxes(values, -1, -2)[..., chosen, :], result.status == Status.DIVERGED
    diverged = np.broadcast_to(False, values.shape)
    if failed.any():
        ended = np.where(failed, result.ended_at, np.inf)
        diverged = (ended[..., None, :] <= result.checkpoints[:, None])[..., chosen, :]
    return Sample(values, result.grid | steps, diverged)


def read(source: Any, metric: str | None, step: Any) -> Sample:
    """A result's metric, or an array. NaN in an array marks a run that diverged."""
    if isinstance(source, Result):
        sample = from_metric(source, metric or "loss", step)
    elif metric is None and step is None:
        sample = from_array(source)
    else:
        raise TypeError("metric and step go with a result, not with an array.")
    if (missing := np.isnan(sample.values)).any():
        return sample._replace(diverged=sample.diverged | missing)
    return sample
