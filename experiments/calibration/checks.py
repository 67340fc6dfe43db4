"""Each statistic on many independent studies of one law and size."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from adasto import stats, testing
from experiments.calibration.laws import Law, as_result

_STEPS = np.array([100, 200, 500, 1000])
_STRICT = 1 - 2 * 0.001
"""The confidence at which the assertions judge, by default."""


class Trial(NamedTuple):
    """Per study. What does not apply is None."""

    missed: np.ndarray
    """Whether the 95% statement was wrong."""
    bounded: np.ndarray | None = None
    width: np.ndarray | None = None
    """Over that of Student's interval."""
    passed_false: np.ndarray | None = None
    """Over (side, study): whether a claim just on the wrong side of the truth passed."""
    passed_true: np.ndarray | None = None
    """Whether a true claim with a margin of a quarter of a standard deviation passed."""


type Check = Callable[[Law, np.random.Generator, int, int], Trial | None]


def _judged(estimate: Callable[..., Any], truth: Any, margin: float | None = None) -> Trial:
    """An assertion passes only if its interval at the stricter confidence is within the claim."""
    usual, strict = estimate(confidence=0.95), estimate(confidence=_STRICT)
    return Trial(
        ~((usual.low <= truth) & (truth <= usual.high)),
        np.isfinite(usual.low) & np.isfinite(usual.high) if np.isfinite(truth) else None,
        passed_false=np.array([strict.high < truth, strict.low > truth]),
        passed_true=strict.high <= truth + margin if margin and np.isfinite(truth) else None,
    )


def _passes(assertion: Callable[..., Any], *args: Any, **claim: Any) -> bool:
    try:
        assertion(*args, **claim)
    except AssertionError:
        return False
    return True


def mean(law: Law, rng: np.random.Generator, studies: int, runs: int, **how: Any) -> Trial:
    values = law.draw(rng, studies, runs)
    truth = float(np.clip(law.table, *how["bounds"]).mean()) if "bounds" in how else law.mean
    found, student = stats.mean(values, **how), stats.mean(values, method="student")
    missed = ~((found.low <= truth) & (truth <= found.high))

    def passes(**claim: float) -> np.ndarray:
        return np.array([_passes(testing.assert_mean, row, **claim, **how) for row in values])

    if truth == math.inf:
        return Trial(missed, passed_false=passes(at_most=1e9)[None])
    return Trial(
        missed,
        np.isfinite(found.high - found.low),
        (found.high - found.low) / (student.high - student.low) if law.mean < math.inf else None,
        np.array(
            [
                passes(at_most=np.nextafter(truth, -np.inf)),
                passes(at_least=np.nextafter(truth, np.inf)),
            ]
        ),
        passes(at_most=truth + law.spread / 4),
    )


