"""Intervals for the mean of one row of runs. docs/statistics.md explains and calibrates them."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.optimize
import scipy.special

from adasto.stats.estimate import Interval
from adasto.stats.samples import Row

_RARE = 1 / 20
"""The runs must be enough to have met an outcome of this probability."""
_SKEWED, RUNS_IF_SKEWED, _RUNS_FOR_PRODUCTS = 0.8, 800, 4000
"""Fewer skewed runs look alike whether or not one in a few hundred lags far behind."""
_REACH, _HEAVIEST, _MANY = 0.7, 0.8, 1000
"""How far a tail is extrapolated, which is less far once many runs have shown it. These and the
three above were set on real final losses, and `make calibration` checks them on fresh ones."""
_UNTOLD = 25
"""How many times further out than the others an unseen run may lie, among too few skewed ones."""
_EXTREMES = 20
"""The runs from which the weight of a tail is judged."""
_ROUNDING = 2.0**-23
_STAKES = 2.0 ** -np.arange(17)


class _Shape:
    """The deviations of at least two values that differ, in units of the largest."""

    def __init__(self, values: np.ndarray) -> None:
        self.count, gaps = len(values), values.astype(float)
        with np.errstate(over="ignore", invalid="ignore"):
            self.centre = float(gaps.mean())
        if not math.isfinite(self.centre):  # the sum overflowed
            self.centre = float((gaps / self.count).sum())
        gaps -= self.centre
        self.scale = max(gaps.max(), -gaps.min())
        gaps /= self.scale
        squares = gaps * gaps
        self.second, self.third, self._gaps = squares.sum(), squares @ gaps, gaps
        # Few runs lie this far out, so sorting them is quick.
        self._outer = gaps.compress(squares > 4 * self.second / self.count)
        self.excess = np.abs(gaps, out=squares).sum() / 2

    @property
    def spread(self) -> float:
        return self.scale * math.sqrt(self.second / self.count)

    def is_skewed(self, side: int) -> bool:
        return side * math.sqrt(self.count) * self.third > _SKEWED * self.second**1.5

    def extremes(self, side: int) -> np.ndarray:
        """The distances of the furthest runs on one side of the mean, the nearest of them first."""
        far = side * self._outer[side * self._outer > 0]
        far = far if len(far) > _EXTREMES else side * self._gaps[side * self._gaps > 0]
        return (
            np.sort(np.partition(far, -min(len(far), _EXTREMES + 1))[-_EXTREMES - 1 :])
            if len(far)
            else np.ones(1)
        )

    def unseen(self, side: int, top: np.ndarray, miss: float, degree: int = 1) -> float:
        """How far out the next run might lie, if the tail goes on as its extremes suggest."""
        heaviness = np.log(top[1:] / top[0]).mean() if len(top) > _EXTREMES else math.inf  # Hill's
        reach = _REACH * (1 if self.is_skewed(side) else 0.5) * min(1, _MANY / self.count) ** 0.5
        return top[-1] * miss ** (-reach * min(degree * _HEAVIEST, heaviness))


def skew_aware(
    values: np.ndarray, miss: float, terms: Sequence[np.ndarray] = (), degree: int = 1
) -> Interval:
    """Each end is a quantile of the Bayesian bootstrap, with one more run beyond all the others.

    With that run at a known limit it is Gaffke's bound (2005). Here the tail is extrapolated. If
    the values are sums, as paired differences are, the noise of one of the `terms` can hide the
    other's tail, so each is looked at too. Products of two values have `degree` 2: their tail may
    be twice as heavy, and a few of them usually do carry the mean.
    """
    if (count := len(values)) < 2:
        return Interval(float(values[0]) if count else math.nan, note=_too_few(miss, False))
    if _is_constant(values):
        centre = float(values[0] + (values.astype(float) - values[0]).mean())
        if count < max(runs_to_meet(_RARE, miss), RUNS_IF_SKEWED):
            return Interval(centre, note=f"all runs agree, but {_too_few(miss, True)}")
        return Interval(centre, float(values.min()), float(values.max()))
    shape = _Shape(values)
    if count < runs_to_meet(_RARE, miss):
        return Interval(
            shape.centre, note=_too_few(miss, shape.is_skewed(1) or shape.is_skewed(-1))
        )
    shapes = [_Shape(x) for x in terms if count < _MANY * _EXTREMES and not _is_constant(x)]

    def reach(side: int) -> tuple[float, str]:
        if shape.is_skewed(side) and count < RUNS_IF_SKEWED:
            return math.inf, _too_few(miss, True)
        top = shape.extremes(side)
        if degree == 1 and (len(top) <= _EXTREMES or top[-1] > shape.excess / 2):
            return math.inf, _carried_by_few(count, side)
        unseen = shape.unseen(side, top, miss, degree)
        for term in (x for x in shapes if x.is_skewed(side)):
            far = term.extremes(side)
            hidden = max(term.unseen(side, far, miss), _UNTOLD * far[-1] * (count < RUNS_IF_SKEWED))
            # What the terms share cancels in their extremes as it does in their spread.
            left = min(1, shape.spread / term.spread)
            unseen = max(unseen, left * hidden * term.scale / shape.scale)
        return _dirichlet_quantile(count, shape.second, side * shape.third, unseen, miss), ""

    (down, why_down), (up, why_up) = reach(-1), reach(1)
    low, high = shape.centre - shape.scale * down, shape.centre + shape.scale * up
    return Interval(shape.centre, low, high, why_up or why_down)


def of_products(first: np.ndarray, second: np.ndarray, miss: float, skewed: bool) -> Interval:
    """The covariance of centred values. `skewed` says whether either of them is."""
    count = len(first)
    found = skew_aware(first * second * (count / max(1, count - 1)), miss, degree=2)
    if count < 2 or (skewed and count < _RUNS_FOR_PRODUCTS):
        note = f"too few runs to rule out a rare extreme: {_RUNS_FOR_PRODUCTS:,} would do"
        return Interval(found.value if count > 1 else math.nan, note=note)
    return found


def are_events(row: Row) -> bool:
    """Whether ample runs are all 0 or 1, as an event recorded as a number is."""
    values = row.values
    is_likely = len(values) >= RUNS_IF_SKEWED and not len(row.terms) and values[0] in (0, 1)
    return is_likely and bool(np.all((values == 0) | (values == 1)))


def is_skewed(values: np.ndarray) -> bool:
    if len(values) < 2 or _is_constant(values):
        return False
    return any(map(_Shape(values).is_skewed, (-1, 1)))


def _is_constant(values: np.ndarray) -> bool:
    """But for a few last bits."""
    first = float(values[0])
    slack = 4 * abs(first) * (float(np.finfo(values.dtype).eps) if values.dtype.kind == "f" else 0)
    return abs(float(values[-1]) - first) <= slack and bool(np.ptp(values.astype(float)) <= slack)


def student(values: np.ndarray, miss: float) -> Interval:
    count, values = len(values), values.astype(float)
    if count < 2:
        return Interval(values.mean() if count else math.nan)
    scale = np.abs(values).max() or 1.0  # squares of tiny probabilities would underflow
    centre, spread = values.mean(), (values / scale).std(ddof=1) * scale
    margin = -scipy.special.stdtrit(count - 1, miss) * spread / math.sqrt(count)
    return Interval(centre, centre - margin, centre + margin)


def within(row: Row, miss: float, low: float, high: float) -> Interval:
    """By betting (Waudby-Smith and Ramdas, 2024), which holds for every law between the bounds."""
    values = row.values.astype(float)
    slack = _ROUNDING * max(abs(low), abs(high))  # a float32 clipped at 1.1 is a little above it
    if len(values) and not low - slack <= values.min() <= values.max() <= high + slack:
        raise ValueError(
            f"The values reach from {values.min():g} to {values.max():g}, "
            f"outside bounds=({low:g}, {high:g})."
        )
    if not row.runs:
        return Interval(math.nan, low, high)
    values, span = values.clip(low, high), high - low
    ends = row.below + row.unknown, row.above
    up = _least_mean(np.concatenate([(values - low) / span, np.repeat([0, 1], ends)]), miss)
    ends = row.above + row.unknown, row.below
    down = _least_mean(np.concatenate([(high - values) / span, np.repeat([0, 1], ends)]), miss)
    value = (values.sum() + row.above * high + row.below * low) / row.runs
    return Interval(math.nan if row.unknown else value, low + span * up, high - span * down)


def with_diverged(found: Interval, row: Row) -> Interval:
    """The survivors' interval, opened towards the runs that diverged."""
    if not row.diverged:
        return found
    return Interval(
        math.nan,
        -math.inf if row.below or row.unknown else found.low,
        math.inf if row.above or row.unknown else found.high,
        survivors_note(found.value),
    )


