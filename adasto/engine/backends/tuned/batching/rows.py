"""Rows of a constant table, such as a mini-batch, and their products with a vector."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adasto.arguments import is_key
from adasto.arrays import aligned_zeros
from adasto.engine.backends.tuned.batching import sums
from adasto.engine.backends.tuned.batching.layout import Layout, PerRun, stored
from adasto.engine.backends.tuned.tuning import PIECE, SPAN


class Rows(NamedTuple):
    """Where an array came from, so that a product can read the table and not the copy."""

    table: jax.Array
    """From `padded`."""
    places: jax.Array
    """Over (row of the batch, run)."""
    length: int


def padded_type(table: Any) -> jax.ShapeDtypeStruct | None:
    """The type of `padded(table)`, or None if it has no rows that are worth fetching whole."""
    length = math.prod(table.shape[1:])
    if length < PIECE or not table.size or is_key(table):
        return None
    span = PIECE if length == PIECE else SPAN
    return jax.ShapeDtypeStruct((table.shape[0], math.ceil(length / span), span), table.dtype)


def padded(table: Any) -> np.ndarray:
    """A table over (row, span, number), with zeros after each row's last number."""
    like: Any = padded_type(table)
    flat = np.asarray(table).reshape(len(table), -1)
    if flat.size == like.size:
        return flat.reshape(like.shape)
    wide = aligned_zeros(like.shape, like.dtype)
    wide.reshape(len(table), -1)[:, : flat.shape[1]] = flat
    return wide


def fetch(table: Any, index: Any, params: dict[str, Any], layout: Layout) -> PerRun | None:
    """A `gather` of whole rows of a table; None for any other."""
    if (spans := layout.padded.get(id(table))) is None:
        return None
    batch, numbers = layout.single(index).shape[:-1], params["dimension_numbers"]
    whole_rows = (
        numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and numbers.offset_dims == tuple(range(len(batch), len(batch) + table.ndim - 1))
        and tuple(params["slice_sizes"]) == (1, *table.shape[1:])
        and params["mode"] in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    )
    if not whole_rows:
        return None
    length, width = math.prod(table.shape[1:]), layout.width
    pieces = spans.reshape(len(table), -1, PIECE)
    by_run = layout.unpack(index).reshape(width, -1)
    last = min(len(table) - 1, jnp.iinfo(by_run.dtype).max)
    by_run = jnp.clip(by_run, 0, last).astype(jnp.int32)
    rows = Rows(spans, by_run.T, length) if spans.shape[2] == SPAN else None
    if not layout.runs_last:
        x = lax.optimization_barrier(_take(pieces, by_run)).reshape(*by_run.shape, -1)
        return PerRun(x[..., :length].reshape(width, *batch, *table.shape[1:]), False, rows)
    # Fetching number by number is the slowest way to turn rows into lanes.
    x = _take(pieces, by_run.T)[:, :, : math.ceil(length / PIECE)]  # row, run, piece, k
    x = jnp.swapaxes(lax.optimization_barrier(x), 1, 2)  # row, piece, run, k
    x = jnp.swapaxes(lax.optimization_barrier(x), 2, 3)  # row, piece, k, run
    x = lax.optimization_barrier(x.reshape(len(x), -1, width))
    return PerRun(x[:, :length].reshape(*batch, *table.shape[1:], width), False, rows)


def product(inputs: list[Any], dimensions: Any, output: Any, layout: Layout) -> PerRun | None:
    """A `dot_general` of fetched rows and a vector, on either side; None for any other."""
    contracted, batch = dimensions
    for side, value in enumerate(inputs):
        if not (rows := getattr(value, "rows", None)) or batch[0]:
            continue
        own, other = layout.single(value), layout.single(inputs[1 - side])
        count = len(rows.places)
        if (
            own.shape[-1] != rows.length
            or not own.dtype == other.dtype == output.dtype
            or (layout.runs_last and count < 3)  # fewer rows are turned faster than two vectors
        ):
            continue
        vector = layout.spread(inputs[1 - side])
        vector = vector.reshape((-1, layout.width) if layout.runs_last else (layout.width, -1))
        if tuple(contracted[side]) == (own.ndim - 1,) and other.size == rows.length:
            array = _each_row_times(rows, vector, layout)
        elif (
            own.ndim - 1 not in contracted[side]
            and other.size == count == math.prod(own.shape[axis] for axis in contracted[side])
            and all(sorted(axes) == list(axes) for axes in contracted)
        ):
            array = _weighted_sum(rows, vector, layout)
        else:
            continue
        return PerRun(array.reshape(layout.shape(output.shape)))
    return None


def _each_row_times(rows: Rows, vector: jax.Array, layout: Layout) -> jax.Array:
    spans = rows.table.shape[1]
    # Joined to zeros that XLA can see, it would be padded number by number.
    zeros = stored(jnp.zeros(layout.shape((spans * SPAN - rows.length,)), vector.dtype))
    vector = jnp.concatenate([stored(vector), zeros], axis=layout.axis + 1)
    # Only a transposition that stands alone is compiled to vector shuffles.
    vector = stored(layout.unpack(PerRun(stored(vector)))).reshape(layout.width, spans, SPAN)
    first_spans = rows.places[None] * spans

    def terms(start: int, stop: int) -> jax.Array:
        places = first_spans + jnp.arange(start, stop, dtype=first_spans.dtype)[:, None, None]
        return _take(rows.table.reshape(-1, SPAN), places) * vector.swapaxes(0, 1)[start:stop, None]

    return layout.pack(stored(sums.fold(lax.add, terms, spans).sum(axis=-1)).T).array


def _weighted_sum(rows: Rows, weights: jax.Array, layout: Layout) -> jax.Array:
    table, weights = rows.table.reshape(len(rows.table), -1), layout.unpack(PerRun(stored(weights)))

    def terms(start: int, stop: int) -> jax.Array:
        return _take(table, rows.places[start:stop]) * weights.T[start:stop, :, None]

    total = stored(layout.pack(stored(sums.fold(lax.add, terms, len(rows.places)))).array)
    return lax.slice_in_dim(total, 0, rows.length, axis=layout.axis + 1)


def _take(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(table, index, axis=0, mode="clip")
