"""Optimizers on the same noise, run by run."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from adasto.results.divergence import LOSSES
from adasto.results.labels import counted
from adasto.results.result import Result
from adasto.stats.binomial import share
from adasto.stats.estimate import Estimate, tail
from adasto.stats.location import Method, mean_rule
from adasto.stats.samples import Row, Sample, Worst, from_metric, last_checkpoint


class Basis(NamedTuple):
    """Where results are compared."""

    step: int
    samples: list[Any]
    """Per result: the gradient samples that a run had drawn by then, over its grid."""
    horizons: list[int]

    def describe(self, names: list[str]) -> str:
        def each(name: str, samples: Any, horizon: int) -> str:
            least, most = int(np.min(samples)), int(np.max(samples))
            count = f"{least:,} to " * (least < most) + counted(most, "sample")
            return f"{name} had drawn {count}" + f" and ran on to step {horizon:,}" * (
                horizon > self.step
            )

        parts = map(each, names, self.samples, self.horizons, strict=True)
        return f"At step {self.step:,}: {'; '.join(parts)}."


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """A paired comparison of a first result with a second."""

    difference: Estimate
    """The mean of first − second. It is NaN if a run of either diverged."""
    first_lower: Estimate
    """The probability that the first is strictly lower. A diverged run is at its worst."""
    second_lower: Estimate
    basis: Basis

    def __repr__(self) -> str:
        heading = self.basis.describe(["the first", "the second"])
        return f"{heading}\n{self.difference}\n{self.first_lower}\n{self.second_lower}"


@dataclasses.dataclass(frozen=True, repr=False)
class Ranking:
    """Several results compared in pairs."""

    better: list[tuple[str, str]]
    """Pairs (winner, loser) that survive Holm's correction."""
    differences: Estimate
    """The mean difference of each "pair", with intervals that hold together."""
    names: list[str]
    basis: Basis

    def __repr__(self) -> str:
        found = [f"  {winner} is better than {loser}" for winner, loser in self.better]
        lines = (
            self.basis.describe(self.names),
            self.differences.table(),
            "After Holm's correction:",
        )
        return "\n".join([*lines, *(found or ["  none can be told from another"])])


def compare(
    first: Result,
    second: Result,
    metric: str = "loss",
    *,
    step: Any = None,
    confidence: float = 0.95,
    bounds: tuple[float, float] | None = None,
    method: Method = "skew-aware",
    worst: Worst = None,
    survivors: bool = False,
    frozen: bool = False,
    unlike_problems: bool = False,
) -> Comparison:
    """Compare a metric run by run. The interval of the difference is `mean`'s.

    Args:
        first, second: results with the same seed and runs, so that each pair shares its noise. One
            without a grid is compared with every cell of the other.
        metric: the name of a metric of both.
        step: a checkpoint of both. By default the last. A run that diverged later counts.
        bounds: the lowest and highest values of the metric.
        survivors: take the difference over the pairs in which neither diverged.
        unlike_problems: allow results whose losses or data differ.
        confidence, method, worst, frozen: as in `mean`.
    """
    options = {"worst": worst, "frozen": frozen, "unlike_problems": unlike_problems}
    (a, b), basis = paired([first, second], metric, step, **options)
    if bounds is None and a.is_boolean and b.is_boolean and method != "student":
        bounds = 0, 1
    pairs, span = gaps(a, b, bounds), None if bounds is None else bounds[1] - bounds[0]
    rule = mean_rule(False, None if span is None else (-span, span), method)

    def lower(this: Sample, other: Sample, name: str) -> Estimate:
        # A pair with a run on an unknown side could go either way.
        unknown = (np.isnan(this.values) | np.isnan(other.values)).sum(axis=-1)
        wins, runs = (this.values < other.values).sum(axis=-1), pairs.values.shape[-1]
        return share(
            wins,
            runs,
            confidence,
            unknown=unknown,
            value=np.where(unknown, np.nan, wins / runs),
            name=f"probability that the {name} is lower",
            coords=pairs.coords,
            diverged=(~np.isfinite(this.values)).sum(axis=-1),
        )

    difference = pairs.estimate("mean", rule, confidence, survivors=survivors)
    return Comparison(difference, lower(a, b, "first"), lower(b, a, "second"), basis)


