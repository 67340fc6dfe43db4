"""A loss over a whole data set, in memory that does not grow with the data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adasto.problems.examples import take_rows
from adasto.problems.inputs import count_rows, working_dtype
from adasto.problems.loss import Loss

ROWS_AT_ONCE = 2048


def mean_over_rows(loss: Loss, params: Any, data: Any, key: Callable[[], jax.Array]) -> jax.Array:
    """For a loss that is a mean over examples, so that any rows may go together."""
    rows = count_rows(data)
    if rows <= ROWS_AT_ONCE:
        return loss(params, data, key=key)

    def piece(first: Any, size: int) -> jax.Array:
        batch = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), data)
        return loss(params, batch, key=lambda: jax.random.fold_in(key(), first)) * (size / rows)

    whole, rest = divmod(rows, ROWS_AT_ONCE)
    one = jax.checkpoint(lambda k: piece(k * ROWS_AT_ONCE, ROWS_AT_ONCE))
    total = lax.map(one, jnp.arange(whole)).sum()
    return total + piece(rows - rest, rest) if rest else total


def mean_over_batches(
    loss: Loss, params: Any, data: Any, rows: np.ndarray, key: Callable[[], jax.Array]
) -> jax.Array:
    """`rows` holds the row numbers of one batch in each of its rows."""
    count, size = rows.shape

    def share(batch: Any, number: jax.Array) -> jax.Array:
        value = loss(params, take_rows(data, batch), key=lambda: jax.random.fold_in(key(), number))
        return value.astype(working_dtype(params)) / count

    numbers = lax.iota(jnp.int32, count)
    if rows.size <= 2 * ROWS_AT_ONCE:
        return jax.vmap(share)(rows, numbers).sum()
    one = jax.checkpoint(lambda each: share(*each))
    return lax.map(one, (rows, numbers), batch_size=max(1, ROWS_AT_ONCE // size)).sum()
