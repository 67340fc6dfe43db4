"""The compiled loop: one block of runs over a stretch of steps and checkpoints."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adasto.engine.batching.interpreter import Memo, over_runs
from adasto.engine.batching.layout import PerRun, is_per_run
from adasto.engine.clock import look_ahead
from adasto.engine.plan import Plan
from adasto.engine.program import RUNNING, Program, Tracked, all_moved, is_finite
from adasto.results.status import Status

IDLE = -1
"""The status of a place in a block that holds no run to advance."""
_HEADER = 4


def route(plan: Plan, start: int, end: int, half: int, checkpoints: np.ndarray) -> np.ndarray:
    """A kernel's orders: go from `start` to `end`, and record at up to `plan.slots` checkpoints."""
    marks = np.full(_HEADER + plan.slots + 1, end, np.int32)
    count = len(checkpoints)
    marks[:_HEADER] = start, half, count + (count == 0 or checkpoints[-1] < end), count
    marks[_HEADER : _HEADER + count] = checkpoints
    return marks


class _Cell(NamedTuple):
    """The runs of one cell inside the loop."""

    runs: Tracked
    shared: list[Any]
    """The leaves that all live runs share, such as step counts, as scalars; None for the rest."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Pure functions of blocks, whose arrays lead with the axes (cell, run).

    A guarded kernel freezes each run at the step where it ends. An unguarded one is
    faster: it only reports afterwards that a run diverged, which the driver then repeats guarded.
    """

    program: Program
    plan: Plan
    guarded: bool

    def start(self, cells: dict[str, jax.Array], seed: jax.Array, indices: jax.Array) -> Tracked:
        """The runs of these indices at step 0. A negative index gives an idle run."""
        layout = dataclasses.replace(self.plan.layout, width=len(indices))

        def one(cell: dict[str, jax.Array]) -> Tracked:
            runs = over_runs(self.program.start, layout, cell, seed, layout.pack(indices))
            status = jnp.where(indices < 0, IDLE, RUNNING).astype(jnp.int32)
            return _map(layout.unpack, runs)._replace(status=status)

        return jax.vmap(one, axis_size=self.plan.cells)(cells)

    def advance(
        self, cells: dict[str, jax.Array], block: Tracked, orders: jax.Array
    ) -> tuple[Tracked, dict[str, jax.Array]]:
        """The block at the end of a `route`, and its metrics over (cell, run, slot)."""
        if self.plan.tiles == 1:
            return self._advance_tile(cells, block, orders)
        width, runs = self.plan.layout.width, block.status.shape

        def one(tile: jax.Array, done: Any) -> Any:
            part = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, tile * width, width, 1), done[0]
            )
            return jax.tree.map(
                lambda whole, new: lax.dynamic_update_slice_in_dim(whole, new, tile * width, 1),
                done,
                self._advance_tile(cells, part, orders),
            )

        used = jnp.max(jnp.where(block.status == IDLE, 0, jnp.arange(runs[1])[None] // width + 1))
        return lax.fori_loop(0, used, one, (block, self._empty_slots(*runs, self.plan.slots)))

    def _empty_slots(self, *leading: int) -> dict[str, jax.Array]:
        return jax.tree.map(lambda x: jnp.zeros(leading + x.shape, x.dtype), self.program.columns)

    def _advance_tile(
        self, cells: dict[str, jax.Array], block: Tracked, orders: jax.Array
    ) -> tuple[Tracked, dict[str, jax.Array]]:
        start, half, marks, recorded = orders[:_HEADER]
        state = jax.vmap(self._enter)(block)
        empty = self._empty_slots(self.plan.slots, *block.status.shape)
        slots = jax.tree.map(jax.vmap(jax.vmap(self.plan.layout.pack)), empty)

        def to_mark(mark: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            step, state, slots = carry
            end = orders[_HEADER + mark]
            state = self._stretch(cells, state, step, end, half)

            def record(turn: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
                # Unless tied to the turn, the metrics are lifted out of the loop and always run.
                tied, _ = lax.optimization_barrier((state, turn))
                status, values = self._each_cell(self._measure, cells, tied)
                return status, jax.tree.map(lambda x, new: _put(x, new, mark), carry[1], values)

            # A loop of one turn or none: unlike `lax.cond`, it leaves the slots in place.
            turns = (mark < recorded).astype(jnp.int32)
            status, slots = lax.fori_loop(np.int32(0), turns, record, (state.runs.status, slots))
            return end, state._replace(runs=state.runs._replace(status=status)), slots

        _, state, slots = lax.fori_loop(np.int32(0), marks, to_mark, (start, state, slots))
        values = _map(jax.vmap(jax.vmap(self.plan.layout.unpack), out_axes=2), slots)
        return jax.vmap(self._leave)(state), values

    def _enter(self, runs: Tracked) -> _Cell:
        live = jnp.argmax(runs.status == RUNNING)
        pairs = zip(jax.tree.leaves(runs), self.program.shared, strict=True)
        shared = [leaf[live] if same else None for leaf, same in pairs]
        return _Cell(jax.tree.map(self.plan.layout.pack, runs), shared)

    def _leave(self, state: _Cell) -> Tracked:
        runs = self._whole(state)
        if not self.guarded:
            finite = over_runs(is_finite, self.plan.layout, runs.run.iterate)
            runs = runs._replace(status=self._diverge(runs.status, finite))
        return _map(self.plan.layout.unpack, runs)

    def _whole(self, state: _Cell) -> Tracked:
        """Every leaf per run. A guarded kernel keeps them so, to freeze them."""
        if self.guarded:
            return state.runs
        return _map(lambda x: PerRun(self.plan.layout.spread(x)), _merged(state))

    def _diverge(self, status: PerRun, finite: Any) -> PerRun:
        failed = (status.array == RUNNING) & ~self.plan.layout.spread(finite)
        return PerRun(jnp.where(failed, Status.DIVERGED.value, status.array))

    def _measure(self, cell: Any, state: _Cell) -> tuple[PerRun, dict[str, PerRun]]:
        layout = self.plan.layout
        values, finite = over_runs(self.program.measure, layout, cell, self._whole(state))
        values = _map(lambda x: PerRun(layout.spread(x)), values)
        return self._diverge(state.runs.status, finite), values

    def _stretch(self, cells: Any, state: _Cell, start: Any, end: Any, half: Any) -> _Cell:
        ahead, layout = self.plan.ahead, self.plan.layout
        keys = jax.tree.map(lambda x: x[0], state.runs.run.key)

        def draw(key: jax.Array, first: jax.Array) -> Any:
            pairs = (first >> 1) + lax.iota(jnp.int32, ahead // 2)
            drawn = jax.vmap(self.program.draw, (None, 0))(key, pairs)
            return jax.tree.map(lambda x: x.reshape(ahead, *x.shape[2:]), drawn)

        def chunk(carry: tuple[Any, Any, _Cell]) -> tuple[Any, Any, _Cell]:
            step, watch_after, state = carry
            first = step - lax.rem(step, np.int32(ahead))
            last = jnp.minimum(end, first + ahead)
            drawn = over_runs(draw, layout, keys, first)

            def steps(cell: Any, state: _Cell) -> _Cell:
                return self._steps(cell, state, drawn, step - first, last - first, watch_after)

            state = self._each_cell(steps, cells, state, in_place=True)
            if layout.on_cpu:  # once a stretch: if every coordinate has moved, none can be stuck
                due = (step <= jnp.maximum(start, half + 1)) & (half + 1 < last) & (last < end)
                settled = lax.cond(due, all_moved, lambda _: False, state.runs.motion)
                watch_after = jnp.where(settled, end, watch_after)
            return last, watch_after, state

        def unfinished(carry: tuple[Any, Any, _Cell]) -> jax.Array:
            step, _, state = carry
            return (step < end) & (not self.guarded or jnp.any(state.runs.status.array == RUNNING))

        return lax.while_loop(unfinished, chunk, (start, half, state))[2]

    def _steps(self, cell: Any, state: _Cell, drawn: Any, start: Any, end: Any, half: Any) -> _Cell:
        layout, unroll = self.plan.layout, self.plan.unroll
        # On an accelerator each turn of the clock's own loop would be a launch.
        memo = (
            look_ahead(self.program, cell, state.shared, start, self.plan.ahead)
            if layout.on_cpu
            else {}
        )

        def one(place: jax.Array, state: _Cell) -> _Cell:
            noise = jax.tree.map(lambda x: _get(x, place, 0 if layout.runs_last else 1), drawn)
            return self._step(
                cell, state, noise, half, jax.tree.map(lambda x: _get(x, place), memo)
            )

        def shaped(flat: _Cell) -> _Cell:
            return jax.tree.map(layout.unflat, flat, state, is_leaf=is_per_run)

        def flat(state: _Cell) -> _Cell:
            return _map(layout.flat, jax.tree.map(lambda x: x, state))

        def several(turn: jax.Array, state: _Cell) -> _Cell:
            for offset in range(unroll):
                place = start + turn * unroll + offset
                state = optax.tree.where(place < end, one(place, state), state)
            return state

        if unroll == 1:
            return shaped(
                lax.fori_loop(start, end, lambda k, x: flat(one(k, shaped(x))), flat(state))
            )
        return lax.fori_loop(np.int32(0), (end - start + unroll - 1) // unroll, several, state)

    def _step(self, cell: Any, state: _Cell, noise: Any, half: Any, memo: Memo) -> _Cell:
        layout, before = self.plan.layout, state.runs
        after = over_runs(
            self.program.advance, layout, cell, _merged(state), noise, half, memo=memo
        )
        pairs = zip(_leaves(after), self.program.shared, strict=True)
        shared = [leaf if same else None for leaf, same in pairs]
        after = _map(lambda x: PerRun(layout.spread(x)), after)
        if self.guarded:
            return _Cell(over_runs(_freeze, layout, before, after), shared)
        # What the loop does not carry, XLA does not compute: the status, and copies of the shared.
        stale = [
            old if same else None
            for old, same in zip(_leaves(before), self.program.shared, strict=True)
        ]
        return _Cell(_merged(_Cell(after, stale))._replace(status=before.status), shared)

    def _each_cell(
        self,
        function: Callable[[Any, _Cell], Any],
        cells: Any,
        state: _Cell,
        in_place: bool = False,
    ) -> Any:
        """On the CPU the cells take turns, so that one cell's arrays stay in the cache."""

        def at(index: Any) -> Any:
            return function(*jax.tree.map(lambda x: _get(x, index), (cells, state)))

        if self.plan.cells == 1:
            return jax.tree.map(lambda x: x[None], at(0))
        if not self.plan.layout.on_cpu:
            return jax.vmap(function)(cells, state)
        if not in_place:
            return lax.map(at, jnp.arange(self.plan.cells))

        def update(index: jax.Array, state: _Cell) -> _Cell:
            new = function(*jax.tree.map(lambda x: _get(x, index), (cells, state)))
            return jax.tree.map(lambda x, row: _put(x, row, index), state, new)

        return lax.fori_loop(0, self.plan.cells, update, state)


def _freeze(before: Tracked, after: Tracked) -> Tracked:
    frozen = optax.tree.where(before.status == RUNNING, after, before)
    # Nothing reads these of a run that has ended.
    run = frozen.run._replace(key=before.run.key, lost=after.run.lost)
    return frozen._replace(run=run, motion=after.motion)


def _merged(state: _Cell) -> Tracked:
    leaves, structure = jax.tree.flatten(state.runs, is_leaf=is_per_run)
    pairs = zip(leaves, state.shared, strict=True)
    return structure.unflatten(own if shared is None else shared for own, shared in pairs)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=is_per_run)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=is_per_run)


def _get(x: jax.Array, index: Any, axis: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)


def _put(x: jax.Array, row: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)
