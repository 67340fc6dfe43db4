"""A tile from one step to another. Only the outer loop has a length that the host must read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adasto.engine.backends.tuned.accelerator.fused import FusedStep
from adasto.engine.backends.tuned.tile import Tile, TileSteps, take


def stretch(steps: TileSteps, settings: Any, tile: Tile, start: Any, end: Any, half: Any) -> Tile:
    """Chunks are always gone through whole, and their steps outside the stretch change nothing.

    A step so has the same place in its chunk wherever the runs paused, and rounds the same way.
    """
    plan, keys = steps.plan, tile.keys()

    def chunk(first: jax.Array, tile: Tile) -> Tile:
        drawn = steps.draw(keys, first)
        if not plan.fused:  # or each step would draw its own
            drawn = lax.optimization_barrier(drawn)
        # The counters stand at `entry`, and all of these lie from 0 to the chunk's length.
        entry, leave = (jnp.clip(x - first, 0, plan.ahead) for x in (start, end))

        def of_cell(row: jax.Array, tile: Tile) -> Tile:
            if plan.fused:
                return _in_one_kernel(steps, plan.fused, row, tile, drawn, entry, leave, half)
            return _step_by_step(steps, row, tile, drawn, entry, leave, half)

        return steps.each_cell(of_cell, settings, tile)

    def turn(carry: tuple[jax.Array, Tile]) -> tuple[jax.Array, Tile]:
        def one(carry: tuple[jax.Array, Tile], _: None) -> tuple[Any, None]:
            return (carry[0] + plan.ahead, chunk(*carry)), None

        return lax.scan(one, carry, length=plan.chunks)[0]

    def unfinished(carry: tuple[jax.Array, Tile]) -> jax.Array:
        return (jnp.maximum(start, carry[0]) < end) & steps.any_running(carry[1])

    return lax.while_loop(unfinished, turn, (start - lax.rem(start, np.int32(plan.ahead)), tile))[1]


def _in_one_kernel(
    steps: TileSteps,
    fused: FusedStep,
    row: jax.Array,
    tile: Tile,
    drawn: Any,
    entry: jax.Array,
    leave: jax.Array,
    half: jax.Array,
) -> Tile:
    plan, place = steps.plan, lax.iota(jnp.int32, steps.plan.ahead)
    at_first = jax.tree.map(lambda count: count - entry, tile.shared)
    is_due = (entry <= place) & (place < leave)
    runs = fused.chunk(
        plan.layout, plan.unroll, steps.constants(row), tile.runs, at_first, drawn, is_due, half
    )
    return Tile(runs, jax.tree.map(lambda count: count + leave, at_first))


def _step_by_step(
    steps: TileSteps,
    row: jax.Array,
    tile: Tile,
    drawn: Any,
    entry: jax.Array,
    leave: jax.Array,
    half: jax.Array,
) -> Tile:
    plan = steps.plan

    def one(tile: Tile, place: jax.Array) -> tuple[Tile, None]:
        noise = take(drawn, place, axis=0 if plan.layout.runs_last else 1)
        after = steps.step(row, tile, noise, half)
        return optax.tree.where((entry <= place) & (place < leave), after, tile), None

    return lax.scan(one, tile, lax.iota(jnp.int32, plan.ahead), unroll=plan.unroll)[0]
