"""One study done by adasto and by its peers, which must agree on the answer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import scipy.stats

import adasto
from experiments.benchmarks import peers
from experiments.benchmarks.timing import Timed, duration

HEADER = (
    "Work",
    "Runs × steps",
    "adasto",
    "Fastest peer",
    "Ratio",
    "Goal",
    "Compiling (peer's)",
)


@dataclasses.dataclass(frozen=True)
class Race:
    name: str
    problem: adasto.Problem
    task: peers.Task
    goal: float = 1
    numba: Callable[[peers.Task], Any] | None = None
    record: adasto.Record | None = None
    x64: bool = False
    grows: Literal["steps", "runs"] = "steps"
    """What is scaled to make the job long enough."""

    def size(self) -> dict[str, Any]:
        """The arguments of `simulate` that say how long to run."""
        size: dict[str, Any] = {"runs": self.task.runs, "steps": self.task.steps}
        if stop := self.task.stop:
            size["stop"] = lambda state: stop(state.params)
        return size

    def ours(self) -> Any:
        task, size = self.task, self.size()
        size["record"] = self.record
        if task.cells is None:
            return adasto.simulate(self.problem, task.optimizer(), **size).params
        problem, optimizer = self.problem, task.optimizer
        return adasto.sweep(
            lambda rate: (problem, optimizer(rate)), {"rate": task.cells}, **size
        ).params

    def row(self, seconds: float = 0.55) -> list[str]:
        """The race at a size that takes adasto about so long."""
        with jax.enable_x64(self.x64):
            first = Timed(self.ours).repeat(1)
            name, first_of_peer = self._scaled(1 / 4)._fastest_peer()
            race = self._scaled(self._factor(first.best, seconds))
            ours, peer = Timed(race.ours), Timed(race._peers()[name])
            # In turns, so that a busy moment of the machine does not fall on one side alone.
            for _ in range(2 if self.goal > 1 else 1):
                ours.repeat(2)
                peer.repeat(1)
            race._check_agreement(name, ours.output, peer.output)
        ratio = min(peer.first, peer.best) / ours.best
        return [
            self.name,
            f"{race.task.runs:,} × {race.task.steps:,}",
            duration(ours.best),
            f"{duration(ratio * ours.best)}, {name}",
            f"**{ratio:.1f}×**",
            f"{self.goal:g}×" + (" missed" if ratio < self.goal else ""),
            f"{first.first - first.best:.1f} s ({first_of_peer:.1f} s)",
        ]

    def _scaled(self, factor: float) -> Race:
        size = {self.grows: math.ceil(factor * getattr(self.task, self.grows))}
        return dataclasses.replace(self, task=dataclasses.replace(self.task, **size))

    def _factor(self, took: float, wanted: float) -> float:
        """A multiple of a quarter. Part of a call's time does not grow with the job."""
        fixed = Timed(dataclasses.replace(self, task=dataclasses.replace(self.task, steps=1)).ours)
        work = max(took - fixed.repeat(1).best, took / 4)
        return max(1, math.ceil(4 * (1 + (wanted - took) / work)) / 4)

    def _peers(self) -> dict[str, Callable[[], Any]]:
        jobs = {
            "vmap of scan": peers.job(peers.vmap_of_scan(self.task)),
            "scan of batch": peers.job(peers.scan_of_batch(self.task)),
        }
        if self.numba and jax.default_backend() == "cpu":
            jobs["Numba"] = functools.partial(self.numba, self.task)
        return jobs

    def _fastest_peer(self) -> tuple[str, float]:
        """Its name, and what its first call takes beyond a later one."""
        ours = self.ours()
        rivals = {name: Timed(job).repeat(1) for name, job in self._peers().items()}
        for name, rival in rivals.items():
            self._check_agreement(name, ours, rival.output)
        name = min(rivals, key=lambda name: rivals[name].best)
        return name, rivals[name].first - rivals[name].best

    def _check_agreement(self, name: str, ours: Any, theirs: Any) -> None:
        """The squared norms of the last parameters must look like draws from one law."""
        leading = 1 if self.task.cells is None else 2

        def norms(params: Any) -> np.ndarray:
            leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(params)]
            return np.sum([(x**2).reshape(*x.shape[:leading], -1).sum(-1) for x in leaves], axis=0)

        test: Any = scipy.stats.ks_2samp(norms(ours), norms(theirs), axis=-1)
        if not np.all(test.pvalue > 1e-6):
            raise AssertionError(f"{self.name}: {name} disagrees, p = {np.min(test.pvalue):.2g}")
