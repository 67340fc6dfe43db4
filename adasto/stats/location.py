"""Means and quantiles. They describe the runs that have not diverged, and count the others."""

import bisect
import math
from typing import Any

import numpy as np
import scipy.special

from adasto.arguments import fraction
from adasto.stats.binomial import bounds
from adasto.stats.estimate import Estimate
from adasto.stats.samples import read, tail


def mean(
    source: Any, metric: str | None = None, *, step: Any = None, confidence: float = 0.95
) -> Estimate:
    """The mean over runs with Student's interval, at one checkpoint or at each.

    `source` is a result, whose `metric` defaults to "loss", or an array with runs last. The
    interval needs a finite variance and, for skewed values, some hundreds of runs.
    """
    sample = read(source, metric, step)
    interval = _share if sample.values.dtype == bool else student
    triples = (interval(row, confidence) for row in sample.rows())
    return sample.estimate(triples, confidence, f"mean {metric or ''}".strip())


def quantile(
    source: Any,
    metric: str | None = None,
    *,
    q: float = 0.5,
    step: Any = None,
    confidence: float = 0.95,
) -> Estimate:
    """A quantile over runs, between two order statistics. The interval holds for any law."""
    sample = read(source, metric, step)
    triples = (order_statistics(row, q, confidence) for row in sample.rows())
    return sample.estimate(triples, confidence, f"{q:g} quantile {metric or ''}".strip())


def student(values: np.ndarray, confidence: float) -> tuple[float, float, float]:
    """A mean and its interval, which is the whole line where the values cannot bound it."""
    count, level = len(values), 1 - tail(confidence)
    values = values.astype(float)
    with np.errstate(invalid="ignore"):
        centre = values.mean() if count else math.nan
    if count < 2 or not math.isfinite(centre):
        return centre, -math.inf, math.inf
    scale = np.abs(values).max() or 1.0  # squares of tiny probabilities would underflow
    spread = (values / scale).std(ddof=1) * scale
    margin = scipy.special.stdtrit(count - 1, level) * spread / math.sqrt(count)
    return centre, centre - margin, centre + margin


def order_statistics(values: np.ndarray, q: float, confidence: float) -> tuple[float, float, float]:
    """A quantile and its exact interval. An end that too few runs leave open is infinite."""
    count, q, miss = len(values), fraction("q", q), tail(confidence)
    if not count:
        return math.nan, -math.inf, math.inf
    # Ranks count from 1. Rank 0 and rank count + 1 stand for the infinities.
    middle = max(1, math.ceil(round(q * count, 9)))
    ranks = [middle, _lower_rank(count, q, miss), count + 1 - _lower_rank(count, 1 - q, miss)]
    padded = np.concatenate([[-math.inf], values, [math.inf]])
    padded.partition(ranks)
    return padded[ranks[0]], padded[ranks[1]], padded[ranks[2]]


def _share(events: np.ndarray, confidence: float) -> tuple[float, ...]:
    """Student's interval would have no width if no run, or every run, had the event."""
    return events.mean() if len(events) else math.nan, *bounds(
        events.sum(), len(events), confidence
    )


def _lower_rank(count: int, q: float, miss: float) -> int:
    """The largest rank whose value lies above the quantile with probability at most `miss`."""
    return bisect.bisect_right(range(count), miss, key=lambda k: scipy.special.bdtr(k, count, q))