def mean_within_bounds(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    return mean(law, rng, studies, runs, bounds=(law.finite[0], law.finite[-1]))


def band(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    """Four checkpoints that are independent, which is the worst case."""
    found = [stats.mean(x, simultaneous=True) for x in law.draw(rng, studies, 4, runs)]
    ends: Any = np.array([[x.low, x.high] for x in found])
    low, high = ends.swapaxes(0, 1)
    bounded = np.isfinite(high - low).all(axis=1) if law.mean < math.inf else None
    return Trial(~((low <= law.mean) & (law.mean <= high)).all(axis=1), bounded)


def quantile(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    estimate = functools.partial(stats.quantile, law.draw(rng, studies, runs), q=0.85)
    return _judged(estimate, law.quantile(0.85))


def probability(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    level = law.quantile(0.7)
    events, truth = law.draw(rng, studies, runs) > level, np.mean(law.table > level)
    return _judged(functools.partial(stats.probability, events), truth, math.sqrt(0.21) / 4)


def interquartile_mean(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    estimate = functools.partial(stats.interquartile_mean, law.draw(rng, studies, runs))
    return _judged(estimate, scipy.stats.trim_mean(law.table, 0.25))


def tail_index(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial | None:
    """The truth is the law's average index beyond each study's own threshold."""
    if law.finite[-1] == law.finite[-2] or law.mean == math.inf:
        return None  # a censored law has no tail, and a diverged run gives no index
    center, values = max(0, law.table[0]), law.draw(rng, studies, runs)
    sizes = np.sort(np.abs(law.table - center))
    thresholds = np.sort(np.abs(values - center))[:, -math.ceil(0.7 * math.sqrt(runs)) - 1]
    beyond = len(sizes) - np.searchsorted(sizes, thresholds, "right")
    sums = np.cumsum(np.log(sizes[::-1][: beyond.max()]))
    truth = 1 / (sums[beyond - 1] / beyond - np.log(thresholds))
    found = stats.tail_index(values, center=center)
    return Trial((truth < found.low) | (truth > found.high), np.isfinite(found.high))


def variance(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    found = stats.covariance(law.draw(rng, studies, 1, runs))
    low, high = found.low.ravel(), found.high.ravel()
    truth = law.spread**2 if law.mean < math.inf else math.inf
    bounded = np.isfinite(high - low) if truth < math.inf else None
    return Trial(~((low <= truth) & (truth <= high)), bounded)


def compare(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    """Against an optimizer whose losses are normal, whose noise can hide the skew."""
    grid, calm = {"study": np.arange(studies)}, 0.1 * law.spread
    first = as_result(law.draw(rng, studies, runs, 1), **grid)
    second = as_result(calm * rng.standard_normal((studies, runs, 1)), **grid)
    return _judged(
        lambda **x: stats.compare(first, second, **x).difference, law.mean, law.spread / 4
    )


def _rivals(law: Law, rng: np.random.Generator, runs: int) -> np.ndarray:
    """Four cells with one mean: two of the law, and two that are normal."""
    centre = law.mean if law.mean < math.inf else 0
    calm = centre + 0.1 * law.spread * rng.standard_normal((2, runs))
    pair = calm if law.mean < math.inf else law.draw(rng, 2, runs)
    return np.concatenate([law.draw(rng, 2, runs), pair])[..., None]


def best(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    """Any of the cells could be the best by a hair. Each in turn is taken to be."""

    def is_missed(study: int) -> bool:
        found = stats.best(as_result(_rivals(law, rng, runs), cell=np.arange(4)))
        return {"cell": study % 4} not in found.candidates

    return Trial(np.array(list(map(is_missed, range(studies)))))


def holm(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial:
    def is_missed(_: int) -> bool:
        results = dict(zip("abcd", map(as_result, _rivals(law, rng, runs)), strict=True))
        return bool(stats.compare_all(results).better)

    return Trial(np.array(list(map(is_missed, range(studies)))))


def rate(law: Law, rng: np.random.Generator, studies: int, runs: int) -> Trial | None:
    """Each run's loss is a fresh draw over the step, moved so that none is negative."""
    if law.mean == math.inf:
        return None  # the runs that do not diverge have a rate, and the whole has none
    losses = (law.draw(rng, studies, runs, len(_STEPS)) - law.table[0]) / _STEPS
    result = as_result(losses, _STEPS, study=np.arange(studies))
    return _judged(functools.partial(stats.rate, result, "loss"), -1.0, 0.25)


def judged_rate(curves: np.ndarray, steps: np.ndarray, rng: Any, studies: int, runs: int) -> Trial:
    """Of real curves over (run, step), whose own slope is the truth, power law or not."""
    truth = np.polyfit(np.log(steps), np.log(curves.mean(axis=0, dtype=float)), 1)[0]
    drawn = curves[rng.integers(len(curves), size=(studies, runs))]
    result = as_result(drawn, steps, study=np.arange(studies))
    return _judged(functools.partial(stats.rate, result, "loss", drift=math.inf), truth)


CHECKS: dict[str, Check] = {
    "`mean`, `assert_mean`": mean,
    "the same with `bounds`": mean_within_bounds,
    "`mean`, simultaneous": band,
    "`compare`, `assert_lower`": compare,
    "`best`": best,
    "`compare_all`": holm,
    "`rate`, `assert_rate`": rate,
    "`quantile`": quantile,
    "`interquartile_mean`": interquartile_mean,
    "`probability` and its assertions": probability,
    "`tail_index`": tail_index,
    "`covariance`": variance,
}
