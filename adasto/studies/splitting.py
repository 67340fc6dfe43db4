"""Tiny probabilities by splitting: stopped runs are replaced by clones of those still going."""

import copy
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from adasto.arguments import whole_number
from adasto.engine.host.driver import Driver
from adasto.engine.host.ensemble import require_fit
from adasto.engine.host.execution import Execution
from adasto.engine.host.session import Contents
from adasto.engine.step.record import Metric, Record
from adasto.engine.tracing.program import Program
from adasto.problems.problem import Problem
from adasto.random.streams import run_key
from adasto.results.labels import with_step
from adasto.stats.samples import tail
from adasto.stats.tails import Ledger, TailEstimate
from adasto.studies.simulate import single_part
from adasto.studies.study import Study

_CLONE_BELOW, _HALT_AT = 0.6, 0.25
"""Shares of the runs still going: one that calls for cloning, and one that cuts a stage short."""
_STAGE_WORK = 2e11
"""The most work in a stage, some seconds' worth: a snapshot holds whole stages."""


def tail_probability(
    problem: Problem,
    optimizer: Any,
    *,
    stop: Metric,
    steps: float,
    runs: float,
    seed: int = 0,
    at: Any = None,
    replicas: int | None = None,
    confidence: float = 0.95,
    execution: Execution = Execution(),
) -> TailEstimate:
    """The probability that `stop` has not fired by `steps`, even far below 1/`runs`.

    The runs form independent `replicas` (default: 10 to 40), each an unbiased estimate. Whenever
    about half have stopped, a replica clones its survivors, gives the clones fresh noise and
    lowers its weight to match. The spread between replicas gives the interval. `at` lists the
    steps of `.curve`, as for `Record`.
    """
    if stop is None:
        raise TypeError("tail_probability needs a `stop`.")
    tail(confidence)
    study = Study.of(steps, runs, seed, None, execution)
    checkpoints = with_step(Record(at=at).checkpoints(study.steps), study.steps)
    count = int(np.clip(len(study.runs) // 5000, 10, 40)) if replicas is None else replicas
    count = whole_number("replicas", count, least=2, most=10_000)
    whole_number(f"runs, for {count} replicas,", runs, least=2 * count)
    part = single_part(problem, optimizer, stop, None)
    if getattr(getattr(problem.oracle, "examples", None), "steps_per_epoch", None):
        raise ValueError(
            "A clone cannot finish its parent's reshuffled epoch: use reshuffle=False."
        )
    study.require_memory(
        [part],
        lambda states: 4 * sum(states),
        {"the curve: lower replicas or list fewer steps in `at`": 128 * count * len(checkpoints)},
    )
    settings = {
        "kind of call": "splitting",
        "number of runs or replicas": [len(study.runs), count],
        "set of steps": checkpoints.tolist(),
    }
    with study.session([part], settings) as session:
        splitter = _Splitter(
            study.driver(part, session), Ledger.empty(len(study.runs), count, checkpoints)
        )
        session.resume(splitter.restore, lambda: splitter.committed)
        splitter.run()
    return splitter.ledger.estimate(splitter.driver.ensemble.stuck()[0], confidence)


@dataclasses.dataclass
class _Splitter:
    """Every decision reads the past alone, which is what keeps each replica unbiased."""

    driver: Driver
    ledger: Ledger

    def __post_init__(self) -> None:
        # The step reached, the step of the last cloning, and the next stage's length.
        self.clock = np.array([0, 0, 1], np.int64)
        self._commit()

    def run(self) -> None:
        driver, steps = self.driver, self.driver.course.steps
        self._roll_back()  # to what a snapshot held, if there was one
        work = driver.program.advance.cost.work + driver.program.draw.cost.work
        longest = max(8, int(_STAGE_WORK / (work * len(driver.ensemble.indices))))
        while self.clock[0] < steps:
            start, cloned, length = map(int, self.clock)
            idle = not driver.ensemble.running.any()
            end = self._stage(steps if idle else min(steps, start + min(length, longest)))
            ensemble = driver.ensemble
            self.ledger.enter(start, end, ensemble.state.status[0], ensemble.step[0])
            going = self._going()
            if 0 < going <= _CLONE_BELOW and end < steps:
                self._clone(end)
                halving = (end - cloned) * math.log(0.5) / math.log(going)
                self.clock[:] = end, end, math.ceil(1.1 * halving)
            else:
                self.clock[:] = end, cloned, 2 * (end - start)
            self._commit()
            driver.session.workers.progress.reset()
            driver.count_progress()

    def restore(self, saved: Contents) -> None:
        self._fill(self.committed[1], saved[1])

    def _stage(self, end: int) -> int:
        """Advance to `end`, or only to the step at which three quarters have stopped."""
        self.driver.advance(end)
        ensemble = self.driver.ensemble
        if not len(ended := np.sort(self._ended_at())) or self._going() >= _HALT_AT:
            return end
        halt = int(ended[math.ceil((1 - _HALT_AT) * (len(ended) + ensemble.running.sum())) - 1])
        if self.clock[0] < halt < end:
            self._roll_back()  # the same keys lead the same way again
            self.driver.advance(halt)
            return halt
        return end

    def _ended_at(self) -> np.ndarray:
        """Of the runs that ended since the last cloning, so not of replicas long extinct."""
        ensemble = self.driver.ensemble
        return ensemble.step[~ensemble.running & (ensemble.step > self.clock[1])]

    def _going(self) -> float:
        going = self.driver.ensemble.running.sum()
        return going and going / (going + len(self._ended_at()))

    def _clone(self, step: int) -> None:
        driver, ensemble = self.driver, self.driver.ensemble
        rng = np.random.default_rng([*driver.seed, step])
        parents = self.ledger.resample(ensemble.state.status[0], rng)
        clones = np.flatnonzero(parents != np.arange(len(parents)))
        for array in jax.tree.leaves(ensemble.state):
            array[0, clones] = array[0].take(parents[clones], axis=0)
        run = ensemble.state.run
        renewed = _renewal(driver.program)(
            driver.seed, ensemble.indices, np.uint32(step), run.opt_state
        )
        for array, new in zip(
            jax.tree.leaves((run.key, run.opt_state)), jax.tree.leaves(renewed), strict=True
        ):
            array[0, clones] = np.asarray(new).take(clones, axis=0)

    def _arrays(self) -> dict[str, np.ndarray]:
        return self.driver.ensemble.arrays() | self.ledger.arrays() | {"clock": self.clock}

    def _commit(self) -> None:
        self.committed: Contents = {}, copy.deepcopy(self._arrays())

    def _roll_back(self) -> None:
        self._fill(self._arrays(), self.committed[1])

    @staticmethod
    def _fill(arrays: dict[str, np.ndarray], source: dict[str, np.ndarray]) -> None:
        require_fit(arrays, source, leading=0)
        for name, array in arrays.items():
            array[...] = source[name].view(array.dtype)


def _renewal(program: Program) -> Any:
    """A compiled function that gives runs new keys, for the engine's noise and the optimizer's."""

    def one(seed: jax.Array, index: jax.Array, generation: jax.Array, opt_state: Any) -> Any:
        key = run_key(seed, index, generation)
        return key, program.rekey(jax.tree.map(lambda leaf: leaf[0], opt_state), key)

    return program.kernels.setdefault("renewal", jax.jit(jax.vmap(one, (None, 0, None, 1))))
