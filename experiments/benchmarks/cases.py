"""The races: first those with a stated goal, then other features, losses and shapes."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import adasto
from experiments.benchmarks import peers
from experiments.benchmarks import workloads as work
from experiments.benchmarks.races import Race


def _numba(name: str, *args: Any) -> Callable[[], Any]:
    def job() -> Any:
        from experiments.benchmarks import numba_peers

        return getattr(numba_peers, name)(*args)

    return job


def additive(
    name: str,
    init: Any,
    runs: int,
    steps: int,
    *,
    loss: Callable[..., Any] = work.bump,
    optimizer: Callable[..., Any] = work.own_optimizer,
    noise: Any = None,
    law: Callable[..., Any] = jax.random.normal,
    stop: Any = None,
    cells: Any = None,
    **race: Any,
) -> Race:
    """Additive noise, from the origin of dimension `init` or from a pytree."""
    plain = (loss, optimizer, noise, stop, cells is None) == (
        work.bump,
        work.own_optimizer,
        None,
        None,
        True,
    )
    numba = _numba("bump", runs, steps, init) if plain else None
    init = np.zeros(init, float if race.get("x64") else np.float32) if type(init) is int else init
    problem = adasto.Problem(loss, init, noise or adasto.noise.gaussian())
    task = peers.Task(init, *peers.additive(loss, init, law), optimizer, runs, steps, stop, cells)
    return Race(name, problem, task, numba=numba, **race)


def on_data(
    name: str, loss: Any, init: Any, data: Any, batch: int, runs: int, steps: int, **race: Any
) -> Race:
    optimizer = race.pop("optimizer", work.own_optimizer)
    task = peers.Task(init, *peers.mini_batches(loss, data, batch), optimizer, runs, steps)
    return Race(name, adasto.Problem.from_data(loss, init, data, batch), task, **race)


def logistic(name: str, runs: int, steps: int, **race: Any) -> Race:
    numba = _numba("logistic", runs, steps, *work.cancer(), 8)
    start = np.zeros(30, np.float32)
    return on_data(name, work.logistic, start, work.cancer(), 8, runs, steps, numba=numba, **race)


def goals() -> Iterator[Race]:
    yield additive("d = 2", 2, 4096, 16_000, goal=10)
    yield additive("d = 16", 16, 4096, 2000, goal=8)
    yield additive("d = 256", 256, 512, 1000, goal=5)
    yield logistic("logistic regression, d = 30, batch 8", 2048, 2000, goal=4)
    yield on_data(
        "MLP, 2,368 weights, batch 16",
        work.mlp,
        work.mlp_start(),
        work.digits(),
        16,
        128,
        1000,
        goal=2,
    )
