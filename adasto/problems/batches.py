"""Gradients of mini-batches, of a fixed size or of one that follows a schedule."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from adasto.arguments import is_traced, value_at, whole_number
from adasto.problems.examples import DataSet, Sampler
from adasto.problems.inputs import count_rows, working_dtype
from adasto.problems.oracle import Observation, call_loss, fixed_key
from adasto.pytrees import is_finite
from adasto.random.streams import MAX_INDEX, Purpose, jax_key

_GROUP = 8
"""A scheduled batch is summed this many examples at a time."""
_EVALUATION_ROWS = 2048
"""The true objective reads this many rows at a time, so its memory does not grow with the data."""


def checked_batch_size(batch_size: Any) -> Any:
    """An int, or a function from `count` to the schedule's value rounded to an int32 ≥ 1."""
    if not (callable(batch_size) or is_traced(batch_size)):
        return whole_number("batch_size", batch_size, most=MAX_INDEX)

    def rounded(count: Any) -> jax.Array:
        size = jnp.asarray(value_at(batch_size, count))
        if size.shape != ():
            raise ValueError(f"The batch_size schedule must return a scalar, not {size.shape}.")
        # Past the limit or NaN becomes MAX_INDEX + 1, which the engine refuses before it starts.
        size = jnp.maximum(jnp.round(size), 1)
        return jnp.where(size <= MAX_INDEX, size.astype(jnp.int32), MAX_INDEX + 1)

    return rounded


@dataclasses.dataclass(frozen=True, eq=False)
class MiniBatches:
    """The oracle whose noise is that of sampling examples."""

    examples: DataSet | Sampler
    batch_size: Any

    def objective(self, loss: Callable[..., Any], params: Any) -> jax.Array:
        return self._mean_over(self.examples.everything(working_dtype(params)), loss, params)

    def seems_finite(self, loss: Callable[..., Any], params: Any) -> jax.Array:
        data = self.examples.everything(working_dtype(params))
        every = math.ceil(count_rows(data) / _EVALUATION_ROWS)
        some = jax.tree.map(lambda leaf: leaf[::every], data)
        finite = jnp.isfinite(self._mean_over(some, loss, params))
        if every == 1:
            return finite

        def confirm(carry: tuple[Any, Any]) -> tuple[Any, Any]:
            tied, _ = lax.optimization_barrier((params, carry))  # or XLA lifts it out of the loop
            return True, jnp.isfinite(self.objective(loss, tied))

        # Some rows can clear a run, but only all can condemn it. Under vmap a `cond` would always
        # take both branches, and a loop turns only if some run needs it.
        settled = finite | ~is_finite(params)
        return lax.while_loop(lambda carry: ~carry[0], confirm, (settled, finite))[1]

    def _mean_over(self, data: Any, loss: Callable[..., Any], params: Any) -> jax.Array:
        rows = count_rows(data)

        def mean(batch: Any) -> jax.Array:
            return call_loss(loss, params, batch, key=fixed_key)

        if rows <= _EVALUATION_ROWS:
            return mean(data)

        def piece(first: Any, size: int) -> jax.Array:
            batch = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), data)
            return mean(batch) * (size / rows)

        whole, rest = divmod(rows, _EVALUATION_ROWS)
        one = jax.checkpoint(lambda k: piece(k * _EVALUATION_ROWS, _EVALUATION_ROWS))
        total = lax.map(one, jnp.arange(whole)).sum()
        return total + piece(rows - rest, rest) if rest else total

    def draw(self, key: jax.Array, pair: Any, params: Any) -> Any:
        if callable(self.batch_size):
            return None
        return self.examples.tickets(key, pair, lax.iota(jnp.int32, self.batch_size))

    def observe(
        self, loss: Callable[..., Any], params: Any, key: jax.Array, count: Any, drawn: Any
    ) -> Observation:
        if callable(self.batch_size):
            return self._observe_scheduled(loss, params, key, count)
        index = lax.iota(jnp.int32, self.batch_size)
        batch = self.examples.fetch(drawn, key, count, index, working_dtype(params))

        def value_fn(point: Any) -> jax.Array:
            return call_loss(loss, point, batch, key=lambda: jax_key(key, Purpose.LOSS, count))

        return Observation(*jax.value_and_grad(value_fn)(params), value_fn)

    def _observe_scheduled(
        self, loss: Callable[..., Any], params: Any, key: jax.Array, count: Any
    ) -> Observation:
        """One compiled loop serves every size, and its cost follows the examples drawn."""
        size, dtype = self.batch_size(count), working_dtype(params)

        def group_total(point: Any, group: jax.Array) -> jax.Array:
            # Places past the end repeat the last example, so they add no NaN of their own.
            places = group * _GROUP + lax.iota(jnp.int32, _GROUP)
            index = jnp.minimum(places, size - 1)
            both = self.examples.tickets(key, count // 2, index)
            tickets: Any = jax.tree.map(lambda pair: pair[count % 2], both)
            batch = self.examples.fetch(tickets, key, count, index, dtype)

            def one(example: Any, place: jax.Array) -> jax.Array:
                single = jax.tree.map(lambda leaf: leaf[None], example)
                return call_loss(
                    loss, point, single, key=lambda: jax_key(key, Purpose.LOSS, count, place)
                )

            return jnp.sum(jax.vmap(one)(batch, index) * (places < size), dtype=dtype)

        def value_and_grad(point: Any) -> tuple[jax.Array, Any]:
            def add(group: jax.Array, total: Any) -> Any:
                return optax.tree.add(total, jax.value_and_grad(group_total)(point, group))

            zero = optax.tree.zeros_like((0.0, point), dtype)
            total = lax.fori_loop(0, (size + _GROUP - 1) // _GROUP, add, zero)
            value, grad = jax.tree.map(lambda leaf: leaf / size, total)
            return value, optax.tree.cast_like(grad, point)

        # A loop of unknown length has no reverse-mode derivative, which line searches need.
        @jax.custom_jvp
        def value_fn(point: Any) -> jax.Array:
            return value_and_grad(point)[0]

        @value_fn.defjvp
        def _(primals: tuple[Any], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
            value, grad = value_and_grad(*primals)
            return value, jnp.asarray(optax.tree.vdot(grad, *tangents), dtype)

        return Observation(*value_and_grad(params), lambda point: value_fn(point))
