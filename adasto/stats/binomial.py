"""Probabilities, with exact intervals."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import scipy.special

from adasto.stats.estimate import Estimate, Interval, tail
from adasto.stats.means import survivors_note
from adasto.stats.samples import Row, Sample, Worst, from_array


def probability(
    booleans: Any,
    confidence: float = 0.95,
    *,
    simultaneous: bool = False,
    worst: Worst = None,
    survivors: bool = False,
    frozen: bool = False,
    axis: int | None = None,
) -> Estimate:
    """The share of true values, with Clopper and Pearson's interval, which holds exactly.

    A diverged run's loss is +inf, so `result.data["loss"] > 1` counts it. For an event made from
    another metric, the interval lets such a run go either way, and the value is NaN.

    Args:
        booleans: one per run. Runs are the last axis, or the dimension "run" of an xarray.
        confidence: the chance that an interval holds the truth.
        worst: "high" counts a diverged run as true, and "low" as false.
        simultaneous, survivors, frozen, axis: as in `mean`.
    """
    sample = from_array(booleans, axis, worst=worst, frozen=frozen, ever=survivors)
    if not sample.is_boolean and not np.isin(booleans, (0, 1)).all():
        raise ValueError("probability needs booleans, such as result.status == Status.STOPPED.")
    return probability_of(sample, confidence, survivors=survivors, simultaneous=simultaneous)


def probability_of(sample: Sample, confidence: float, **options: Any) -> Estimate:
    if sample.values.dtype == bool and not options.get("survivors"):  # all rows at once
        hits, runs = np.count_nonzero(sample.values, axis=-1), sample.values.shape[-1]
        about: Any = {"name": "probability", "coords": sample.coords, "diverged": sample.counted}
        return share(
            hits, runs, confidence, simultaneous=options.get("simultaneous", False), **about
        )
    found = sample.estimate(
        "probability", lambda row, miss: [share_of(row, miss)], confidence, **options
    )
    return dataclasses.replace(found, remake=functools.partial(probability_of, sample, **options))


def share_of(row: Row, miss: float) -> Interval:
    seen = np.count_nonzero(row.values)
    hits, runs = seen + row.above, row.runs
    low, high = float(bounds(hits, runs, miss)[0]), float(bounds(hits + row.unknown, runs, miss)[1])
    if row.unknown or not runs:
        alone = seen / len(row.values) if len(row.values) else math.nan
        return Interval(math.nan, low, high, survivors_note(alone))
    return Interval(hits / runs, low, high)


def share(
    hits: Any,
    runs: int,
    confidence: float,
    *,
    unknown: Any = 0,
    value: Any = None,
    simultaneous: bool = False,
    **about: Any,
) -> Estimate:
    """`hits` of `runs`. The interval allows the `unknown` runs to go either way."""
    miss = tail(confidence, np.size(hits) if simultaneous else 1)
    low, high = bounds(hits, runs, miss)[0], bounds(hits + unknown, runs, miss)[1]
    if value is None:
        with np.errstate(invalid="ignore"):
            value = np.divide(hits, runs - unknown)
    about |= {"simultaneous": simultaneous}
    remake = functools.partial(share, hits, runs, unknown=unknown, value=value, **about)
    return Estimate(value, low, high, confidence, runs, remake=remake, **about)


def bounds(hits: Any, runs: Any, miss: float) -> tuple[Any, Any]:
    """The Clopper–Pearson interval: quantiles of two beta laws."""
    low = scipy.special.betaincinv(hits, runs - hits + 1, miss)
    high = scipy.special.betainccinv(hits + 1, runs - hits, miss)
    return np.where(hits == 0, 0.0, low), np.where(hits == runs, 1.0, high)
