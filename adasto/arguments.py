"""Checks of the numbers that users pass, shared by every layer."""

import annotationlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

type Setting = jax.typing.ArrayLike | Callable[[Any], Any]
"""A number, possibly traced, or an optax schedule."""


def is_traced(value: Any) -> bool:
    """Whether a value is known only when the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def is_numeric(value: Any) -> bool:
    """Whether a value is a number or an array, traced or not."""
    return isinstance(value, (jax.Array, np.ndarray, np.generic, int, float, complex))


def is_key(value: Any) -> bool:
    """Whether a value is an array of JAX's typed random keys, or the type of one."""
    is_jax = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_plain_number(value: Any) -> bool:
    """Whether a value is a Python or NumPy scalar, or a grid's float traced in its place."""
    scalar = isinstance(value, int | float | complex | np.generic)
    return scalar or (is_traced(value) and value.ndim == 0 and value.weak_type)


def is_list_of_numbers(node: Any) -> bool:
    """Whether a node is a nested list of plain numbers, which stands for one array."""

    def plain(item: Any) -> bool:
        return all(map(plain, item)) if type(item) in (list, tuple) else is_plain_number(item)

    return type(node) is list and bool(node) and plain(node)


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """A signature, also if its annotations name types that only a type checker imports."""
    lazily = annotationlib.Format.FORWARDREF
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=lazily)


def value_at(setting: Any, count: Any) -> Any:
    """Read a number or a schedule at optax's `count`, which is 0 on the first update."""
    return setting(count) if callable(setting) else setting


def real_number(name: str, value: Any) -> float:
    """A finite Python float from any Python, NumPy or JAX scalar."""
    array = np.asarray(value)
    is_real = jnp.issubdtype(array.dtype, np.floating) or array.dtype.kind in "iu"
    if array.ndim != 0 or not (is_real or type(value) is int):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(float(array)):
        raise ValueError(f"{name} must be finite, not {value}.")
    return float(array)


def whole_number(name: str, value: Any, *, least: int = 1, most: int = 2_000_000_000) -> int:
    """A Python int from anything that spells one, such as `1e5` or `np.int64(3)`."""
    if not real_number(name, value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {int(value):,}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {int(value):,}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """A finite float above 0."""
    if real_number(name, value) <= 0:
        raise ValueError(f"{name} must be positive, not {value}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """A float strictly between 0 and 1."""
    if not 0 < real_number(name, value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, not {value}.")
    return float(value)
