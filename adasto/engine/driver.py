"""The host's loop: gather live runs into blocks, advance them on the device, and put them back."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from adasto.engine.compiled import CompiledKernel
from adasto.engine.course import Course
from adasto.engine.ensemble import UNBORN, Ensemble
from adasto.engine.kernel import Kernel, route
from adasto.engine.plan import cpu_plan, cpu_threads
from adasto.engine.program import RUNNING, Program
from adasto.engine.workers import Workers
from adasto.results.status import Status

_CALL_SECONDS = 0.25
"""How long one call should take, which bounds the wait after Ctrl-C."""
_ROUND_WORK = 4e7
"""The least work per block between two packings, to pay for the trip to the host."""


class _Block(NamedTuple):
    """A rectangle of the ensemble, of which the `active` runs are all at one step."""

    cells: np.ndarray
    runs: np.ndarray
    active: np.ndarray

    def take(self, array: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """A copy in a kernel's shape. Repeats of real runs fill it, and their results go unused."""
        cells, runs = np.resize(self.cells, shape[0]), np.resize(self.runs, shape[1])
        if len(self.cells) == 1:
            return array[self.cells[0]].take(runs, axis=0)[None].repeat(shape[0], axis=0)
        return array[cells[:, None], runs]

    def put(self, chosen: np.ndarray, arrays: Any, values: Any) -> None:
        """Copy the chosen runs of a kernel's output into the ensemble."""
        rows, columns = chosen.shape
        if chosen.all() and self.runs[-1] - self.runs[0] == columns - 1:
            source = (slice(rows), slice(columns))
            target = (
                slice(self.cells[0], self.cells[-1] + 1),
                slice(self.runs[0], self.runs[-1] + 1),
            )
        else:
            source = np.nonzero(chosen)
            target = (self.cells[source[0]], self.runs[source[1]])
        for array, value in zip(jax.tree.leaves(arrays), jax.tree.leaves(values), strict=True):
            array[target] = np.asarray(value)[source]


