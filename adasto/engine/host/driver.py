"""The host's loop: gather live runs into blocks, advance them on the device, and put them back."""

import dataclasses
import functools
import math
import time
from typing import Any

import numpy as np

from adasto.engine.backends.compiled import CompiledKernel
from adasto.engine.backends.tuned.kernel import IDLE, Kernel, route
from adasto.engine.backends.tuned.plan import plan_for
from adasto.engine.host.blocks import Block, cover
from adasto.engine.host.ensemble import UNBORN, Ensemble
from adasto.engine.host.pacing import Course
from adasto.engine.host.session import Session
from adasto.engine.step.tracked import RUNNING
from adasto.engine.tracing.program import Program

_CALL_SECONDS = 0.25
"""How long one call should take, which bounds the wait after Ctrl-C."""
_ROUND_WORK = 4e8
"""The least work per block between two packings, to pay for the trip to the host."""
_ROUND_STEPS = 32


@dataclasses.dataclass
class Driver:
    """Advances one ensemble along a course."""

    program: Program
    ensemble: Ensemble
    course: Course
    seed: np.ndarray
    session: Session
    planned_runs: int
    """The number of runs that the blocks are shaped for."""

    def finish(self) -> None:
        """Take every run to its end or to the horizon."""
        self.advance(self.course.steps)
        with self.session.workers.writing:
            self.ensemble.restart_unwatched()
        self.advance(self.course.steps)
        self._record_ended_runs()

    def advance(self, target: int) -> None:
        """Take every live run to `target`, in rounds between which ended runs are left behind."""
        ensemble = self.ensemble
        if not (ensemble.running & (ensemble.step < target)).any():
            return
        self.session.set_deadline()
        own = np.zeros(len(ensemble.indices), bool)
        own[self.session.cluster.share(len(own))] = True
        while True:
            behind = ensemble.running & (ensemble.step < target) & own[None]
            if behind.any() and not self.session.workers.should_pause():
                self._round(behind, own[None], target)
            elif not self.session.meet(bool(behind.any()), list(ensemble.arrays().values())):
                return

    def count_progress(self) -> None:
        """Add to the progress bar what the runs had done before."""
        course, ensemble = self.course, self.ensemble
        reached = np.interp(ensemble.step[ensemble.running], course.knots, course.effort)
        done = np.sum(reached / course.effort[-1]) + np.sum(~ensemble.running)
        self.session.workers.progress.add(done / self.session.cluster.count)

    def _round(self, behind: np.ndarray, own: np.ndarray, target: int) -> None:
        """Pack the runs that are behind and take them to a common goal, or go on doing so.

        A round keeps its members through a pause and a snapshot. Each run so keeps its place in
        its tile, on which the compiler may let its last bits depend.
        """
        ensemble = self.ensemble
        guard = ensemble.suspect | self.program.has_stop
        guarded = not (behind & ~guard).any()
        kernel = self._kernel(guarded)
        goals = ensemble.goal[..., int(guarded)]
        wanted = behind & (guard == guarded)
        if (under_way := wanted & (ensemble.step < goals)).any():
            end = int(goals[under_way].min())
        else:
            end = min(target, self._round_end(kernel, wanted)) if guarded else target
            goals[wanted & (ensemble.step < end)] = end
        wanted &= ensemble.step < end
        tasks = [
            functools.partial(self._travel, kernel, piece, step, min(end, target))
            for block in cover((goals == end) & own, kernel.plan, self.session.placement.threads)
            for step, piece in block.by_step(ensemble.step, wanted)
        ]
        self.session.run(tasks)

    def _round_end(self, kernel: CompiledKernel, behind: np.ndarray) -> int:
        """A fixed rule, not the clock, so that the same call always packs the same way."""
        step, plan = max(0, int(self.ensemble.step[behind].min())), kernel.plan
        live = behind.sum(axis=1).max()
        if live <= plan.layout.width * plan.devices:  # one tile a cell: nothing left to pack
            return self.course.steps
        runs = min(plan.block_shape[1], live / self.session.placement.threads)
        return step + max(step // 4, int(_ROUND_WORK / (kernel.step_work * runs)), _ROUND_STEPS)

    def _kernel(self, guarded: bool) -> CompiledKernel:
        cells, runs = len(self.ensemble.step), self.planned_runs
        plan = plan_for(self.program, self.session.placement, cells, runs, guarded)
        known, key = self.program.kernels, (plan, guarded, self.session.placement.devices)
        if key not in known:
            kernel = Kernel(self.program, plan, guarded)
            known[key] = CompiledKernel(
                kernel, self.session.placement.devices, self.session.workers.pool
            )
        return known[key]

    def _load(self, kernel: CompiledKernel, block: Block, unborn: bool) -> tuple[Any, Any]:
        """The cells' settings and the runs' state, as a kernel takes them."""
        ensemble, shape = self.ensemble, kernel.plan.block_shape
        cells = {name: x[np.resize(block.cells, shape[0])] for name, x in ensemble.cells.items()}
        if unborn:
            indices = np.full(shape[1], -1, np.int32)
            indices[: len(block.runs)] = ensemble.indices[block.runs]
            return cells, kernel.start(cells, self.seed, indices)
        state = block.take(ensemble.state, shape)
        idle = np.ones(shape, bool)
        idle[: len(block.cells), : len(block.runs)] = ~block.active
        state.status[idle] = IDLE
        return cells, state

    def _travel(self, kernel: CompiledKernel, block: Block, first: int, target: int) -> None:
        """Advance a block a fraction of a second at a time, keeping it on the device."""
        ensemble, course, progress = self.ensemble, self.course, self.session.workers.progress
        step = first
        tiles = min(kernel.plan.tiles, math.ceil(len(block.runs) / kernel.plan.layout.width))
        cells, state = self._load(kernel, block, step == UNBORN)
        kernel.advance.compiled.result()  # the clock below must not count the compiler
        while True:
            start = max(step, 0)
            slots, step = course.leg(step, target, kernel.stride / tiles, kernel.plan.slots)
            orders = route(kernel.plan, start, step, course.steps // 2, course.checkpoints[slots])
            began = time.perf_counter()
            state, values = kernel.advance(cells, state, orders)
            status = np.asarray(state.status)[: len(block.cells), : len(block.runs)]
            seconds = time.perf_counter() - began
            self._keep_records(block, slots, values)
            progress.add(course.share(start, step) * block.active.sum())
            alive = block.active & (status == RUNNING)
            if not alive.any():
                break
            effort = tiles * (course.effort_at(step) - course.effort_at(start))
            _adjust_stride(kernel, effort, seconds)
            if step == target or self.session.workers.should_pause():
                break
        ended = block.active & ~alive
        with self.session.workers.writing:
            block.put(block.active if kernel.guarded else alive, ensemble.state, state)
            if not kernel.guarded and ended.any():
                block.put(ended, ensemble.suspect, ended)
        progress.add(ended.sum() * course.share(step, course.steps if kernel.guarded else first))

    def _keep_records(self, block: Block, slots: slice, values: dict[str, Any]) -> None:
        if count := slots.stop - slots.start:
            records = {name: x[:, :, slots] for name, x in self.ensemble.records.items()}
            block.put(
                block.active, records, {k: np.asarray(x)[:, :, :count] for k, x in values.items()}
            )

    def _record_ended_runs(self) -> None:
        """Fill the checkpoints after a run's end with the metrics of its frozen state."""
        ensemble, checkpoints = self.ensemble, self.course.checkpoints
        if not ensemble.records or ensemble.running.all():
            return
        kernel = self._kernel(guarded=True)

        def fill(block: Block) -> None:
            orders = route(kernel.plan, 0, 0, 0, np.zeros(1))
            _, values = kernel.advance(*self._load(kernel, block, unborn=False), orders)
            place = (block.cells[0], block.runs)
            later = checkpoints >= ensemble.step[place][:, None]
            for name, array in ensemble.records.items():
                frozen = np.asarray(values[name])[0, : len(block.runs), :1]
                mask = later.reshape(later.shape + (1,) * (array.ndim - 3))
                array[place] = np.where(mask, frozen, array[place])

        self.session.workers.deadline = math.inf  # these tasks cannot be taken up again
        blocks = cover(~ensemble.running, kernel.plan, self.session.placement.threads)
        self.session.run([functools.partial(fill, block) for block in blocks])


def _adjust_stride(kernel: CompiledKernel, effort: float, seconds: float) -> None:
    fitting = effort * min(16, _CALL_SECONDS / seconds)
    if fitting > kernel.stride or seconds > _CALL_SECONDS:
        kernel.stride = fitting