def compare_all(
    results: Mapping[str, Result],
    metric: str = "loss",
    *,
    step: Any = None,
    confidence: float = 0.95,
    baseline: str | None = None,
    maximize: bool = False,
    frozen: bool = False,
    unlike_problems: bool = False,
) -> Ranking:
    """Which of several results are better than which, with Holm's correction.

    With the stated confidence, no pair in `.better` is wrong. A result that diverges more often
    than another is worse than it, and otherwise the means decide.

    Args:
        results: by name, results without a grid that have the same seed and runs.
        baseline: the name of one to compare the others with. By default all pairs are compared.
        maximize: whether higher values are better.
        metric, step, confidence, frozen, unlike_problems: as in `compare`.
    """
    if not isinstance(results, Mapping) or len(results) < 2:
        raise ValueError("compare_all needs a dict of at least two named results.")
    if baseline is not None and baseline not in results:
        raise ValueError(f"baseline must be one of {list(results)}, not {baseline!r}.")
    options = {"frozen": frozen, "unlike_problems": unlike_problems}
    read, basis = paired(
        list(results.values()), metric, step, worst_of(metric, maximize), **options
    )
    if any(sample.coords for sample in read):
        raise ValueError("compare_all takes results without a grid. For one, use stats.best.")
    samples = dict(zip(results, read, strict=True))
    pairs = [x for x in itertools.combinations(results, 2) if baseline is None or baseline in x]
    undecided, better = list(pairs), []
    while undecided:
        miss = tail(confidence, len(undecided))
        found = [
            (winner, loser)
            for pair in undecided
            for winner, loser in (pair, pair[::-1])
            if is_worse(samples[loser].values, samples[winner].values, miss, maximize)
        ]
        if not found:
            break
        undecided = [x for x in undecided if x not in found and x[::-1] not in found]
        better += found
    firsts, seconds = (
        Sample(np.stack([samples[name].values for name in side]), {})
        for side in zip(*pairs, strict=True)
    )
    table = gaps(firsts, seconds)._replace(
        coords={"pair": np.array([f"{a} − {b}" for a, b in pairs])},
        subject=f"difference in {read[0].subject}",
    )
    differences = table.estimate("mean", mean_rule(False), confidence, simultaneous=True)
    return Ranking(better, differences, list(map(str, results)), basis)


def paired(
    results: list[Result],
    metric: str,
    step: Any,
    worst: Worst = None,
    frozen: bool = False,
    unlike_problems: bool = False,
) -> tuple[list[Sample], Basis]:
    """The results' values at one step, if they can be compared run by run."""
    lasts, first = list(map(last_checkpoint, results)), results[0]
    if any(
        x.seed != first.seed or not np.array_equal(x.run_indices, first.run_indices)
        for x in results
    ):
        raise ValueError(
            "A paired comparison needs the same seed and the same runs in each result."
        )
    if len({str({k: v.tolist() for k, v in x.grid.items()}) for x in results if x.grid}) > 1:
        raise ValueError("The results have different grids. Choose cells with result.cell(...).")
    for a, b in itertools.combinations(results if not unlike_problems else (), 2):
        # Another release of a library may trace the same loss differently.
        if a.objective and b.objective and a.objective != b.objective and a.versions == b.versions:
            raise ValueError(
                "The results are of different problems: their losses, data or shapes differ. If "
                "their values are still comparable, pass unlike_problems=True."
            )
    shared = set.intersection(*(set(x.checkpoints.tolist()) for x in results))
    if step is None and not shared:
        raise ValueError(f"The results have no checkpoint in common: they end at {lasts}.")
    at = max(shared) if step is None else step
    samples = [from_metric(x, metric, at, worst=worst, frozen=frozen, ever=True) for x in results]
    drawn = [x.samples[..., np.abs(x.checkpoints - at).argmin()] for x in results]
    return samples, Basis(round(at), drawn, [x.steps for x in results])


def gaps(first: Sample, second: Sample, bounds: Any = None) -> Sample:
    """First − second. It is infinite where one diverged, and NaN where both did."""
    a, b = first.values.astype(float), second.values.astype(float)
    if bounds is not None:
        rule = mean_rule(False, bounds)
        for values in (a, b):  # refuses values out of bounds
            seen = values[np.isfinite(values)]
            rule(Row(np.array([seen.min(), seen.max()] if seen.size else [])), 0.1)
        a, b = np.clip(a, *bounds), np.clip(b, *bounds)
    with np.errstate(invalid="ignore"):
        terms = np.broadcast_arrays(a, -b)
        subject = f"{first.subject}, first − second"
        return Sample(a - b, first.coords or second.coords, subject, terms=terms)


def worst_of(metric: str, maximize: bool) -> Worst:
    if maximize and metric in LOSSES:
        raise ValueError(f"A lower {metric} is better, so it cannot be maximized.")
    return "low" if maximize else "high"


def is_worse(this: np.ndarray, other: np.ndarray, miss: float, maximize: bool) -> bool:
    """Whether paired runs show `this` to be worse, wrongly with probability at most `miss`."""
    mine, theirs = ~np.isfinite(this), ~np.isfinite(other)
    if mine.any() or theirs.any():
        miss /= 2
        only_mine, only_theirs = np.sum(mine & ~theirs), np.sum(theirs & ~mine)
        if only_mine and scipy.special.bdtr(only_theirs, only_mine + only_theirs, 0.5) <= miss:
            return True  # by McNemar's exact test
        if theirs.any():
            return False
    higher, lower = (Sample(x, {}) for x in ((other, this) if maximize else (this, other)))
    return mean_rule(False)(next(gaps(higher, lower).rows()), miss)[0].low > 0
