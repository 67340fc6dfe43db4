"""Probabilities, with exact intervals."""

from typing import Any

import numpy as np
import scipy.special

from adasto.stats.estimate import Estimate
from adasto.stats.samples import from_array, tail


def probability(booleans: Any, confidence: float = 0.95) -> Estimate:
    """The share of true values, with the exact interval of Clopper and Pearson.

    Runs are the last axis, or the dimension "run" of an xarray.
    """
    values, coords, _ = from_array(booleans)
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise ValueError("probability needs booleans, such as result.status == Status.STOPPED.")
    return share(
        np.count_nonzero(values, axis=-1),
        values.shape[-1],
        confidence,
        name="probability",
        coords=coords,
    )


def share(hits: Any, runs: int, confidence: float, *, unknown: Any = 0, **about: Any) -> Estimate:
    """`hits` of `runs`. The interval allows the `unknown` runs to go either way."""
    low, _ = bounds(hits, runs, confidence)
    _, high = bounds(hits + unknown, runs, confidence)
    with np.errstate(invalid="ignore"):
        value = np.divide(hits, runs - unknown)
    return Estimate(value, low, high, confidence, runs, **about)


def bounds(hits: Any, runs: Any, confidence: float) -> tuple[Any, Any]:
    """The Clopper–Pearson interval: quantiles of two beta laws."""
    low = scipy.special.betaincinv(hits, runs - hits + 1, tail(confidence))
    high = scipy.special.betainccinv(hits + 1, runs - hits, tail(confidence))
    return np.where(hits == 0, 0.0, low), np.where(hits == runs, 1.0, high)
