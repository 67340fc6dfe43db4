"""Schedules."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adasto.arguments import is_traced, positive_number, real_number, value_at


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
    return functools.partial(_power_law, scale, exponent, offset)  # unlike a closure, it pickles


def _power_law(scale: Any, exponent: Any, offset: Any, count: Any) -> jax.Array:
    # A plain count stays in Python, so that checking a setting starts no back end.
    steps = count if isinstance(count, int) else jnp.asarray(count).astype(float)
    return scale * (1 + steps / offset) ** -exponent


@dataclasses.dataclass(frozen=True)
class OneMinus:
    """A schedule that also gives its distance from 1, which float32 would round away."""

    complement: optax.Schedule

    def __call__(self, count: Any) -> Any:
        return 1 - self.complement(count)


def rising_beta2(b: Any, beta: Any) -> OneMinus:
    """The schedule β₂(n) = 1 − b·n^−β for `classical`, where n = count + 1.

    It is RMSProp at β = 0, and behaves like Adagrad for β ≥ 1.
    """
    if not is_traced(b) and not 0 <= real_number("b", b) <= 1:
        raise ValueError(f"b must lie between 0 and 1, not {b}.")
    if not is_traced(beta) and real_number("beta", beta) < 0:
        raise ValueError(f"beta must not be negative, not {beta}.")
    return OneMinus(power_law(b, beta))


def one_minus(setting: Any, count: Any) -> Any:
    """1 − a number or a schedule, without cancellation where that can be had."""
    if isinstance(setting, OneMinus):
        return setting.complement(count)
    return 1 - value_at(setting, count)
