"""How a study would run, without running it."""

import dataclasses
from typing import Any

import jax

from adasto.engine.backends.choice import backend_for
from adasto.engine.backends.protocol import Horizon, Request
from adasto.engine.host.execution import Execution, usual_jax
from adasto.engine.step.record import Metric, Record
from adasto.problems.problem import Problem
from adasto.studies.grid import one_cell
from adasto.studies.memory import in_words
from adasto.studies.study import Study


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` found. `str` gives the text that it printed."""

    backend: str
    obstacle: str | None
    """Why a faster way was not taken. None if there is none."""
    devices: str
    block: int
    """Runs that one call takes, over all devices."""
    tile: int
    """Runs that take their steps together on one device."""
    memory: int
    """Bytes that a call takes on one device, by the compiler's own figure."""
    steps_per_turn: int
    """Steps in one turn of the hottest loop of `compiled`."""
    steps_per_look: int
    """Steps between two looks at whether to go on. On a GPU, the host reads each answer."""
    compiled: jax.stages.Compiled = dataclasses.field(repr=False)
    """The loop over steps."""

    def __str__(self) -> str:
        lines = {
            "back end": self.backend,
            "why": self.obstacle,
            "devices": self.devices,
            "block": f"{self.block:,} runs, in tiles of {self.tile:,}",
            "steps": f"{self.steps_per_turn:,} to a turn of the loop, "
            f"{self.steps_per_look:,} between looks at whether to go on",
            "memory": f"{in_words(self.memory)} on each device, says the compiler",
        }
        return "\n".join(f"{name + ':':10}{text}" for name, text in lines.items() if text)


@usual_jax()
def explain(
    problem: Problem,
    optimizer: Any,
    *,
    steps: float,
    runs: float,
    seed: int = 0,
    record: Record | None = Record(),
    stop: Metric | None = None,
    execution: Execution = Execution(),
) -> Explanation:
    """Compile what `simulate` would run, print how it would run, and take no step.

    A later `simulate` with the same arguments finds the code compiled.

    Args:
        problem: an `adasto.Problem`.
        optimizer: any optax optimizer.
        steps: the horizon.
        runs: the number of runs, which sets the size of a block.
        seed: accepted so that `simulate`'s arguments can be passed as they are.
        record: the metrics, which are compiled with the steps.
        stop: a function of the state that ends a run.
        execution: its `devices` and `plan` count. The devices may be compile-only ones from
            `jax.experimental.topologies`, so a GPU need not be present.
    """
    study = Study.of(steps, runs, seed, record, execution)
    program = one_cell(problem, optimizer, study.steps, stop, record).parts[0].program
    hardware, _ = execution.placement()
    backend = backend_for(program, hardware, execution.plan, Horizon.of(study.marks))
    request = Request(1, study.planned_runs, program.has_stop)
    kernel = backend.kernel(request, lambda jobs: [job() for job in jobs])
    explanation = Explanation(
        backend=kernel.loop.name,
        obstacle=backend.obstacle(request),
        devices=f"{len(hardware.devices)} × {hardware.devices[0].device_kind}",
        block=kernel.shape.axes[1],
        tile=kernel.shape.width,
        memory=kernel.device_bytes(),
        steps_per_turn=kernel.loop.steps_per_turn,
        steps_per_look=kernel.loop.steps_per_look,
        compiled=kernel.compiled,
    )
    print(explanation)
    return explanation
