"""Exponents of power laws."""

from typing import Literal

import numpy as np
import scipy.stats

from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats.estimate import Estimate
from adasto.stats.samples import Sample, read, tail, tally

_MOST_GROUPS = 500
_FEWEST_RUNS = 20


def rate(
    result: Result,
    metric: str = "grad_norm_sq",
    *,
    per: Literal["step", "sample"] = "step",
    between: tuple[float, float] | None = None,
    confidence: float = 0.95,
) -> Estimate:
    """The slope of log mean(metric) against the log of the steps, or of the gradient samples.

    A metric that falls as 1/n gives −1. The fit uses the checkpoints `between` two steps, by
    default the last decade. The interval resamples whole runs, whose checkpoints are correlated.
    It covers the slope over that window, which a short study may not share with the limit.
    """
    if per not in ("step", "sample"):
        raise ValueError(f'per must be "step" or "sample", not {per!r}.')
    sample, steps = read(result, metric, None), result.checkpoints
    first, last = between or (steps[-1] / 10, steps[-1])
    window = (steps >= max(first, 1)) & (steps <= last)
    if window.sum() < 2:
        raise ValueError(f"A rate needs two checkpoints between steps {first:g} and {last:g}.")
    if np.any((result.status != Status.DIVERGED) & (result.ended_at < steps[window][-1])):
        raise ValueError("Stopped runs are frozen and would flatten the rate. Run without `stop`.")
    failed = sample.diverged[..., window, :].any(axis=-2)
    triples = [
        _slope(
            (steps if per == "step" else result.samples[index])[window],
            sample.values[index][window][:, ~failed[index]],
            metric,
            confidence,
        )
        for index in np.ndindex(result.status.shape[:-1])
    ]
    name = f"exponent of mean {metric} per {per}"
    return Sample(failed, result.grid, failed).estimate(triples, confidence, name)


def _slope(
    times: np.ndarray, values: np.ndarray, metric: str, confidence: float
) -> tuple[float, float, float]:
    """`values` is over (checkpoint, run)."""
    runs, miss = values.shape[1], tail(confidence)
    if not runs or not np.isfinite(values).all():
        return np.nan, -np.inf, np.inf
    # Whole runs are pooled into groups, so that a million of them cost no more than 500.
    starts = np.linspace(0, runs, min(runs, _MOST_GROUPS), endpoint=False).astype(int)
    sums = np.add.reduceat(values, starts, axis=1, dtype=float).T
    if (sums.sum(axis=0) < 0).any():
        raise ValueError(f"The mean of {metric!r} is negative, so it has no power law.")
    centred = np.log(times) - np.log(times).mean()

    def slope(groups: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.log(tally(groups, len(sums)) @ sums) @ centred / (centred @ centred)

    with np.errstate(all="ignore"):  # a mean of exactly 0 has no slope
        value = float(slope(np.arange(len(sums))))
        if runs < _FEWEST_RUNS or not np.isfinite(value):
            return value if np.isfinite(value) else np.nan, -np.inf, np.inf
        error = scipy.stats.bootstrap(
            (np.arange(len(sums)),), slope, n_resamples=999, method="percentile", rng=0
        ).standard_error
    margin = float(scipy.stats.t.isf(miss, len(sums) - 1) * error) if np.isfinite(error) else np.inf
    return value, value - margin, value + margin
