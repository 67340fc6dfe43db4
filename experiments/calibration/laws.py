"""Populations of final losses whose every property is known."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import optax
import scipy.stats

import adasto

_POINTS = 2**21


@dataclasses.dataclass(frozen=True, eq=False)
class Law:
    """Runs are drawn from a table with replacement, so the table's own figures are exact."""

    name: str
    table: np.ndarray
    """Sorted. A diverged run is +inf."""

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return self.table[rng.integers(len(self.table), size=shape)]

    @functools.cached_property
    def mean(self) -> float:
        return float(self.table.mean())

    @functools.cached_property
    def finite(self) -> np.ndarray:
        return self.table[np.isfinite(self.table)]

    @functools.cached_property
    def spread(self) -> float:
        """The standard deviation of the runs that did not diverge."""
        return float(self.finite.std())

    def quantile(self, q: float) -> float:
        return float(self.table[int(np.ceil(q * len(self.table))) - 1])


def _tabulated(law: Any, share: float = 1) -> np.ndarray:
    count = round(share * _POINTS)
    return law.ppf((np.arange(count) + 0.5) / count)


def synthetic() -> Iterator[Law]:
    normal = scipy.stats.norm()
    yield Law("normal", _tabulated(normal))
    yield Law("lognormal", _tabulated(scipy.stats.lognorm(1.5)))
    yield Law("two modes", np.append(_tabulated(normal, 0.95), 100 + _tabulated(normal, 0.05)))
    yield Law("Student-t(3)", _tabulated(scipy.stats.t(3)))
    yield Law("censored", np.minimum(_tabulated(scipy.stats.expon()), 1.5))
    yield Law("10% diverged", np.append(_tabulated(normal, 0.9), [np.inf] * (_POINTS // 10)))


def noisy_well() -> tuple[adasto.Problem, Any]:
    """A few runs in a thousand are still near the saddle after some hundreds of steps."""
    problem = adasto.landscapes.well(noise=adasto.noise.gaussian(0.1))
    return problem, adasto.theory.Regime(0.6, 0.5).optimizer()


def _final(name: str, job: tuple[Any, Any], steps: int, runs: int) -> Law:
    record = adasto.Record({"loss": lambda state: state.loss}, at=[steps])
    result = adasto.simulate(*job, steps=steps, runs=runs, record=record, seed=12)
    return Law(name, np.sort(result.metrics["loss"][:, 0].astype(float)))


def real(scale: float) -> Iterator[Law]:
    yield _final("well", noisy_well(), 400, round(4e6 * scale))
    for name, optimizer in (("SGD", optax.sgd(0.001)), ("Adam", optax.adam(0.001))):
        job = adasto.datasets.low_rank(), optimizer
        yield _final(f"low_rank, {name}", job, 3000, round(3e5 * scale))


def as_result(metric: np.ndarray, steps: Any = (1,), **grid: np.ndarray) -> adasto.Result:
    """Values over (*grid, run, step) as the loss of a study."""
    shape, checkpoints = metric.shape[:-1], np.asarray(steps)
    diverged = ~np.isfinite(metric[..., -1])
    return adasto.Result(
        status=np.where(diverged, adasto.Status.DIVERGED, adasto.Status.COMPLETED),
        ended_at=np.where(diverged, 0, checkpoints[-1]),
        stuck=np.zeros(shape, bool),
        metrics={"loss": metric},
        checkpoints=checkpoints,
        samples=np.broadcast_to(checkpoints, (*shape[:-1], len(checkpoints))),
        run_indices=np.arange(shape[-1]),
        grid=grid,
        steps=int(checkpoints[-1]),
        seed=0,
        has_stop=False,
        versions={},
        trees={},
    )
