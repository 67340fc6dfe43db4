"""Additive gradient noise: the optimizer sees `grad(loss)(params) + sigma * zeta`.

`sigma` is a number, an array with one entry per coordinate, a pytree like the parameters, or an
optax schedule that returns any of these. Coordinates, steps and runs are independent unless a
covariance is given.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from adasto.arguments import is_traced, positive_number, value_at
from adasto.problems.inputs import as_arrays, working_dtype
from adasto.problems.oracle import Observation, call_loss, fixed_key
from adasto.random import variates
from adasto.random.streams import MAX_INDEX, Purpose, jax_key

__all__ = ["Noise", "custom", "gaussian", "rademacher", "student_t", "uniform"]


@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    """A noise law and its level. Make one with the functions of this module."""

    name: str
    sigma: Any
    variates: Callable[..., Any] | None
    """`(key, pair, size, dtype)` to the standard random numbers of two steps."""
    finish: Callable[[Any, jax.Array, Any], Any]
    """`(drawn, key, params)` to zeta, as a pytree like the parameters."""
    batch_size = 1

    def __post_init__(self) -> None:
        if not callable(self.sigma):
            sigma = as_arrays("sigma", self.sigma)
            if any(not is_traced(leaf) and (leaf < 0).any() for leaf in jax.tree.leaves(sigma)):
                raise ValueError(f"sigma must not be negative, not {self.sigma}.")
            object.__setattr__(self, "sigma", sigma)

    def objective(self, loss: Callable[..., Any], params: Any) -> jax.Array:
        return call_loss(loss, params, key=fixed_key)

    def seems_finite(self, loss: Callable[..., Any], params: Any) -> jax.Array:
        return jnp.isfinite(self.objective(loss, params))

    def draw(self, key: jax.Array, pair: Any, params: Any) -> Any:
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        if 2 * size > MAX_INDEX:
            raise ValueError(f"Noise serves at most {MAX_INDEX // 2:,} coordinates, not {size:,}.")
        return self.variates and self.variates(key, pair, size, working_dtype(params))

    def observe(
        self, loss: Callable[..., Any], params: Any, key: jax.Array, count: Any, drawn: Any
    ) -> Observation:
        def exact(point: Any) -> jax.Array:
            return call_loss(loss, point, key=lambda: jax_key(key, Purpose.LOSS, count))

        value, grad = jax.value_and_grad(exact)(params)
        zeta = self.finish(drawn, jax_key(key, Purpose.NOISE, count), params)
        sigma = _per_leaf(value_at(self.sigma, count), params)
        kick = jax.tree.map(
            lambda leaf, level, unit: (level * unit).astype(leaf.dtype), params, sigma, zeta
        )

        def tilted(point: Any) -> jax.Array:
            return exact(point) + optax.tree.vdot(kick, optax.tree.sub(point, params))

        return Observation(value, optax.tree.add(grad, kick), tilted)


def gaussian(sigma: Any = 1.0, *, covariance: Any = None) -> Noise:
    """Normal noise of standard deviation `sigma`.

    With `covariance`, a symmetric positive semi-definite matrix over the flattened parameters,
    zeta has that covariance before `sigma` scales it.
    """
    if covariance is None:
        return _flat_law("gaussian", sigma, variates.normal, lambda drawn: drawn)
    root = _square_root(as_arrays("covariance", covariance))

    def correlate(drawn: jax.Array) -> jax.Array:
        if len(root) != drawn.size:
            raise ValueError(f"covariance is {root.shape}, but there are {drawn.size} parameters.")
        return jnp.asarray(root, drawn.dtype) @ drawn

    return _flat_law("correlated gaussian", sigma, variates.normal, correlate)


def uniform(sigma: Any = 1.0) -> Noise:
    """Uniform noise of standard deviation `sigma`, so on ±√3·sigma."""
    return _flat_law("uniform", sigma, variates.uniform, lambda unit: (unit - 0.5) * math.sqrt(12))


def rademacher(sigma: Any = 1.0) -> Noise:
    """Noise of −sigma or sigma, with equal probability."""
    return _flat_law("rademacher", sigma, variates.signs, lambda drawn: drawn)


def student_t(sigma: Any = 1.0, df: Any = 3.0) -> Noise:
    """`sigma` times Student's t: a scale, since only moments of order below `df` exist."""
    if not is_traced(df):
        df = positive_number("df", df)

    def bailey(drawn: tuple[jax.Array, jax.Array]) -> jax.Array:
        exponential, cosine = drawn
        # sqrt(exp(2x) − 1), arranged so that it overflows only when the result does.
        x = exponential / df
        return cosine * jnp.exp(x) * jnp.sqrt(-df * jnp.expm1(-2 * x))

    return _flat_law("student_t", sigma, variates.polar, bailey)


def custom(sample: Callable[[jax.Array, Any], Any], sigma: Any = 1.0) -> Noise:
    """Your own law: `sample(key, params)` returns zeta, shaped like `params`."""
    if not callable(sample):
        raise TypeError(f"sample must be a function of (key, params), not {sample!r}.")

    def finish(_: None, key: jax.Array, params: Any) -> Any:
        zeta = sample(key, params)
        found, wanted = jax.tree.map(jnp.shape, zeta), jax.tree.map(jnp.shape, params)
        if found != wanted:
            raise ValueError(f"The noise has shape {found}, but the parameters have {wanted}.")
        return zeta

    return Noise("custom", sigma, None, finish)


NO_NOISE = Noise("none", 0.0, None, lambda _, key, params: optax.tree.zeros_like(params))


def _flat_law(
    name: str, sigma: Any, draw: Callable[..., Any], shape: Callable[[Any], jax.Array]
) -> Noise:
    return Noise(name, sigma, draw, lambda drawn, key, params: _unflatten(shape(drawn), params))


def _unflatten(flat: Any, params: Any) -> Any:
    return ravel_pytree(optax.tree.cast(params, flat.dtype))[1](flat)


def _per_leaf(sigma: Any, params: Any) -> Any:
    """A tree like `params` whose leaves broadcast against theirs."""
    dtype = working_dtype(params)
    sigma = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), as_arrays("sigma", sigma))
    if isinstance(sigma, jax.Array) and sigma.ndim == 0:
        return jax.tree.map(lambda _: sigma, params)
    if isinstance(sigma, jax.Array) and sigma.shape == (optax.tree.size(params),):
        return _unflatten(sigma, params)
    try:
        if isinstance(params, jax.Array):
            sigma = jnp.asarray(sigma)
        return jax.tree.map(lambda p, level: jnp.broadcast_to(level, p.shape), params, sigma)
    except ValueError, TypeError:
        raise ValueError(
            f"sigma has shape {jax.tree.map(jnp.shape, sigma)}, which does not fit parameters "
            f"of shape {jax.tree.map(jnp.shape, params)}."
        ) from None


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
