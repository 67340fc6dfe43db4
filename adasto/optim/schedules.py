"""Schedules."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adasto.arguments import is_traced, positive_number, real_number


def power_law(scale: Any, exponent: Any, *, offset: Any = 1) -> optax.Schedule:
    """The schedule `scale * (1 + count / offset) ** -exponent`.

    With the default offset, update number n = count + 1 gets `scale * n ** -exponent`. A larger
    offset delays the decay, and a negative exponent gives growth, as for a batch size.
    """
    scale, exponent, offset = (
        value if is_traced(value) else check(name, value)
        for name, value, check in (
            ("scale", scale, real_number),
            ("exponent", exponent, real_number),
            ("offset", offset, positive_number),
        )
    )

    def schedule(count: Any) -> jax.Array:
        # A plain count stays in Python, so that checking a setting starts no back end.
        steps = count if isinstance(count, int) else jnp.asarray(count).astype(float)
        return scale * (1 + steps / offset) ** -exponent

    return schedule
