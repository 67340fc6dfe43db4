"""Many runs of one optimizer on one problem."""

from typing import Any

from adasto.engine.host.execution import Execution, usual_jax
from adasto.engine.step.record import Metric, Record
from adasto.problems.problem import Problem
from adasto.results.result import Result
from adasto.studies.grid import one_cell
from adasto.studies.study import Study


@usual_jax()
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
    return study.run(one_cell(problem, optimizer, study.steps, stop, record))
