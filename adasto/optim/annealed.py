"""The paper's recursion with settings that train."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adasto.arguments import Setting, value_at
from adasto.optim import recursion, settings
from adasto.optim.schedules import power_law

_BETA, _R = 0.65, 0.4
"""Covered by Theorems 1 and 3. With 0.6 and 0.5 it stalls short of Rosenbrock's minimum."""
_FIRST_DECAY = 0.1
"""γ·q at the first step."""
_EPS = 0.01
"""ε over the gradient's scale."""


class AnnealedState(NamedTuple):
    """State of `annealed`."""

    moments: recursion.AdaptiveState
    scale: jax.Array
    """The mean square of the first gradient that was not zero, and 0 until then."""


def annealed(
    learning_rate: Setting = 0.01, *, offset: Any = 100
) -> optax.GradientTransformationExtraArgs:
    """The ready-made optimizer: `adaptive` with β = 0.65 and r = 0.4, at any gradient scale.

        k = 1 + count / offset    γ = learning_rate·k^−0.65    γq = 0.1·k^−0.65    p = q·k^−0.4

    The first non-zero gradient, of mean square m, sets w₀ = m and ε = m / 100. In a departure
    from the paper, g / sqrt(w + ε) is clipped to ±1 / sqrt(γp), which no unlagged update could
    exceed. So no coordinate moves by more than 3.2 times `learning_rate`.
    """
    settings.require_non_negative(learning_rate=learning_rate)
    fall, fading = power_law(1.0, _BETA, offset=offset), power_law(1.0, _R, offset=offset)

    def init(params: Any) -> AnnealedState:
        moments = recursion.init_state(params, 0.0)
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(moments.w))
        return AnnealedState(moments, jnp.zeros((), dtype))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        moments, waiting = state.moments, state.scale == 0
        scale = jax.lax.cond(waiting, _mean_square, _as_it_is, updates, state.scale)
        w = jax.tree.map(lambda w: jnp.where(waiting, scale.astype(w.dtype), w), moments.w)
        count = moments.count
        decay = _FIRST_DECAY * fall(count)
        step = -value_at(learning_rate, count) * fall(count)
        # `abs` keeps LLVM from fusing this product into w + ε for some runs of a tile only.
        rates = recursion.Rates(step, decay * fading(count), decay, jnp.abs(_EPS * scale))
        updates, moments = recursion.advance(updates, moments._replace(w=w), rates, clip=True)
        return updates, AnnealedState(moments, scale)

    return optax.GradientTransformationExtraArgs(init, update)


def _mean_square(grads: Any, scale: jax.Array) -> jax.Array:
    leaves = jax.tree.leaves(grads)
    sums = (jnp.sum(jnp.abs(leaf).astype(scale.dtype) ** 2) for leaf in leaves)
    return sum(sums, start=scale) / float(max(1, sum(leaf.size for leaf in leaves)))


def _as_it_is(grads: Any, scale: jax.Array) -> jax.Array:
    return scale
