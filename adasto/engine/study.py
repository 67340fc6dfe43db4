"""From programs and settings to a result."""

import dataclasses
import functools
import importlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from adasto.arguments import whole_number
from adasto.engine import memory
from adasto.engine.course import Course
from adasto.engine.driver import Driver
from adasto.engine.ensemble import Ensemble, bytes_per_run, count_cells
from adasto.engine.execution import Execution
from adasto.engine.plan import plan_for, working_bytes
from adasto.engine.program import Program
from adasto.engine.progress import Progress
from adasto.engine.record import Record
from adasto.engine.workers import Workers
from adasto.random.streams import seed_words
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.results.trees import PerCell, stackable


class Part(NamedTuple):
    """Cells of a grid that share a program."""

    program: Program
    cells: dict[str, np.ndarray]
    places: np.ndarray
    """Their positions in the flattened grid."""


@dataclasses.dataclass(frozen=True)
class Study:
    """The checked settings of a call."""

    steps: int
    runs: range
    seed: int
    checkpoints: np.ndarray
    execution: Execution

    @classmethod
    def of(cls, steps: Any, runs: Any, seed: Any, record: Any, execution: Any) -> "Study":
        if not isinstance(record, Record | None):
            raise TypeError(f"record must be an adasto.Record or None, not {record!r}.")
        if not isinstance(execution, Execution):
            raise TypeError(f"execution must be an adasto.Execution, not {execution!r}.")
        steps, runs = whole_number("steps", steps), range(whole_number("runs", runs))
        seed_words(seed)
        checkpoints = record.checkpoints(steps) if record else np.zeros(0, np.int64)
        return cls(steps, runs, int(seed), checkpoints, execution)

    @property
    def marks(self) -> np.ndarray:
        """The checkpoints and the last step, where the loss is always checked."""
        return np.union1d(self.checkpoints, [self.steps])

    def driver(self, part: Part, workers: Workers) -> Driver:
        """A driver of the part's runs, none of them started."""
        indices = np.arange(self.runs.start, self.runs.stop, dtype=np.int32)
        ensemble = Ensemble.unborn(part.program, part.cells, indices, len(self.marks))
        course = Course.of(part.program, part.cells, self.steps, self.marks)
        placement = self.execution.placement()
        return Driver(part.program, ensemble, course, seed_words(self.seed), placement, workers)

    def workers(self, parts: list[Part]) -> Workers:
        """Threads for the study, once it is known to fit in memory."""
        needs = [self._needs(part) for part in parts]
        state, records, blocks = zip(*needs, strict=True)
        copies = 1 if len(parts) == 1 else 2  # the parts are joined at the end
        memory.require(
            {
                "the runs' states: lower runs, or use fewer cells": copies * sum(state),
                "the records: lower runs, record less or pass record=None": copies * sum(records),
                "one step's arrays: lower the batch size or the dimension": max(blocks),
            }
        )
        total = len(self.runs) * sum(len(part.places) for part in parts)
        return Workers(Progress(total, self.execution.progress))

    def run(self, parts: list[Part], grid: dict[str, np.ndarray]) -> Result:
        with self.workers(parts) as workers:
            outcomes = []
            for part in parts:
                driver = self.driver(part, workers)
                driver.finish()
                outcomes.append(self._outcome(driver))
        return self._join(parts, outcomes, grid)

    def _needs(self, part: Part) -> tuple[int, int, int]:
        program, count = part.program, count_cells(part.cells)
        state, records = bytes_per_run(program, len(self.marks))
        placement = self.execution.placement()
        plan = plan_for(program, placement, count, len(self.runs), program.has_stop)
        tile = plan.layout.width * working_bytes(program, plan.cells, plan.ahead)
        on_host = placement.threads * plan.devices if placement.devices[0].platform == "cpu" else 0
        total = count * len(self.runs)
        return total * (state + 16), total * records, on_host * tile

    def _outcome(self, driver: Driver) -> dict[str, Any]:
        """What a result keeps of an ensemble, over (cell, run)."""
        program, ensemble, kept = driver.program, driver.ensemble, len(self.checkpoints)
        stuck, status = ensemble.stuck(), ensemble.state.status.astype(np.int8)
        if program.has_stop:
            status[stuck] = Status.UNRESOLVED
        computed = bool(program.params.jaxpr.eqns)
        params = jax.vmap(jax.vmap(program.params)) if computed else program.params
        return {
            "status": status,
            "ended_at": ensemble.step.astype(np.int64),
            "stuck": stuck,
            "samples": driver.course.samples[:, :kept],
            "metrics": {name: values[:, :, :kept] for name, values in ensemble.records.items()},
            "params": jax.tree.map(np.asarray, params(ensemble.state.run)),
            "opt_state": ensemble.state.run.opt_state,
        }

    def _join(
        self, parts: list[Part], outcomes: list[dict[str, Any]], grid: dict[str, np.ndarray]
    ) -> Result:
        shape = tuple(len(values) for values in grid.values())

        def stack(*pieces: np.ndarray) -> np.ndarray:
            whole = pieces[0]
            if len(pieces) > 1:
                whole = np.empty((math.prod(shape), *whole.shape[1:]), np.result_type(*pieces))
                for part, piece in zip(parts, pieces, strict=True):
                    whole[part.places] = piece
            return whole.reshape(shape + whole.shape[1:])

        def join_trees(name: str) -> Any:
            trees = [outcome[name] for outcome in outcomes]
            if stackable(trees, leading=1):
                return jax.tree.map(stack, *trees)
            cells = {
                place: jax.tree.map(lambda leaf, row=row: leaf[row], tree)
                for part, tree in zip(parts, trees, strict=True)
                for row, place in enumerate(part.places)
            }
            return PerCell.of([cells[place] for place in sorted(cells)], shape)

        return Result(
            **{
                name: stack(*(outcome[name] for outcome in outcomes))
                for name in ("status", "ended_at", "stuck", "samples")
            },
            metrics={
                name: stack(*(outcome["metrics"][name] for outcome in outcomes))
                for name in outcomes[0]["metrics"]
            },
            checkpoints=self.checkpoints,
            run_indices=np.arange(self.runs.start, self.runs.stop),
            grid=grid,
            steps=self.steps,
            seed=self.seed,
            has_stop=parts[0].program.has_stop,
            versions=dict(library_versions()),
            trees={name: join_trees(name) for name in ("params", "opt_state")},
        )


@functools.cache
def library_versions() -> dict[str, str]:
    libraries = {
        name: importlib.import_module(name)
        for name in ("adasto", "jax", "jaxlib", "optax", "numpy")
    }
    return {name: module.__version__ for name, module in libraries.items()}
