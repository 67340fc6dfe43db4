"""A growing mini-batch for ordinary training loops, by accumulating gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adasto.arguments import Setting, value_at
from adasto.optim import settings


def growing_batch(optimizer: Any, calls: Setting) -> optax.GradientTransformationExtraArgs:
    """Give `optimizer` the mean gradient of `calls(count)` calls, and zero updates in between.

    `count` is the number of real updates so far, and the schedule's value is rounded to a whole
    number of at least 1. `power_law(1, -2 * s)` makes the batch grow as n^(2s). The state is that
    of `optax.MultiSteps`, accumulated in the widest precision of the parameters.
    """
    settings.require_non_negative(calls=calls)
    inner = optax.with_extra_args_support(optimizer)

    def rounded(count: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(value_at(calls, count)), 1, 2**30).astype(jnp.int32)

    def inner_update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        updates, state = inner.update(_joined(updates), state, _joined(params), **extra_args)
        return _split(updates), state

    def accumulator(tree: Any) -> optax.MultiSteps:
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(tree))
        on_parts = optax.GradientTransformationExtraArgs(
            lambda params: inner.init(_joined(params)), inner_update
        )
        return optax.MultiSteps(on_parts, rounded, accumulator_dtype=dtype)  # pyright: ignore

    def init(params: Any) -> Any:
        return accumulator(parts := _split(params)).init(parts)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        steps = accumulator(state.acc_grads)
        updates, state = steps.update(_split(updates), state, _split(params), **extra_args)
        return _joined(updates), state

    return optax.GradientTransformationExtraArgs(init, update)


class _Parts(NamedTuple):
    """A complex leaf as two real ones: `MultiSteps` has one dtype for all of its sums."""

    real: jax.Array
    imag: jax.Array


def _split(tree: Any) -> Any:
    return jax.tree.map(lambda x: _Parts(x.real, x.imag) if jnp.iscomplexobj(x) else x, tree)


def _joined(tree: Any) -> Any:
    def is_parts(node: Any) -> bool:
        return isinstance(node, _Parts)

    return jax.tree.map(lambda x: jax.lax.complex(*x) if is_parts(x) else x, tree, is_leaf=is_parts)
