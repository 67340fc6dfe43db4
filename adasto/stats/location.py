"""Means and quantiles over runs. A diverged run is the worst outcome, and is never left out."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import numpy as np
import scipy.special
import scipy.stats

from adasto.arguments import fraction, real_number
from adasto.results.divergence import LOSSES
from adasto.results.result import Result
from adasto.results.run_axis import OverRuns
from adasto.stats import means
from adasto.stats.binomial import share_of
from adasto.stats.estimate import Estimate, Interval
from adasto.stats.samples import Row, Sample, Worst, read

type Method = Literal["skew-aware", "student"]


def mean(
    source: Any,
    metric: str | None = None,
    *,
    step: Any = None,
    confidence: float = 0.95,
    bounds: tuple[float, float] | None = None,
    method: Method = "skew-aware",
    simultaneous: bool = False,
    worst: Worst = None,
    survivors: bool = False,
    frozen: bool = False,
    axis: int | None = None,
) -> Estimate:
    """The mean over runs, at one checkpoint or at each. It is NaN once a run has diverged.

    The interval allows for skew and for a tail that goes on as the most extreme runs suggest. An
    end is infinite where the runs are too few for that, or a few of them carry the mean.

    Args:
        source: a result, an array, or `result.params`, for which a tree of estimates comes back.
            An array's runs are its last axis, unless it comes from a result or is an xarray.
        metric: the name of a result's metric, by default "loss".
        step: a checkpoint. By default there is an entry for each.
        confidence: the chance that an interval holds the truth.
        bounds: the lowest and highest values possible. The interval then holds for every law
            between them, at any number of runs, and a diverged run counts at its bound.
        method: "student" gives Student's interval, which is exact for normal values alone.
        simultaneous: whether all the intervals must hold together, as for a band.
        worst: "high" or "low": the side on which a diverged run lies. It is "high" for `loss` and
            `grad_norm_sq`. For other metrics the interval allows both unless you say.
        survivors: describe only the runs that had not diverged.
        frozen: allow runs that `stop` has ended, at the values where they stopped.
        axis: an array's axis of runs.
    """

    def of(source: Any) -> Estimate:
        sample = read(source, metric, step, axis=axis, worst=worst, frozen=frozen)
        rule = mean_rule(sample.is_boolean, bounds, method)
        return sample.estimate(
            "mean", rule, confidence, survivors=survivors, simultaneous=simultaneous
        )

    return _over_leaves(of, source)


def quantile(
    source: Any,
    metric: str | None = None,
    *,
    q: Any = 0.5,
    step: Any = None,
    confidence: float = 0.95,
    simultaneous: bool = False,
    worst: Worst = None,
    survivors: bool = False,
    frozen: bool = False,
    axis: int | None = None,
) -> Estimate:
    """Quantiles over runs. The interval is between two order statistics, and holds for any law.

    Args:
        q: a level between 0 and 1, or a list of them, which adds an axis "q".
        source, metric, step, confidence, simultaneous, worst, survivors, frozen, axis:
            as in `mean`.
    """
    levels = [fraction("q", each) for each in np.ravel(np.asarray(q, object))]
    if not levels:
        raise ValueError("q must hold at least one level.")

    def of(source: Any) -> Estimate:
        sample = _described(
            source, read(source, metric, step, axis=axis, worst=worst, frozen=frozen)
        )
        name = "quantile" if "q" in sample.coords else "q"
        return sample.estimate(
            "quantiles of" if np.ndim(q) else f"{levels[0]:g} quantile",
            functools.partial(quantiles, levels),
            confidence,
            survivors=survivors,
            simultaneous=simultaneous,
            axis={name: np.array(levels)} if np.ndim(q) else None,
        )

    return _over_leaves(of, source)


def interquartile_mean(
    source: Any,
    metric: str | None = None,
    *,
    step: Any = None,
    confidence: float = 0.95,
    simultaneous: bool = False,
    worst: Worst = None,
    survivors: bool = False,
    frozen: bool = False,
    axis: int | None = None,
) -> Estimate:
    """The mean of the middle half of the runs, which a few bad or diverged ones cannot carry.

    The interval is Tukey and McLaughlin's, with the spread taken out to the quartiles' own
    confidence limits. It is approximate, and needs no moment to be finite.

    Args:
        source, metric, step, confidence, simultaneous, worst, survivors, frozen, axis:
            as in `mean`.
    """

    def of(source: Any) -> Estimate:
        sample = _described(
            source, read(source, metric, step, axis=axis, worst=worst, frozen=frozen)
        )
        return sample.estimate(
            "interquartile mean",
            lambda row, miss: [_either_way(functools.partial(_trimmed, miss=miss), row)[0]],
            confidence,
            survivors=survivors,
            simultaneous=simultaneous,
        )

    return _over_leaves(of, source)


def mean_rule(
    is_boolean: bool, bounds: Any = None, method: Method = "skew-aware"
) -> Callable[[Row, float], list[Interval]]:
    """What `Sample.estimate` takes, for a mean."""
    if method not in ("skew-aware", "student"):
        raise ValueError(f'method must be "skew-aware" or "student", not {method!r}.')
    if bounds is not None:
        if np.shape(bounds) != (2,) or method == "student":
            raise ValueError(f"bounds must be (low, high), with no other method: {bounds!r}.")
        low, high = (real_number("bounds", x) for x in bounds)
        if not 0 < high - low < math.inf:
            raise ValueError(f"bounds must be two finite numbers, the lower first: {bounds!r}.")
        return lambda row, miss: [means.within(row, miss, low, high)]
    if is_boolean:
        return lambda row, miss: [share_of(row, miss)]
    if method == "student":
        return lambda row, miss: [means.with_diverged(means.student(row.values, miss), row)]

    def skew_aware(row: Row, miss: float) -> list[Interval]:
        if means.are_events(row):
            return [means.with_diverged(share_of(Row(row.values), miss), row)]
        return [means.with_diverged(means.skew_aware(row.values, miss, row.terms), row)]

    return skew_aware


def quantiles(levels: list[float], row: Row, miss: float) -> list[Interval]:
    return _either_way(lambda values: order_statistics(values, levels, miss), row)


def order_statistics(values: np.ndarray, levels: list[float], miss: float) -> list[Interval]:
    """Quantiles with exact intervals. An end that too few runs leave open is infinite."""
    if not (count := len(values)):
        return [Interval(math.nan)] * len(levels)
    # Ranks count from 1. Rank 0 and rank count + 1 stand for the infinities.
    ranks = [
        (
            max(1, math.ceil(round(q * count, 9))),
            _lower_rank(count, q, miss),
            count + 1 - _lower_rank(count, 1 - q, miss),
        )
        for q in levels
    ]
    padded = np.concatenate([[-math.inf], values, [math.inf]])
    padded.partition(np.unique(ranks))

    def note(q: float, low: int, high: int) -> str:
        needed = means.runs_to_meet(min(q, 1 - q), miss)
        return f"too few runs: {needed:,} would do" if low == 0 or high > count else ""

    pairs = zip(levels, ranks, strict=True)
    return [Interval(*padded[list(each)])._replace(note=note(q, *each[1:])) for q, each in pairs]


def _either_way(statistic: Callable[[np.ndarray], Any], row: Row) -> list[Interval]:
    """A statistic that grows with each value, whichever side the unknown runs lie on."""

    def placed(above: int, below: int) -> list[Interval]:
        ends = np.repeat([math.inf, -math.inf], [row.above + above, row.below + below])
        found = statistic(np.concatenate([row.values, ends]) if len(ends) else row.values)
        return found if isinstance(found, list) else [found]

    known = placed(0, 0)
    if not row.unknown:
        return known

    def joined(known: Interval, lowest: Interval, highest: Interval) -> Interval:
        # The others' figure stands only if the unknown runs could move it less than chance does.
        stands = known.low <= lowest.value <= highest.value <= known.high
        if stands and math.isfinite(highest.value - lowest.value):
            return Interval(known.value, lowest.low, highest.high, known.note)
        return Interval(math.nan, lowest.low, highest.high, means.survivors_note(known.value))

    return list(map(joined, known, placed(0, row.unknown), placed(row.unknown, 0), strict=True))


def _trimmed(values: np.ndarray, miss: float) -> Interval:
    if not (count := len(values)):
        return Interval(math.nan)
    values, rank = values.astype(float), _lower_rank(count, 0.25, miss)
    with np.errstate(invalid="ignore"):
        centre = float(scipy.stats.trim_mean(values, 0.25))
    if rank < 2:
        needed = next(n for n in range(count, 10**4) if _lower_rank(n, 0.25, miss) >= 2)
        return Interval(centre, note=f"too few runs: {needed:,} would do")
    values.partition([rank - 1, count - rank])
    if not (math.isfinite(values[rank - 1]) and math.isfinite(values[count - rank])):
        return Interval(centre, note="too many runs diverged")
    clipped = means.student(np.clip(values, values[rank - 1], values[count - rank]), miss)
    margin = clipped.high - clipped.low  # twice the half-width, as half of the runs are kept
    return Interval(centre, centre - margin, centre + margin)


@functools.lru_cache(256)
def _lower_rank(count: int, q: float, miss: float) -> int:
    """The largest rank whose value lies above the quantile with probability at most `miss`."""
    return bisect.bisect_right(range(count), miss, key=lambda k: scipy.special.bdtr(k, count, q))


def _described(source: Any, sample: Sample) -> Sample:
    """Only a mean averages away the noise with which a sampler's objective is evaluated."""
    if isinstance(source, Result) and source.evaluation_size and sample.subject.startswith(LOSSES):
        estimated = f"{sample.subject}, as estimated from {source.evaluation_size:,} examples"
        return sample._replace(subject=estimated)
    return sample


def _over_leaves(statistic: Callable[[Any], Estimate], source: Any) -> Any:
    if isinstance(source, np.ndarray | Result) or hasattr(source, "dims"):
        return statistic(source)
    is_list = type(source) in (list, tuple)
    leaves = source if is_list and np.isscalar(next(iter(source), 0)) else jax.tree.leaves(source)
    is_tree = isinstance(source, Mapping) or any(isinstance(x, OverRuns) for x in leaves[:9])
    is_tree |= not is_list and not (len(leaves) == 1 and leaves[0] is source)
    return jax.tree.map(statistic, source) if is_tree else statistic(source)
