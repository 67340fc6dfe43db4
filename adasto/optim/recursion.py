"""The one recursion under every optimizer of this package."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from adasto.arguments import value_at


class AdaptiveState(NamedTuple):
    """State of the adaptive optimizers."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    w: Any
    """The running mean of squared gradients, in float32 or wider."""
    lost: Any
    """What rounding has dropped from `w`, in half its width."""


class Rates(NamedTuple):
    """The scalars of one update: w' = w + gain·|g|² − decay·w and u = step·g / sqrt(w + eps)."""

    step: Any
    gain: Any
    decay: Any
    eps: Any


def init_state(params: Any, w0: Any) -> AdaptiveState:
    def start(leaf: Any) -> jax.Array:
        dtype = jnp.finfo(jnp.promote_types(jnp.result_type(leaf), jnp.float32)).dtype
        return jnp.full_like(jnp.real(leaf), value_at(w0, 0), dtype)

    w = jax.tree.map(start, params)
    lost = jax.tree.map(
        lambda x: jnp.zeros_like(x, "bfloat16" if x.itemsize == 4 else "float32"), w
    )
    return AdaptiveState(jnp.zeros((), jnp.int32), w, lost)


def advance(
    grads: Any, state: AdaptiveState, rates: Rates, *, lagged: bool = True, clip: bool = False
) -> tuple[Any, AdaptiveState]:
    """One update. `clip` bounds |g| / sqrt(w + eps) by 1 / sqrt(gain), as no lag would."""

    def one(grad: Any, w: jax.Array, lost: jax.Array) -> tuple[Any, ...]:
        if grad is None:
            return None, w, lost
        step, gain, decay, eps = (jnp.asarray(rate).astype(w.dtype) for rate in rates)
        dtype = jnp.result_type(grad)
        g = jnp.asarray(grad, jnp.promote_types(dtype, w.dtype))
        fresh = gain * jnp.real(g * jnp.conj(g))
        new, lost = _accumulate(w, lost, fresh, decay)
        square = (w if lagged else new) + eps
        if clip:
            square = jnp.maximum(square, fresh)
        if clip or not lagged:  # a zero here means that the gradient is zero too
            square = jnp.maximum(square, jnp.finfo(w.dtype).tiny)
        update = step * g * lax.rsqrt(square)
        kept = dtype if jnp.issubdtype(dtype, jnp.inexact) else w.dtype
        return update.astype(kept), new, lost

    leaves, structure = jax.tree.flatten(grads, is_leaf=lambda leaf: leaf is None)
    rows = list(map(one, leaves, *map(structure.flatten_up_to, (state.w, state.lost)), strict=True))
    updates, w, lost = (structure.unflatten(row[k] for row in rows) for k in range(3))
    return updates, AdaptiveState(optax.safe_increment(state.count), w, lost)


def _accumulate(
    w: jax.Array, lost: jax.Array, fresh: jax.Array, decay: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """w + fresh − decay·w, compensated: late increments are smaller than the last bit of w.

    Kahan's form needs the old w beside the new, which costs a copy of every parameter. Here the
    remainder is read off the new w alone, so both arrays are updated in place.
    """

    def split(w: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The increment as a whole number of last bits of w, and the rest."""
        owed = fresh - decay * w + lost.astype(w.dtype)
        # A TPU cannot read the bits of a float64.
        exponent = lax.bitcast_convert_type(w.astype(jnp.float32), jnp.uint32) >> 23 << 23
        # 1.5 times the power of two below w: it rounds as w does, but breaks ties one way.
        pivot = lax.bitcast_convert_type(exponent | (1 << 22), jnp.float32).astype(w.dtype)
        whole = (pivot + owed) - pivot
        if w.dtype == jnp.float64:  # out of float32's range, `lost` cannot hold the rest either
            whole = jnp.where((w > 1e-30) & (w < 1e38), whole, owed)
        return whole, owed - whole

    # A fast decay needs no compensation, and its cancellation could take w below 0.
    new = jnp.where(decay > 0.01, (1 - decay) * w + fresh, w + split(w)[0])
    new = lax.optimization_barrier(new)
    return new, split(new)[1].astype(lost.dtype)


def transformation(
    rates: Callable[[jax.Array], Rates], w0: Any, *, lagged: bool = True, clip: bool = False
) -> optax.GradientTransformationExtraArgs:
    """The optimizer whose rates are a function of `count`."""

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        return advance(updates, state, rates(state.count), lagged=lagged, clip=clip)

    return optax.GradientTransformationExtraArgs(lambda params: init_state(params, w0), update)
