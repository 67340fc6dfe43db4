"""One study done by adasto and by its peers, which must agree on the answer."""

import dataclasses
from collections.abc import Callable
from typing import Any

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
    "Ratio, wide peer",
    "First call (peer's)",
)


@dataclasses.dataclass(frozen=True)
class Race:
    name: str
    problem: adasto.Problem
    task: peers.Task
    goal: float = 1
    numba: Callable[[], Any] | None = None
    record: adasto.Record | None = None
    x64: bool = False

    def ours(self) -> Any:
        task = self.task
        size: dict[str, Any] = {"runs": task.runs, "steps": task.steps, "record": self.record}
        if stop := task.stop:
            size["stop"] = lambda state: stop(state.params)
        if task.cells is None:
            return adasto.simulate(self.problem, task.optimizer(), **size).params
        problem, optimizer = self.problem, task.optimizer
        return adasto.sweep(
            lambda rate: (problem, optimizer(rate)), {"rate": task.cells}, **size
        ).params

    def row(self) -> list[str]:
        with jax.enable_x64(self.x64):
            return self._row()

    def _row(self) -> list[str]:
        on_cpu = jax.default_backend() == "cpu"
        ours, rivals = Timed(self.ours), dict[str, Timed]()

        def take_turns(rival: Timed) -> Timed:
            """So that a busy moment of the machine does not fall on one side alone."""
            ours.repeat(3)
            return rival.repeat(1)

        styles = {"vmap of scan": peers.vmap_of_scan, "scan of batch": peers.scan_of_batch}
        for name, style in styles.items():
            rivals[name] = take_turns(Timed(style(self.task)))
        best_style = styles[min(rivals, key=lambda name: rivals[name].best)]
        if self.numba and on_cpu:
            rivals["Numba"] = take_turns(Timed(self.numba))
        for name, rival in rivals.items():
            self._check_agreement(name, ours.output, rival.output)
        fastest = min(rivals, key=lambda name: rivals[name].best)
        wide = take_turns(Timed(best_style(self.task, wide=True))).best if on_cpu else np.inf
        peer = take_turns(take_turns(rivals[fastest]))
        ratio = peer.best / ours.best
        return [
            self.name,
            f"{self.task.runs:,} × {self.task.steps:,}",
            duration(ours.best),
            f"{duration(peer.best)}, {fastest}",
            f"**{ratio:.1f}×**",
            f"{self.goal:g}×" + (" missed" if ratio < self.goal else ""),
            f"{min(wide, peer.best) / ours.best:.1f}×",
            f"{ours.first:.1f} s ({peer.first:.1f} s)",
        ]

    def _check_agreement(self, name: str, ours: Any, theirs: Any) -> None:
        """The squared norms of the last parameters must look like draws from one law."""
        leading = 1 if self.task.cells is None else 2

        def norms(params: Any) -> np.ndarray:
            leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(params)]
            return np.sum([(x**2).reshape(*x.shape[:leading], -1).sum(-1) for x in leaves], axis=0)

        test: Any = scipy.stats.ks_2samp(norms(ours), norms(theirs), axis=-1)
        if not np.all(test.pvalue > 1e-6):
            raise AssertionError(f"{self.name}: {name} disagrees, p = {np.min(test.pvalue):.2g}")
