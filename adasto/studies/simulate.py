"""Many runs of one optimizer on one problem."""

from typing import Any

import numpy as np

from adasto.engine.host.execution import Execution
from adasto.engine.step.record import Metric, Record
from adasto.engine.tracing.programs import program_for
from adasto.problems.problem import Problem
from adasto.results.result import Result
from adasto.studies.part import Part
from adasto.studies.study import Study


def simulate(
    problem: Problem,
    optimizer: Any,
    *,
    steps: float,
    runs: float,
    seed: int = 0,
    record: Record | None = Record(),
    stop: Metric | None = None,
    execution: Execution = Execution(),
) -> Result:
    """Run any optax optimizer `runs` times for `steps` steps.

    The draws of run i depend on `seed`, i and the step alone, so two optimizers given one seed
    see the same noise. `stop(state)` is asked after every step, and a run freezes at the first
    step where it is true. `record=None` records nothing.
    """
    study = Study.of(steps, runs, seed, record, execution)
    return study.run([single_part(problem, optimizer, stop, record)], {})


def single_part(
    problem: Problem, optimizer: Any, stop: Metric | None, record: Record | None
) -> Part:
    """A grid of one cell."""
    program, digests = program_for(lambda: (problem, optimizer), {}, {}, stop, record)
    return Part(program, digests, {}, np.zeros(1, int))
