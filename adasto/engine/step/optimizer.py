"""One calling convention for every optax optimizer, including those that bend the rules."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from adasto.arguments import is_key
from adasto.problems.oracle import Observation
from adasto.pytrees import nodes
from adasto.random.streams import Purpose, jax_key


class Optimizer:
    """Wraps an optax optimizer for given parameter shapes.

    The *iterate* is what updates are added to: the parameters, or under `optax.lookahead` their
    fast and slow copies. The state it hands out holds plain arrays whose types never change.
    """

    def __init__(self, optimizer: Any, params: Any) -> None:
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            hint = " Call it first, as in optax.adam(1e-3)." if callable(optimizer) else ""
            raise TypeError(f"optimizer must be an optax optimizer, not {optimizer!r}.{hint}")
        self._optimizer = optimizer
        self._lookahead = _wants_two_copies(optimizer, params)
        self._first_state = jax.eval_shape(
            lambda p: _with_threefry_keys(optimizer.init(self.iterate(p))), params
        )
        update, (_, state) = jax.make_jaxpr(self._probe, return_shape=True)(
            params, self._first_state
        )
        if jax.tree.structure(state) != jax.tree.structure(self._first_state):
            raise TypeError(
                "The optimizer's update returns a state of another structure than init."
            )
        self._types = jax.eval_shape(_key_data, state)
        self._has_raw_keys = any(map(_is_raw_key, jax.tree.leaves(state))) and (
            "random_wrap" in str(update)
        )

    def iterate(self, params: Any) -> Any:
        return optax.LookaheadParams(params, params) if self._lookahead else params

    def gradient_point(self, iterate: Any) -> Any:
        return iterate.fast if self._lookahead else iterate

    def params(self, iterate: Any, state: Any) -> Any:
        """The point that the optimizer offers as its answer."""
        if self._lookahead:
            return iterate.slow
        for node in nodes(state, optax.contrib.ScheduleFreeState):
            iterate = _averaged(node, iterate)
        return iterate

    def init(self, iterate: Any, key: jax.Array) -> Any:
        return self.rekey(self._settle(_with_threefry_keys(self._optimizer.init(iterate))), key)

    def rekey(self, state: Any, key: jax.Array) -> Any:
        """Mix a run's key into the optimizer's own, so that each run has its own noise."""
        salt = jax.random.key_data(jax_key(key, Purpose.OPTIMIZER, 0))

        def mix(first: Any, leaf: jax.Array) -> jax.Array:
            if is_key(first) or (self._has_raw_keys and _is_raw_key(first)):
                return leaf ^ jnp.resize(salt, leaf.shape)
            return leaf

        return jax.tree.map(mix, self._first_state, state)

    def update(self, seen: Observation, state: Any, iterate: Any) -> tuple[Any, Any]:
        def wrap(first: Any, leaf: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(leaf, dtype=first.dtype) if is_key(first) else leaf

        updates, state = self._call(seen, jax.tree.map(wrap, self._first_state, state), iterate)
        found, wanted = jax.tree.map(jnp.shape, updates), jax.tree.map(jnp.shape, iterate)
        if jax.tree.structure(found) != jax.tree.structure(wanted) or (
            jax.tree.leaves(found) != jax.tree.leaves(wanted)
        ):
            raise ValueError(f"The optimizer's updates have shape {found}, its params {wanted}.")
        return updates, self._settle(state)

    def _call(self, seen: Observation, state: Any, iterate: Any) -> tuple[Any, Any]:
        # optax's line searches refuse any keyword that their `value_fn` does not take.
        def value_fn(params: Any, obj_fn: Any = None) -> jax.Array:
            return seen.value_fn(params)

        extras = {"value": seen.value, "grad": seen.grad, "value_fn": value_fn, "obj_fn": value_fn}
        accepted = inspect.signature(self._optimizer.update).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in accepted.values()):
            extras = {name: x for name, x in extras.items() if name in list(accepted)[3:]}
        else:
            extras = {name: x for name, x in extras.items() if name not in list(accepted)[:3]}
        return self._optimizer.update(seen.grad, state, iterate, **extras)

    def _probe(self, params: Any, state: Any) -> tuple[Any, Any]:
        def stand_in(point: Any) -> jax.Array:
            return optax.tree.norm(point, squared=True)

        seen = Observation(stand_in(params), params, stand_in)
        return self._call(seen, state, self.iterate(params))

    def _settle(self, state: Any) -> Any:
        """Give the state the types it has after an update: a loop's carry cannot change type."""
        return jax.tree.map(
            lambda leaf, like: jnp.broadcast_to(jnp.asarray(leaf, like.dtype), like.shape),
            _key_data(state),
            self._types,
        )


def _averaged(state: Any, params: Any) -> Any:
    """`schedule_free`'s answer, also where it sees only some leaves, or all as one vector."""

    def average(z: Any, y: Any) -> Any:
        if isinstance(z, optax.MaskedNode):
            return y
        return optax.tree.cast_like(
            optax.contrib.schedule_free_eval_params(state._replace(z=z), y), y
        )

    if isinstance(state.z, jax.Array) and not (
        isinstance(params, jax.Array) and params.shape == state.z.shape
    ):
        flat, unravel = ravel_pytree(params)
        return unravel(average(state.z, flat))
    return jax.tree.map(average, state.z, params, is_leaf=lambda z: isinstance(z, optax.MaskedNode))


def _with_threefry_keys(state: Any) -> Any:
    """Under vmap, JAX's other generators make a run's numbers depend on its neighbours."""

    def convert(leaf: Any) -> Any:
        if not is_key(leaf):
            return leaf
        return jax.random.wrap_key_data(jax.random.key_data(leaf)[..., :2], impl="threefry2x32")

    return jax.tree.map(convert, state)


def _wants_two_copies(optimizer: Any, params: Any) -> bool:
    # `lookahead` logs a warning if given plain parameters, so the pair is tried first.
    try:
        state = jax.eval_shape(optimizer.init, optax.LookaheadParams(params, params))
    except Exception:  # any optimizer that cannot take a pair is not lookahead
        return False
    return bool(nodes(state, optax.LookaheadState))


def _is_raw_key(leaf: Any) -> bool:
    return leaf.dtype == jnp.uint32 and leaf.shape in ((2,), (4,))


def _key_data(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)
