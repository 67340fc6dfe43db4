"""The innermost loops: one tile of runs, in one or more cells, from one step to another."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adasto.engine.backends.tuned.batching.interpreter import Memo, over_runs
from adasto.engine.backends.tuned.batching.layout import PerRun, is_per_run, leaves, map_values
from adasto.engine.backends.tuned.plan import Plan
from adasto.engine.backends.tuned.schedules import look_ahead
from adasto.engine.backends.tuned.sharing import shared_leaves
from adasto.engine.step.motion import all_moved
from adasto.engine.step.tracked import RUNNING, Tracked
from adasto.engine.tracing.program import Program
from adasto.jaxprs.lifting import Constants
from adasto.jaxprs.traced import trace, without_dead_code


class Tile(NamedTuple):
    """The runs of a tile inside the loops."""

    runs: Tracked
    shared: list[Any]
    """The leaves that all live runs share, such as step counts, as scalars; None for the rest."""

    def merged(self) -> Tracked:
        """The runs, with the shared scalars in place of their own copies."""
        own, structure = jax.tree.flatten(self.runs, is_leaf=is_per_run)
        pairs = zip(own, self.shared, strict=True)
        return structure.unflatten(leaf if shared is None else shared for leaf, shared in pairs)


class TileLoop:
    """Pure functions of tiles whose arrays lead with an axis of cells, as `settings` does."""

    def __init__(self, program: Program, plan: Plan, tables: list[jax.Array]) -> None:
        self.program, self.plan, self.guarded, self._tables = program, plan, plan.guarded, tables
        self._advance = program.advance if plan.guarded else program.advance_unguarded
        self._shared = shared_leaves(program, self._advance)

    def constants(self, row: jax.Array) -> Constants:
        return self.program.signature.unpack(row, self._tables)

    def enter(self, runs: Tracked) -> Tile:
        """One cell's tile, from its runs."""
        live = jnp.argmax(runs.status == RUNNING)
        pairs = zip(jax.tree.leaves(runs), self._shared, strict=True)
        shared = [leaf[live] if same else None for leaf, same in pairs]
        return Tile(jax.tree.map(self.plan.layout.pack, runs), shared)

    def whole(self, tile: Tile) -> Tracked:
        """Every leaf of one cell per run. A guarded kernel keeps them so, to freeze them."""
        return tile.runs if self.guarded else self.plan.layout.per_run(tile.merged())

    def stretch(self, settings: Any, tile: Tile, start: Any, end: Any, half: Any) -> Tile:
        """From step `start` to step `end`, watching the runs' motion after step `half`."""
        ahead, layout = self.plan.ahead, self.plan.layout
        keys = jax.tree.map(lambda x: x[0], tile.runs.run.key)

        def draw(key: jax.Array, first: jax.Array) -> Any:
            pairs = (first >> 1) + lax.iota(jnp.int32, ahead // 2)
            drawn = jax.vmap(self.program.draw, (None, 0))(key, pairs)
            return jax.tree.map(lambda x: x.reshape(ahead, *x.shape[2:]), drawn)

        def chunk(carry: tuple[Any, Any, Tile]) -> tuple[Any, Any, Tile]:
            step, watch_after, tile = carry
            first = step - lax.rem(step, np.int32(ahead))
            last = jnp.minimum(end, first + ahead)
            drawn = over_runs(draw, layout, keys, first)

            def steps(cell: tuple[jax.Array, Memo], tile: Tile) -> Tile:
                return self._steps(*cell, tile, drawn, step - first, last - first, watch_after)

            memos = self._schedules(settings, tile.shared, step - first)
            tile = self.each_cell(steps, (settings, memos), tile, in_place=True)
            if layout.on_cpu:  # once a stretch: if every coordinate has moved, none can be stuck
                due = (step <= jnp.maximum(start, half + 1)) & (half + 1 < last) & (last < end)
                settled = lax.cond(
                    due, all_moved, lambda _: False, jax.tree.leaves(tile.runs.motion)
                )
                watch_after = jnp.where(settled, end, watch_after)
            return last, watch_after, tile

        def unfinished(carry: tuple[Any, Any, Tile]) -> jax.Array:
            step, _, tile = carry
            return (step < end) & (not self.guarded or jnp.any(tile.runs.status.array == RUNNING))

        return lax.while_loop(unfinished, chunk, (start, half, tile))[2]

    def each_cell(
        self,
        function: Callable[[Any, Tile], Any],
        cells: Any,
        tile: Tile,
        in_place: bool = False,
    ) -> Any:
        """On the CPU the cells take turns, so that one cell's arrays stay in the cache."""

        def at(index: Any, tile: Tile = tile) -> Any:
            return function(*take((cells, tile), index))

        if self.plan.shape.cells == 1:
            return jax.tree.map(lambda x: x[None], at(0))
        if not self.plan.layout.on_cpu:
            return jax.vmap(function)(cells, tile)
        if not in_place:
            return lax.map(at, jnp.arange(self.plan.shape.cells))
        return lax.fori_loop(
            0, self.plan.shape.cells, lambda k, tile: put(tile, at(k, tile), k), tile
        )

    def _schedules(self, settings: jax.Array, shared: list[Any], start: jax.Array) -> Memo:
        """Each cell's costly scalars for a chunk. Most grids leave them the same in all cells."""
        if not self.plan.layout.on_cpu:  # there each turn of the loop over counters is a launch
            return {}
        cells = jax.vmap(lambda row: self.constants(row).settings)(settings), shared

        def of_cell(cell: Any) -> Memo:
            constants = Constants(cell[0], self._tables)
            return look_ahead(self._advance, constants, cell[1], start, self.plan.ahead)

        def of_first() -> Memo:
            count = self.plan.shape.cells
            return jax.tree.map(lambda x: lax.broadcast(x, (count,)), of_cell(take(cells, 0)))

        if self.plan.shape.cells == 1:
            return of_first()
        _, is_read = without_dead_code(trace(of_cell, take(cells, 0)))
        read = itertools.compress(jax.tree.leaves(cells), is_read)
        is_same = jnp.array([jnp.all(x == x[:1]) for x in read]).all()
        return lax.cond(is_same, of_first, lambda: lax.map(of_cell, cells))

    def _steps(
        self, row: Any, memo: Memo, tile: Tile, drawn: Any, start: Any, end: Any, half: Any
    ) -> Tile:
        """From one place of a chunk to another."""
        layout, unroll = self.plan.layout, self.plan.unroll

        def one(place: jax.Array, tile: Tile) -> Tile:
            noise = take(drawn, place, axis=0 if layout.runs_last else 1)
            return self._step(row, tile, noise, half, take(memo, place))

        def several(turn: jax.Array, tile: Tile) -> Tile:
            for offset in range(unroll):
                place = start + turn * unroll + offset
                tile = optax.tree.where(place < end, one(place, tile), tile)
            return tile

        def flat(tile: Tile) -> Tile:  # whatever the loop carries is stored, and so dense
            return map_values(lambda x: layout.flat(PerRun(x.array)) if is_per_run(x) else x, tile)

        def shaped(flat: Tile) -> Tile:
            return map_values(layout.unflat, flat, tile)

        if unroll > 1:
            return lax.fori_loop(np.int32(0), (end - start + unroll - 1) // unroll, several, tile)
        return shaped(lax.fori_loop(start, end, lambda k, x: flat(one(k, shaped(x))), flat(tile)))

    def _step(self, row: Any, tile: Tile, noise: Any, half: Any, memo: Memo) -> Tile:
        layout, before = self.plan.layout, tile.runs

        def only_shared(runs: Tracked) -> list[Any]:
            pairs = zip(leaves(runs), self._shared, strict=True)
            return [leaf if same else None for leaf, same in pairs]

        args = self.constants(row), tile.merged(), noise, half
        after = over_runs(self._advance, layout, *args, memo=memo)
        shared, after = only_shared(after), layout.per_run(after)
        if self.guarded:
            return Tile(over_runs(_freeze, layout, before, after), shared)
        # What the loop does not carry, XLA does not compute: the status, and copies of the shared.
        carried = Tile(after, only_shared(before)).merged()
        return Tile(carried._replace(status=before.status), shared)


def _freeze(before: Tracked, after: Tracked) -> Tracked:
    frozen = optax.tree.where(before.status == RUNNING, after, before)
    # Nothing reads these of a run that has ended.
    return frozen._replace(run=frozen.run._replace(key=before.run.key, lost=after.run.lost))


def take(tree: Any, index: Any, axis: int = 0) -> Any:
    def one(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, index, axis, False, allow_negative_indices=False)

    return jax.tree.map(one, tree)


def put(tree: Any, rows: Any, index: Any) -> Any:
    def one(x: jax.Array, row: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)

    return jax.tree.map(one, tree, rows)
