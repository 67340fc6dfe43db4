"""One tile of runs, in one or more cells, and what the loops of every device do with it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from adasto.engine.backends.tuned.batching.interpreter import Memo, over_runs
from adasto.engine.backends.tuned.batching.layout import PerRun, is_per_run, leaves
from adasto.engine.backends.tuned.plan import Plan
from adasto.engine.step.tracked import RUNNING, Tracked
from adasto.engine.tracing.program import Program
from adasto.jaxprs.lifting import Constants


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

    def keys(self) -> PerRun:
        """Of a tile with cells. A run's key is the same in each, or 0 where it has not started."""
        return jax.tree.map(lambda x: x.max(axis=0), self.runs.run.key)


class TileSteps:
    """Pure functions of tiles whose arrays lead with an axis of cells, as `settings` does.

    `shared` says, per leaf of `Tracked`, whether a tile keeps it as a scalar.
    """

    def __init__(
        self, program: Program, plan: Plan, tables: list[jax.Array], shared: Sequence[bool]
    ) -> None:
        self.program, self.plan, self.guarded, self.tables = program, plan, plan.guarded, tables
        self.advance, self._shared = program.advance_if(plan.guarded), shared

    def constants(self, row: jax.Array) -> Constants:
        return self.program.signature.unpack(row, self.tables)

    def enter(self, runs: Tracked) -> Tile:
        """One cell's tile, from its runs."""
        live = jnp.argmax(runs.status == RUNNING)
        pairs = zip(jax.tree.leaves(runs), self._shared, strict=True)
        shared = [leaf[live] if same else None for leaf, same in pairs]
        return Tile(jax.tree.map(self.plan.layout.pack, runs), shared)

    def whole(self, tile: Tile) -> Tracked:
        """Every leaf of one cell per run. A guarded kernel keeps them so, to freeze them."""
        return tile.runs if self.guarded else self.plan.layout.per_run(tile.merged())

    def any_running(self, tile: Tile) -> Any:
        return not self.guarded or jnp.any(tile.runs.status.array == RUNNING)

    def draw(self, keys: PerRun, first: jax.Array) -> Any:
        """The random numbers of the chunk that begins at step `first`."""
        ahead = self.plan.ahead

        def draw(key: jax.Array, first: jax.Array) -> Any:
            pairs = (first >> 1) + lax.iota(jnp.int32, ahead // 2)
            drawn = jax.vmap(self.program.draw, (None, 0))(key, pairs)
            return jax.tree.map(lambda x: x.reshape(ahead, *x.shape[2:]), drawn)

        return over_runs(draw, self.plan.layout, keys, first)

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

    def step(self, row: Any, tile: Tile, noise: Any, half: Any, memo: Memo | None = None) -> Tile:
        """One cell's tile after one more step."""
        layout, before = self.plan.layout, tile.runs

        def only_shared(runs: Tracked) -> list[Any]:
            pairs = zip(leaves(runs), self._shared, strict=True)
            return [leaf if same else None for leaf, same in pairs]

        args = self.constants(row), tile.merged(), noise, half
        after = over_runs(self.advance, layout, *args, memo=memo)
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