class Driver:
    """Advances one ensemble along a course."""

    def __init__(
        self,
        program: Program,
        ensemble: Ensemble,
        course: Course,
        seed: np.ndarray,
        devices: tuple[Any, ...],
        workers: Workers,
    ) -> None:
        self.program, self.ensemble, self.course = program, ensemble, course
        self._seed, self._devices, self._workers = seed, devices, workers

    def finish(self) -> None:
        """Take every run to its end or to the horizon."""
        self.advance(self.course.steps)
        self._record_ended_runs()

    def advance(self, target: int) -> None:
        """Take every live run to `target`, in rounds between which ended runs are left behind."""
        ensemble = self.ensemble
        while (behind := ensemble.running & (ensemble.step < target)).any():
            guard = ensemble.suspect | self.program.has_stop
            guarded = not (behind & ~guard).any()
            kernel, end = self._kernel(guarded), target
            if guarded:
                step = max(0, int(ensemble.step[behind].min()))
                end = min(target, step + max(step // 4, int(_ROUND_WORK / kernel.block_work), 1))
            chosen = behind & (guard == guarded) & (ensemble.step < end)
            self._each_block(functools.partial(self._travel, kernel, end), kernel, chosen, True)

    def _kernel(self, guarded: bool) -> CompiledKernel:
        plan = cpu_plan(self.program, *self.ensemble.step.shape, guarded=guarded)
        known, key = self.program.kernels, (plan, guarded, self._devices)
        if key not in known:
            kernel = Kernel(self.program, plan, guarded)
            known[key] = CompiledKernel(kernel, self._devices[0], self._workers.pool)
        return known[key]

    def _each_block(
        self,
        task: Callable[[_Block], None],
        kernel: CompiledKernel,
        chosen: np.ndarray,
        by_step: bool,
    ) -> None:
        steps = self.ensemble.step if by_step else np.zeros_like(self.ensemble.step)
        blocks = _blocks(chosen, steps, kernel.plan.cells, kernel.plan.layout.width)
        self._workers.run([functools.partial(task, block) for block in blocks], cpu_threads())

    def _load(self, kernel: CompiledKernel, block: _Block, unborn: bool) -> tuple[Any, Any]:
        """The cells' settings and the runs' state, as a kernel takes them."""
        ensemble, shape = self.ensemble, (kernel.plan.cells, kernel.plan.layout.width)
        cells = {name: x[np.resize(block.cells, shape[0])] for name, x in ensemble.cells.items()}
        if unborn:
            indices = ensemble.indices[np.resize(block.runs, shape[1])]
            return cells, kernel.start(cells, self._seed, indices)
        state = jax.tree.map(lambda array: block.take(array, shape), ensemble.state)
        idle = np.ones(shape, bool)
        idle[: len(block.cells), : len(block.runs)] = ~block.active
        state.status[idle] = Status.STOPPED  # so that the kernel reads no step count from them
        return cells, state

    def _travel(self, kernel: CompiledKernel, target: int, block: _Block) -> None:
        ensemble, course, slots = self.ensemble, self.course, kernel.plan.slots
        cell, run = np.unravel_index(np.argmax(block.active), block.active.shape)
        first = step = int(ensemble.step[block.cells[cell], block.runs[run]])
        cells, state = self._load(kernel, block, step == UNBORN)
        kernel.advance.compiled.result()  # the clock below must not count the compiler
        while True:
            slot = int(np.searchsorted(course.checkpoints, step, side="right"))
            start = max(step, 0)
            step = min(target, course.after(start, kernel.stride))
            marks = course.checkpoints[slot : slot + slots]
            marks = marks[marks <= step]
            step = int(marks[-1]) if len(marks) == slots else step

            began = time.perf_counter()
            orders = route(kernel.plan, start, step, course.steps // 2, marks)
            state, values = kernel.advance(cells, state, orders)
            status = np.asarray(state.status)[: len(block.cells), : len(block.runs)]
            seconds = time.perf_counter() - began

            if len(marks):
                records = {
                    name: x[:, :, slot : slot + len(marks)] for name, x in ensemble.records.items()
                }
                values = {name: np.asarray(x)[:, :, : len(marks)] for name, x in values.items()}
                block.put(block.active, records, values)
            self._workers.progress.add(course.share(start, step) * block.active.sum())
            alive = block.active & (status == RUNNING)
            if not alive.any():
                break
            _adjust_stride(kernel, course.effort_at(step) - course.effort_at(start), seconds)
            if step == target or self._workers.should_pause():
                break
        ended = block.active & ~alive
        if kernel.guarded:
            block.put(block.active, ensemble.state, state)
            self._workers.progress.add(course.share(step, course.steps) * ended.sum())
        else:
            block.put(alive, ensemble.state, state)
            block.put(block.active, ensemble.suspect, ended)
            self._workers.progress.add(-course.share(first, step) * ended.sum())

    def _record_ended_runs(self) -> None:
        """Fill the checkpoints after a run's end with the metrics of its frozen state."""
        ensemble, checkpoints = self.ensemble, self.course.checkpoints
        if not ensemble.records or ensemble.running.all():
            return
        kernel = self._kernel(guarded=True)

        def fill(block: _Block) -> None:
            orders = route(kernel.plan, 0, 0, 0, np.zeros(1))
            _, values = kernel.advance(*self._load(kernel, block, unborn=False), orders)
            place = (block.cells[0], block.runs)
            later = checkpoints > ensemble.step[place][:, None]
            for name, array in ensemble.records.items():
                frozen = np.asarray(values[name])[0, : len(block.runs), :1]
                mask = later.reshape(later.shape + (1,) * (array.ndim - 3))
                array[place] = np.where(mask, frozen, array[place])

        self._each_block(fill, kernel, ~ensemble.running, False)


def _blocks(chosen: np.ndarray, steps: np.ndarray, cells: int, width: int) -> Iterator[_Block]:
    """Cover the chosen runs with as few blocks as their different steps allow."""
    for first in range(0, len(chosen), cells):
        group = np.arange(first, min(first + cells, len(chosen)))
        left, at = chosen[group], steps[group]
        while left.any():
            active = left & (at == at.flat[np.argmax(left)])
            left &= ~active
            runs = np.flatnonzero(active.any(axis=0))
            for start in range(0, len(runs), width):
                some = runs[start : start + width]
                yield _Block(group, some, active[:, some])


def _adjust_stride(kernel: CompiledKernel, effort: float, seconds: float) -> None:
    fitting = effort * min(16, _CALL_SECONDS / seconds)
    if fitting > kernel.stride or seconds > _CALL_SECONDS:
        kernel.stride = fitting
