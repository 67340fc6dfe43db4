"""What one call to the device does: the tiles of a block, through steps and checkpoints."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adasto.engine.backends.tuned.batching.interpreter import over_runs
from adasto.engine.backends.tuned.batching.layout import PerRun, map_values
from adasto.engine.backends.tuned.plan import Plan
from adasto.engine.backends.tuned.tile import Tile, TileLoop, put
from adasto.engine.step.tracked import RUNNING, Tracked
from adasto.engine.tracing.program import Program
from adasto.pytrees import is_finite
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
            return map_values(layout.unpack, runs)._replace(status=status)

        return jax.vmap(one, axis_size=self.plan.cells)(cells)

    def advance(
        self, cells: dict[str, jax.Array], block: Tracked, orders: jax.Array
    ) -> tuple[Tracked, dict[str, jax.Array]]:
        """The block at the end of a `route`, and its metrics over (cell, run, slot)."""
        if self.plan.tiles == 1:
            return self._advance_tile(cells, block, orders)
        width, runs = self.plan.layout.width, block.status.shape

        def one(index: jax.Array, done: Any) -> Any:
            part = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, index * width, width, 1), done[0]
            )
            return jax.tree.map(
                lambda whole, new: lax.dynamic_update_slice_in_dim(whole, new, index * width, 1),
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
        loop = TileLoop(self.program, self.plan, self.guarded)
        tile = jax.vmap(self._enter)(block)
        empty = self._empty_slots(self.plan.slots, *block.status.shape)
        slots = jax.tree.map(jax.vmap(jax.vmap(self.plan.layout.pack)), empty)

        def to_mark(mark: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            step, tile, slots = carry
            end = orders[_HEADER + mark]
            tile = loop.stretch(cells, tile, step, end, half)

            def record(turn: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
                # Unless tied to the turn, the metrics are lifted out of the loop and always run.
                tied, _ = lax.optimization_barrier((tile, turn))
                status, values = loop.each_cell(self._measure, cells, tied)
                return status, put(carry[1], values, mark)

            # A loop of one turn or none: unlike `lax.cond`, it leaves the slots in place.
            turns = (mark < recorded).astype(jnp.int32)
            status, slots = lax.fori_loop(np.int32(0), turns, record, (tile.runs.status, slots))
            return end, tile._replace(runs=tile.runs._replace(status=status)), slots

        _, tile, slots = lax.fori_loop(np.int32(0), marks, to_mark, (start, tile, slots))
        values = map_values(jax.vmap(jax.vmap(self.plan.layout.unpack), out_axes=2), slots)
        return jax.vmap(self._leave)(tile), values

    def _enter(self, runs: Tracked) -> Tile:
        live = jnp.argmax(runs.status == RUNNING)
        pairs = zip(jax.tree.leaves(runs), self.program.shared, strict=True)
        shared = [leaf[live] if same else None for leaf, same in pairs]
        return Tile(jax.tree.map(self.plan.layout.pack, runs), shared)

    def _leave(self, tile: Tile) -> Tracked:
        runs = self._whole(tile)
        if not self.guarded:
            finite = over_runs(is_finite, self.plan.layout, runs.run.iterate)
            runs = runs._replace(status=self._diverge(runs.status, finite))
        return map_values(self.plan.layout.unpack, runs)

    def _whole(self, tile: Tile) -> Tracked:
        """Every leaf per run. A guarded kernel keeps them so, to freeze them."""
        if self.guarded:
            return tile.runs
        return self.plan.layout.per_run(tile.merged())

    def _diverge(self, status: PerRun, finite: Any) -> PerRun:
        failed = (status.array == RUNNING) & ~self.plan.layout.spread(finite)
        return PerRun(jnp.where(failed, Status.DIVERGED.value, status.array))

    def _measure(self, cell: Any, tile: Tile) -> tuple[PerRun, dict[str, PerRun]]:
        layout = self.plan.layout
        values, finite = over_runs(self.program.measure, layout, cell, self._whole(tile))
        return self._diverge(tile.runs.status, finite), layout.per_run(values)
