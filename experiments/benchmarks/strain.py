"""Each kind of size, as usual and ten times larger, in a new process under a memory cap."""

import concurrent.futures
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import adasto
from experiments.benchmarks import workloads as work
from experiments.benchmarks.timing import duration

HEADER = ("What grows", "Usual size", "Time", "At 10×", "Memory", "At 10×")
CAP_BYTES = 6 * 10**9


def _bump(dim: int = 2) -> adasto.Problem:
    return adasto.Problem(work.bump, np.zeros(dim), adasto.noise.gaussian())


def runs(size: int) -> None:
    result = adasto.simulate(_bump(), adasto.annealed(), steps=1000, runs=size)
    adasto.stats.mean(result), adasto.stats.rate(result), repr(result)  # pyright: ignore
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, "result.nc"))


def steps(size: int) -> None:
    adasto.simulate(_bump(), adasto.annealed(), steps=size, runs=4096)


def dimension(size: int) -> None:
    adasto.simulate(_bump(size), adasto.annealed(), steps=500, runs=32)


def cells(size: int) -> None:
    def build(rate: float) -> Any:
        return _bump(), adasto.annealed(rate)

    grid = {"rate": np.geomspace(1e-3, 1, size)}
    adasto.stats.mean(adasto.sweep(build, grid, steps=2000, runs=256), step=2000)


def cells_with_stop(size: int) -> None:
    def build(rate: float) -> Any:
        return _bump(), optax.sgd(rate)

    grid = {"rate": np.geomspace(1e-3, 0.1, size)}
    how: Any = {"record": None, "stop": lambda state: jnp.abs(state.params[0]) > 0.9}
    adasto.stats.escape_time(adasto.sweep(build, grid, steps=2000, runs=1000, **how))


def checkpoints(size: int) -> None:
    adasto.simulate(
        _bump(), optax.adam(0.01), steps=size, runs=512, record=adasto.Record(at=range(size + 1))
    )


def rows(size: int) -> None:
    x = np.random.default_rng(0).standard_normal((size, 30), np.float32)
    problem = adasto.Problem.from_data(work.logistic, np.zeros(30), (x, np.sign(x[:, 0])))
    adasto.simulate(problem, adasto.annealed(), steps=1000, runs=64)


def last_batch(size: int) -> None:
    batch = optax.linear_schedule(1, size, 200)
    problem = adasto.Problem.from_data(work.logistic, np.zeros(30), work.cancer(), batch)
    adasto.simulate(problem, adasto.annealed(), steps=200, runs=256)


def splitting_runs(size: int) -> None:
    how: Any = {"stop": lambda state: jnp.abs(state.params[0]) >= 1, "steps": 1000, "runs": size}
    sgd = optax.sgd(adasto.power_law(0.5, 0.55))
    adasto.tail_probability(adasto.landscapes.saddle(dim=1), sgd, **how)


JOBS: dict[Callable[[int], None], int] = {
    runs: 100_000,
    steps: 100_000,
    dimension: 50_000,
    cells: 500,
    cells_with_stop: 500,
    checkpoints: 10_000,
    rows: 100_000,
    last_batch: 1000,
    splitting_runs: 200_000,
}


def table(jobs: list[Callable[[int], None]]) -> Iterator[list[str]]:
    for job in jobs:
        usual, large = (_in_a_new_process(job, factor * JOBS[job]) for factor in (1, 10))
        yield [
            job.__name__.replace("_", " "),
            f"{JOBS[job]:,}",
            *(duration(seconds) for seconds, _ in (usual, large)),
            *(f"{size / 1e6:,.0f} MB" for _, size in (usual, large)),
        ]


def _in_a_new_process(job: Callable[[int], None], size: int) -> tuple[float, int]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, job, size).result()


def _measure(job: Callable[[int], None], size: int) -> tuple[float, int]:
    """The time of a first call, and the peak memory of the process."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    began = time.perf_counter()
    job(size)
    return time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
