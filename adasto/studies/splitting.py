"""Tiny probabilities by splitting: stopped runs are replaced by clones of those still going."""

import copy
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from adasto.arguments import whole_number
from adasto.engine.backends.once import Mapper
from adasto.engine.host.driver import Driver
from adasto.engine.host.execution import Execution, usual_jax
from adasto.engine.host.snapshot import Contents, require_fit
from adasto.engine.step.record import Metric, Record
from adasto.engine.step.stepper import Run
from adasto.engine.tracing.program import Program
from adasto.problems.problem import Problem
from adasto.random.streams import run_key
from adasto.results.labels import with_step
from adasto.results.status import Status
from adasto.stats.estimate import tail
from adasto.stats.tails import Ledger, TailEstimate
from adasto.studies.grid import one_cell
from adasto.studies.outcome import Judge
from adasto.studies.study import Study

_CLONE_BELOW, _HALT_AT = 0.6, 0.25
"""Shares of the runs still going: one that calls for cloning, and one that cuts a stage short."""
_STAGE_WORK = 2e11
"""The most work in a stage, some seconds' worth: a snapshot holds whole stages."""


@usual_jax()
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
    grid = one_cell(problem, optimizer, study.steps, stop, None)
    if not problem.oracle.properties.is_memoryless:
        raise ValueError(
            "A clone cannot finish its parent's reshuffled epoch: use reshuffle=False."
        )
    study.require_memory(
        grid.parts,
        lambda states: 4 * sum(states),
        {"the curve: lower replicas or list fewer steps in `at`": 128 * count * len(checkpoints)},
    )
    settings = {
        "kind of call": "splitting",
        "number of runs or replicas": [len(study.runs), count],
        "set of steps": checkpoints.tolist(),
    }
    with study.session(grid, settings) as session:
        splitter = _Splitter(
            study.driver(grid.parts[0], session), Ledger.empty(len(study.runs), count, checkpoints)
        )
        session.resume(splitter.restore, lambda: splitter.committed)
        splitter.run()
        held = splitter.judge.unresolved(splitter.driver.ensemble.running)[0]
    return splitter.ledger.estimate(held, confidence)


@dataclasses.dataclass
class _Splitter:
    """Every decision reads the past alone, which is what keeps each replica unbiased."""

    driver: Driver
    ledger: Ledger

    def __post_init__(self) -> None:
        # The step reached, the step of the last cloning, and the next stage's length.
        self.clock = np.array([0, 0, 1], np.int64)
        part, device = self.driver.ensemble.part, self.driver.session.hardware.devices[0]
        self._renewal = Mapper("renewal", functools.partial(_renewed, part.program), part, device)
        self.judge = Judge(self.driver)
        self._commit()

    def run(self) -> None:
        driver, steps = self.driver, self.driver.pacing.steps
        self._roll_back()  # to what a snapshot held, if there was one
        program = driver.ensemble.part.program
        work = program.step.cost.work + program.draw.cost.work
        longest = max(8, int(_STAGE_WORK / (work * len(driver.ensemble.indices))))
        while self.clock[0] < steps:
            start, cloned, length = map(int, self.clock)
            idle = not driver.ensemble.running.any()
            end = self._stage(steps if idle else min(steps, start + min(length, longest)))
            ensemble = driver.ensemble
            just_stopped = (ensemble.status == Status.STOPPED) & (ensemble.step > start)
            ensemble.mark_unresolved(self.judge.unresolved(just_stopped))
            self.ledger.enter(start, end, ensemble.status[0], ensemble.step[0])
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
        self._fill(self.committed[1], {"ledger/unresolved": self.ledger.unresolved} | saved[1])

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
        driver = self.driver

        def renew(cell: int, indices: np.ndarray, runs: Run) -> Any:
            seeds = np.broadcast_to(driver.seed, (len(indices), 2))
            generations = np.broadcast_to(np.uint32(step), len(indices))
            return self._renewal(cell, seeds, indices, generations, runs.opt_state)

        rng = np.random.default_rng([*driver.seed, step])
        driver.ensemble.clone(self.ledger.resample(driver.ensemble.status[0], rng), renew)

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


def _renewed(
    program: Program, constants: Any, seed: Any, index: Any, step: Any, opt_state: Any
) -> Any:
    """A clone's own keys, for the engine's noise and the optimizer's."""
    key = run_key(seed, index, step)
    return key, program.rekey(constants, opt_state, key)
