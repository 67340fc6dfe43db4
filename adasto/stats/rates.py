"""Exponents of power laws."""

import itertools
import math
from typing import Literal

import numpy as np
import scipy.special

from adasto.arguments import positive_number, real_number
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats import means
from adasto.stats.estimate import Estimate, Interval, assembled, tail
from adasto.stats.samples import Row, from_metric, last_checkpoint

_PIECES = 3
_SURE = 1e-3
"""The chance that noise alone makes a slope seem to drift too far."""
_CLEAR_OF_ZERO = 4
"""Standard errors by which a mean must be positive, for its logarithm to be near normal."""


def rate(
    result: Result,
    metric: str = "grad_norm_sq",
    *,
    per: Literal["step", "sample"] = "step",
    between: tuple[float, float] | None = None,
    drift: float = 0.1,
    confidence: float = 0.95,
    survivors: bool = False,
) -> Estimate:
    """The slope of log mean(metric) against the log of the steps. Falling as 1/n gives −1.

    The interval is `mean`'s, for each run's influence on the slope. It covers the slope over the
    window, which a short study may not share with the limit. The value is NaN, with a note, if the
    curve is no power law there or if a run diverged.

    Args:
        result: a study without `stop`.
        metric: the name of a positive metric.
        per: "sample" measures against gradient samples, which is fair to a growing batch.
        between: the first and last step of the window. By default, the last decade.
        drift: how far the slope over a third of the window may lie from that over the whole.
            A window of less than a decade is allowed less, in proportion.
        confidence: the chance that the interval holds the truth.
        survivors: describe only the runs that did not diverge.
    """
    if per not in ("step", "sample"):
        raise ValueError(f'per must be "step" or "sample", not {per!r}.')
    drift = drift if drift == math.inf else positive_number("drift", drift)
    end, steps, miss = last_checkpoint(result), result.checkpoints, tail(confidence)
    first, last = (end / 10, end) if between is None else between
    first, last = real_number("between", first or 0), real_number("between", last or end)
    inside = np.flatnonzero((steps >= max(first, 1)) & (steps <= last))
    if len(inside) < 2:
        raise ValueError(f"A rate needs two checkpoints between steps {first:g} and {last:g}.")
    window = slice(inside[0], inside[-1] + 1)
    if np.any((result.status != Status.DIVERGED) & (result.ended_at < steps[inside[-1]])):
        raise ValueError("Stopped runs are frozen and would flatten the rate. Run without `stop`.")
    failed = ~np.isfinite(from_metric(result, metric, steps[inside[-1]], ever=True).values)
    intervals = []
    for cell in np.ndindex(result.status.shape[:-1]):
        values = np.asarray(result.metrics[metric])[cell][:, window].astype(float)
        failed[cell] |= ~np.isfinite(values @ np.ones(len(inside)))
        times = (steps if per == "step" else result.samples[cell])[window]
        values = values[~failed[cell]] if failed[cell].any() else values
        found = _slope(times, values, miss, drift, metric, result.evaluation_size)
        row = Row(values, unknown=0 if survivors else int(failed[cell].sum()))
        intervals.append(means.with_diverged(found, row))
    return assembled(
        intervals,
        result.grid,
        confidence=confidence,
        runs=failed.shape[-1],
        name=f"exponent of mean {metric}{' of the survivors' * survivors} per {per}",
        diverged=failed.sum(axis=-1),
    )


def _slope(
    times: np.ndarray,
    values: np.ndarray,
    miss: float,
    drift: float,
    metric: str,
    evaluation_size: int | None,
) -> Interval:
    """`values` is over (run, checkpoint)."""
    if not (runs := len(values)):
        return Interval(math.nan)
    curve, weights = np.full(runs, 1 / runs) @ values, _fits(np.log(times))
    if evaluation_size and (curve <= _CLEAR_OF_ZERO * values.std(axis=0) / math.sqrt(runs)).any():
        return Interval(
            math.nan,
            note=f"the noise of evaluating on {evaluation_size:,} examples hides it: "
            "raise evaluation_size, add runs or choose earlier steps",
        )
    if (curve < 0).any():
        raise ValueError(f"The mean of {metric!r} is negative, so it has no power law.")
    if not curve.all():
        return Interval(math.nan, note="the mean reaches 0, so it is no power law")
    slopes, influence = weights @ np.log(curve), (weights / curve) @ values.T
    if len(slopes) == 1 and drift < math.inf:
        return Interval(slopes[0], note="two checkpoints cannot show a power law: record more")
    noise = np.array([(x - influence[0]).std() for x in influence[1:]]) / math.sqrt(runs)
    sure = -scipy.special.stdtrit(max(1, runs - 1), _SURE / (2 * _PIECES))
    allowed = drift * min(1, math.log10(times[-1] / times[0]))
    if (np.abs(slopes[1:] - slopes[0]) > allowed + sure * noise).any():
        local = ", ".join(f"{x:.3g}" for x in slopes[1:])
        return Interval(
            math.nan,
            note=f"it is no power law over this window, in whose parts the slope is {local}: "
            "choose other steps with `between`",
        )
    shift, low, high, note = means.skew_aware(influence[0], miss)
    if note:  # a slope is a ratio, so an unseen run could move it either way
        return Interval(slopes[0], note=note.partition(", give bounds")[0])
    return Interval(slopes[0], slopes[0] + low - shift, slopes[0] + high - shift)


def _fits(logs: np.ndarray) -> np.ndarray:
    """Rows that give least-squares slopes: over all the checkpoints, and over each piece."""
    ends = np.unique(np.searchsorted(logs, np.linspace(logs[0], logs[-1], _PIECES + 1)[1:-1]))
    ends = np.unique([0, *np.clip(ends, 1, max(1, len(logs) - 2)), len(logs) - 1])
    spans = [(0, len(logs) - 1), *(itertools.pairwise(ends) if len(ends) > 2 else ())]
    rows = np.zeros((len(spans), len(logs)))
    for row, (first, last) in zip(rows, spans, strict=True):
        centred = logs[first : last + 1] - logs[first : last + 1].mean()
        row[first : last + 1] = centred / (centred @ centred)
    return rows
