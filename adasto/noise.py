"""Additive gradient noise: the optimizer sees `grad(loss)(params) + sigma * zeta`.

`sigma` is a number, an array with one entry per coordinate, a pytree like the parameters, or an
optax schedule that returns any of these. Coordinates, steps and runs are independent unless a
covariance is given.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.arguments import is_traced, positive_number
from adasto.problems.additive import Noise, unflatten
from adasto.problems.inputs import as_arrays
from adasto.random import variates

__all__ = ["Noise", "custom", "gaussian", "rademacher", "student_t", "uniform"]


def gaussian(sigma: Any = 1.0, *, covariance: Any = None) -> Noise:
    """Normal noise of standard deviation `sigma`.

    With `covariance`, a symmetric positive semi-definite matrix over the flattened parameters,
    zeta has that covariance before `sigma` scales it.
    """
    if covariance is None:
        return _flat_law("gaussian", sigma, variates.normal, jnp.asarray)
    root = _square_root(as_arrays("covariance", covariance))
    return _flat_law("correlated gaussian", sigma, variates.normal, partial(_correlate, root))


def uniform(sigma: Any = 1.0) -> Noise:
    """Uniform noise of standard deviation `sigma`, so on ±√3·sigma."""
    return _flat_law("uniform", sigma, variates.uniform, _standardise)


def rademacher(sigma: Any = 1.0) -> Noise:
    """Noise of −sigma or sigma, with equal probability."""
    return _flat_law("rademacher", sigma, variates.signs, jnp.asarray)


def student_t(sigma: Any = 1.0, df: Any = 3.0) -> Noise:
    """`sigma` times Student's t: a scale, since only moments of order below `df` exist."""
    if not is_traced(df):
        df = positive_number("df", df)
    return _flat_law("student_t", sigma, variates.polar, partial(_bailey, df))


def custom(sample: Callable[[jax.Array, Any], Any], sigma: Any = 1.0) -> Noise:
    """Your own law: `sample(key, params)` returns zeta, shaped like `params`."""
    if not callable(sample):
        raise TypeError(f"sample must be a function of (key, params), not {sample!r}.")
    return Noise("custom", sigma, None, partial(_sampled, sample))


# Laws are built from functions of the module, and not from closures, so that they pickle.


def _flat_law(
    name: str, sigma: Any, draw: Callable[..., Any], shape: Callable[[Any], jax.Array]
) -> Noise:
    return Noise(name, sigma, draw, partial(_shaped, shape))


def _shaped(shape: Callable[[Any], jax.Array], drawn: Any, key: jax.Array, params: Any) -> Any:
    return unflatten(shape(drawn), params)


def _sampled(sample: Callable[..., Any], drawn: None, key: jax.Array, params: Any) -> Any:
    zeta = sample(key, params)
    found, wanted = jax.tree.map(jnp.shape, zeta), jax.tree.map(jnp.shape, params)
    if found != wanted:
        raise ValueError(f"The noise has shape {found}, but the parameters have {wanted}.")
    return zeta


def _correlate(root: Any, drawn: jax.Array) -> jax.Array:
    if len(root) != drawn.size:
        raise ValueError(f"covariance is {root.shape}, but there are {drawn.size} parameters.")
    return jnp.asarray(root, drawn.dtype) @ drawn


def _standardise(unit: jax.Array) -> jax.Array:
    return (unit - 0.5) * math.sqrt(12)


def _bailey(df: Any, drawn: tuple[jax.Array, jax.Array]) -> jax.Array:
    exponential, cosine = drawn
    # sqrt(exp(2x) − 1), arranged so that it overflows only when the result does.
    x = exponential / df
    return cosine * jnp.exp(x) * jnp.sqrt(-df * jnp.expm1(-2 * x))


def _square_root(covariance: Any) -> Any:
    if np.ndim(covariance) != 2 or covariance.shape[0] != covariance.shape[1]:
        raise ValueError(f"covariance must be a square matrix, not shaped {np.shape(covariance)}.")
    xp: Any = jnp if is_traced(covariance) else np
    values, vectors = xp.linalg.eigh(covariance)
    if xp is np:
        slack = 1e-6 * np.abs(values).max()
        if not np.allclose(covariance, covariance.T, rtol=0, atol=slack) or values.min() < -slack:
            raise ValueError("covariance must be symmetric and positive semi-definite.")
    return (vectors * xp.sqrt(xp.maximum(values, 0))[None, :]) @ vectors.T
