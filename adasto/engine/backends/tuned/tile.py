"""The innermost loops: one tile of runs, in one or more cells, from one step to another."""

import dataclasses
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
from adasto.engine.step.tracked import RUNNING, Tracked, all_moved
from adasto.engine.tracing.program import Program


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


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """Pure functions of tiles whose arrays lead with an axis of cells."""

    program: Program
    plan: Plan
    guarded: bool
    """Whether to freeze each run at the step where it ends."""

    def stretch(self, cells: Any, tile: Tile, start: Any, end: Any, half: Any) -> Tile:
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

            def steps(cell: Any, tile: Tile) -> Tile:
                return self._steps(cell, tile, drawn, step - first, last - first, watch_after)

            tile = self.each_cell(steps, cells, tile, in_place=True)
            if layout.on_cpu:  # once a stretch: if every coordinate has moved, none can be stuck
                due = (step <= jnp.maximum(start, half + 1)) & (half + 1 < last) & (last < end)
                settled = lax.cond(due, all_moved, lambda _: False, tile.runs.motion)
                watch_after = jnp.where(settled, end, watch_after)
            return last, watch_after, tile

        def unfinished(carry: tuple[Any, Any, Tile]) -> jax.Array:
            step, _, tile = carry
            return (step < end) & (not self.guarded or jnp.any(tile.runs.status.array == RUNNING))

        return lax.while_loop(unfinished, chunk, (start, half, tile))[2]

    def each_cell(
        self, function: Callable[[Any, Tile], Any], cells: Any, tile: Tile, in_place: bool = False
    ) -> Any:
        """On the CPU the cells take turns, so that one cell's arrays stay in the cache."""

        def at(index: Any, tile: Tile = tile) -> Any:
            return function(*take((cells, tile), index))

        if self.plan.cells == 1:
            return jax.tree.map(lambda x: x[None], at(0))
        if not self.plan.layout.on_cpu:
            return jax.vmap(function)(cells, tile)
        if not in_place:
            return lax.map(at, jnp.arange(self.plan.cells))
        return lax.fori_loop(0, self.plan.cells, lambda k, tile: put(tile, at(k, tile), k), tile)

    def _steps(self, cell: Any, tile: Tile, drawn: Any, start: Any, end: Any, half: Any) -> Tile:
        """From one place of a chunk to another."""
        layout, unroll, memo = self.plan.layout, self.plan.unroll, {}
        if layout.on_cpu:  # on an accelerator each turn of the clock's loop would be a launch
            memo = look_ahead(self.program, cell, tile.shared, start, self.plan.ahead)

        def one(place: jax.Array, tile: Tile) -> Tile:
            noise = take(drawn, place, axis=0 if layout.runs_last else 1)
            return self._step(cell, tile, noise, half, take(memo, place))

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

    def _step(self, cell: Any, tile: Tile, noise: Any, half: Any, memo: Memo) -> Tile:
        layout, before = self.plan.layout, tile.runs

        def only_shared(runs: Tracked) -> list[Any]:
            pairs = zip(leaves(runs), self.program.shared, strict=True)
            return [leaf if same else None for leaf, same in pairs]

        after = over_runs(self.program.advance, layout, cell, tile.merged(), noise, half, memo=memo)
        shared, after = only_shared(after), layout.per_run(after)
        if self.guarded:
            return Tile(over_runs(_freeze, layout, before, after), shared)
        # What the loop does not carry, XLA does not compute: the status, and copies of the shared.
        carried = Tile(after, only_shared(before)).merged()
        return Tile(carried._replace(status=before.status), shared)


def _freeze(before: Tracked, after: Tracked) -> Tracked:
    frozen = optax.tree.where(before.status == RUNNING, after, before)
    # Nothing reads these of a run that has ended.
    run = frozen.run._replace(key=before.run.key, lost=after.run.lost)
    return frozen._replace(run=run, motion=after.motion)


def take(tree: Any, index: Any, axis: int = 0) -> Any:
    def one(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, index, axis, False, allow_negative_indices=False)

    return jax.tree.map(one, tree)


def put(tree: Any, rows: Any, index: Any) -> Any:
    def one(x: jax.Array, row: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)

    return jax.tree.map(one, tree, rows)