def survivors_note(value: float) -> str:
    return "" if math.isnan(value) else f"the survivors alone give {value:.4g}"


def _dirichlet_quantile(
    count: int, second: float, third: float, extra: float, miss: float
) -> float:
    """Of a mean with Dirichlet weights, from the sums of the squares and cubes of centred values.

    A gamma law has its first three moments. That law's short side ends too soon, so there the
    normal one is used.
    """
    size = count + 1
    shift, second, third = extra / size, second + extra**2, third + extra**3
    variance = (second - size * shift**2) / (size * (size + 1))
    moment = (
        2 * (third - 3 * shift * second + 2 * size * shift**3) / (size * (size + 1) * (size + 2))
    )
    if (skew := moment / variance**1.5) < 1e-3:
        return shift - math.sqrt(variance) * scipy.special.ndtri(miss)
    shape = 4 / skew**2
    return shift + math.sqrt(variance / shape) * (scipy.special.gammainccinv(shape, miss) - shape)


def _least_mean(values: np.ndarray, miss: float) -> float:
    """The lowest mean in [0, 1] against which fixed bets do not multiply their stake by 1/miss."""
    first, last, weights = values.min(), values.max(), np.ones(len(values))
    if len(values) > 256 and first < last:
        # Sharing each value between two points of a grid can only lower the winnings.
        size = max(256, math.isqrt(len(values)))
        place = (values - first) * (size / (last - first))
        cell = place.astype(np.intp)
        upper = np.bincount(cell, place - cell, size + 1)
        weights = np.bincount(cell, minlength=size + 1) - upper + np.roll(upper, 1)
        values, weights = np.linspace(first, last, size + 1)[weights > 0], weights[weights > 0]
    elif first == last:
        values, weights = values[:1], np.array([len(values)], float)

    def excess(log_mean: float) -> float:
        factors = 1 + _STAKES[:, None] * (values * math.exp(-log_mean) - 1)
        with np.errstate(divide="ignore"):
            winnings = np.log(factors) @ weights
        return np.logaddexp.reduce(winnings) + math.log(miss / len(_STAKES))

    if last == 0 or excess(floor := math.log(last) - 60) <= 0:
        return 0.0
    return math.exp(scipy.optimize.brentq(excess, floor, math.log(last), xtol=1e-12))  # pyright: ignore


def runs_to_meet(chance: float, miss: float) -> int:
    """The runs that all avoid an outcome of this chance with probability at most `miss`."""
    return math.ceil(math.log(miss) / math.log1p(-chance))


def _too_few(miss: float, skewed: bool) -> str:
    plain = runs_to_meet(_RARE, miss)
    more = max(plain, RUNS_IF_SKEWED)
    if skewed:
        return f"too few runs to rule out a rare extreme: {more:,} would do"
    return f"too few runs: {plain:,} would do, or {more:,} if the values are skewed"


def _carried_by_few(count: int, side: int) -> str:
    beyond = 0.1 ** max(1, math.floor(math.log10(count / 50)))
    q = 1 - beyond if side > 0 else beyond
    return f"a few runs carry the mean: add runs, give bounds, or use the {q:g} quantile"
