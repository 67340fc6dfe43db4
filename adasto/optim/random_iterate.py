"""The randomly stopped iterate of Theorem 2."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adasto.arguments import is_key
from adasto.pytrees import only_node


class RandomIterateState(NamedTuple):
    """After N updates, `tau` is uniform on 1…N and `params` is θ_τ."""

    seen: jax.Array
    tau: jax.Array
    params: Any
    key: jax.Array


def random_iterate(key: Any = 0) -> optax.GradientTransformationExtraArgs:
    """Keep θ_τ, with τ uniform over the steps so far, in one copy of the parameters.

    Put it last in a chain: it leaves the updates as they are, and reads the point that they lead
    to. `key` is a seed or a JAX key. Step n replaces the kept point with probability 1/n.
    """

    def init(params: Any) -> RandomIterateState:
        is_seed = jnp.ndim(key) == 0 and not is_key(key)
        # Plain words, which any checkpoint format can hold.
        words = jax.random.bits(jax.random.key(key) if is_seed else key, (2,), jnp.uint32)
        zero = jnp.zeros((), jnp.int32)
        kept = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), params)
        return RandomIterateState(zero, zero.copy(), kept, words)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if params is None:
            raise ValueError("random_iterate needs the params: call update(grads, state, params).")
        seen = optax.safe_increment(state.seen)
        draw = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), seen)
        # A float32 uniform cannot resolve 1/n late in a run, and randint favours small values.
        low, high = jax.random.bits(draw, (2,), jnp.uint32).astype(jnp.float32)
        replace = (high + low * 2.0**-32) * jnp.asarray(seen, jnp.float32) <= 2.0**32
        moved = optax.tree.cast_like(optax.apply_updates(params, updates), state.params)
        tau, kept = optax.tree.where(replace, (seen, moved), (state.tau, state.params))
        return updates, RandomIterateState(jnp.asarray(seen), tau, kept, state.key)

    return optax.GradientTransformationExtraArgs(init, update)


def random_iterate_params(opt_state: Any) -> Any:
    """θ_τ, from the state of an optimizer that contains one `random_iterate`."""
    return only_node(opt_state, RandomIterateState, "adasto.random_iterate()").params
