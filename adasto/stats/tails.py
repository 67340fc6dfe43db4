"""The weights of splitting's replicas, and the estimate that they give."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from adasto.results.status import Status
from adasto.stats.binomial import bounds
from adasto.stats.estimate import Estimate, tail
from adasto.stats.means import student


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TailEstimate(Estimate):
    """The probability at the last step, with the `curve` that leads to it.

    As in `stats.survival`, the interval allows diverged and unresolved runs to go either way.
    """

    curve: Estimate
    replicas: int
    extinct: int
    """Replicas in which no run was left. They count as 0 in `value`, and as a bound in `high`."""

    def __repr__(self) -> str:
        if not self.extinct:
            return self.table()
        text = self.table() if self.value > 0 else f"{self.name}: below {self.high:.3g}"
        return f"{text}. No run was left in {self.extinct} of {self.replicas} replicas."


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Per replica: the probability that one of its runs stands for, and what has become of it."""

    edges: np.ndarray
    """Replica k holds the runs from edges[k] to edges[k + 1]."""
    checkpoints: np.ndarray
    weight: np.ndarray
    going: np.ndarray
    """Over (replica, checkpoint): the estimate that a run is still going."""
    ceiling: np.ndarray
    """Likewise, a run's weight where none is going, else 0."""
    diverged: np.ndarray
    """By each checkpoint: the probability of having diverged or of an unresolved stop, and the
    number of runs that diverged."""
    replaced: np.ndarray
    """The same two for those that clones have replaced."""
    plain_until: np.ndarray
    """The step of the first cloning, up to which the runs are independent."""
    unresolved: np.ndarray
    """The number of runs whose stop was unresolved."""

    @classmethod
    def empty(cls, runs: int, replicas: int, checkpoints: np.ndarray) -> Ledger:
        edges, shape = np.arange(replicas + 1) * runs // replicas, (replicas, len(checkpoints))
        tables = np.ones(shape), np.zeros(shape), np.zeros((2, *shape)), np.zeros((2, replicas))
        return cls(edges, checkpoints, 1 / np.diff(edges), *tables, *np.zeros((2, 1), np.int64))

    def arrays(self) -> dict[str, np.ndarray]:
        return {f"ledger/{name}": array for name, array in vars(self).items()}

    def enter(self, start: int, end: int, status: np.ndarray, ended_at: np.ndarray) -> None:
        """Note what the runs did between two steps."""
        columns = slice(*np.searchsorted(self.checkpoints, [start, end], side="right"))
        if np.array_equal(self.weight, 1 / np.diff(self.edges)):
            self.plain_until[0] = end
        self.unresolved[0] += np.sum((status == Status.UNRESOLVED) & (ended_at > start))
        for k, runs in enumerate(self._replicas()):
            stopped, diverged, unresolved = (
                np.searchsorted(
                    np.sort(ended_at[runs][status[runs] == kind]),
                    self.checkpoints[columns],
                    "right",
                )
                for kind in (Status.STOPPED, Status.DIVERGED, Status.UNRESOLVED)
            )
            going = len(status[runs]) - stopped - diverged - unresolved
            self.going[k, columns] = self.weight[k] * going
            self.ceiling[k, columns] = self.weight[k] * (going == 0)
            self.diverged[:, k, columns] = self.replaced[:, k, None] + [
                self.weight[k] * (diverged + unresolved),
                diverged,
            ]

    def resample(self, status: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The parent of each run. Survivors stay, and share the empty places evenly."""
        parents = np.arange(len(status))
        for k, runs in enumerate(self._replicas()):
            own, going = parents[runs], status[runs] == Status.COMPLETED
            if going.any():
                counts = np.bincount(status[runs], minlength=len(Status))
                diverged, unresolved = counts[[Status.DIVERGED, Status.UNRESOLVED]]
                self.replaced[:, k] += self.weight[k] * (diverged + unresolved), diverged
                self.weight[k] *= going.mean()
                own[~going] = np.resize(rng.permutation(own[going]), np.sum(~going))
        return parents

    def estimate(self, stuck: np.ndarray, confidence: float) -> TailEstimate:
        runs, sizes = len(stuck), np.diff(self.edges)[:, None]
        held = np.add.reduceat(stuck, self.edges[:-1], dtype=int)
        known = np.maximum(self.going - (self.weight * held)[:, None], 0)
        unknown = self.diverged[0] + self.going - known
        unseen = self.ceiling * sizes * bounds(0, sizes, tail(confidence))[1]
        low = np.array([_interval(column, confidence)[0] for column in known.T])
        high = np.array(
            [_interval(column, confidence)[1] for column in (known + unknown + unseen).T]
        )
        # Until the first cloning the count is binomial, and its interval exact.
        plain = self.checkpoints <= self.plain_until[0]
        hits, doubtful = (np.round((x * sizes).sum(axis=0)[plain]) for x in (known, unknown))
        doubtful = np.minimum(doubtful, runs - hits)
        low[plain] = bounds(hits, runs, tail(confidence))[0]
        high[plain] = bounds(hits + doubtful, runs, tail(confidence))[1]
        with np.errstate(invalid="ignore"):
            value = np.average(known, 0, sizes[:, 0]) / (
                1 - np.average(unknown, 0, sizes[:, 0])
            ).round(12)
        curve = Estimate(
            np.clip(value, low, high),
            low,
            high,
            confidence,
            runs,
            "probability of not having stopped",
            {"step": self.checkpoints},
            self.diverged[1].sum(axis=0).astype(int),
            held.sum() + self.unresolved[0],
        )
        last: dict[str, Any] = dict(vars(curve.sel(step=self.checkpoints[-1])))
        last["name"] += f" by step {self.checkpoints[-1]:,}"
        last["remake"] = functools.partial(self.estimate, stuck)
        extinct = int(np.count_nonzero(self.ceiling[:, -1]))
        return TailEstimate(**last, curve=curve, replicas=len(sizes), extinct=extinct)

    def _replicas(self) -> list[slice]:
        return [slice(*ends) for ends in itertools.pairwise(self.edges)]


def _interval(estimates: np.ndarray, confidence: float) -> tuple[float, float]:
    """Student's interval on the log scale, which suits estimates that are positive and skewed."""
    mean, _, high, _ = student(estimates, tail(confidence))
    if mean == 0:
        return 0.0, 0.0
    factor = np.exp(min(700, high / mean - 1))
    return mean / factor, min(1.0, mean * factor)
