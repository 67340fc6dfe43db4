"""When the commands say that a run has escaped from its start."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import adasto
from adasto.arguments import positive_number
from adasto.jaxprs.compiling import run_now

_ITERATIONS = 300
_FLAT = 1e-3
"""A curvature below this share of the largest does not hold a run back."""


def escape_level(problem: Any, drop: float | None) -> Any:
    """The loss below which a run has escaped. In a sweep the problem's settings may be traced."""
    if not isinstance(problem, adasto.Problem):
        raise TypeError(f"--problem must give an adasto.Problem, not a {type(problem).__name__}.")
    if problem.has_random_start:
        raise ValueError("Escape needs a problem with a fixed start, and this one draws its own.")
    start = problem.objective(problem.init)
    if drop is not None:
        return start - positive_number("--drop", drop)
    minima = [problem.objective(p.params) for p in problem.critical_points if p.kind == "minimum"]
    depth = start - jnp.min(jnp.array([start, *minima]))
    return start - jnp.where(depth > 0, depth / 4, 0.1)


def has_escaped(problem: adasto.Problem, level: Any) -> Callable[[Any], jax.Array]:
    """A `stop`: the loss is below `level`, or would be if the run had only moved downhill.

    That is, along the start's most unstable direction. In many dimensions, the noise in all the
    others can keep the loss high long after a run has left.
    """
    start, unravel = ravel_pytree(problem.start(None))  # pyright: ignore[reportArgumentType]

    def loss(x: jax.Array) -> jax.Array:
        return problem.objective(unravel(x))

    direction = run_now(lambda: _unstable_direction(loss, start))

    def stop(state: Any) -> jax.Array:
        moved = (ravel_pytree(state.params)[0] - start) @ direction
        return (state.loss < level) | (loss(start + moved * direction) < level)

    return stop


def _unstable_direction(loss: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """The Hessian's lowest eigenvector by power iteration, or zeros if it curves upwards."""

    def hessian_times(v: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(loss), (x,), (v,))[1]

    def dominant(times: Callable[[jax.Array], jax.Array]) -> jax.Array:
        def iterate(_: int, v: jax.Array) -> jax.Array:
            return (w := times(v)) / jnp.linalg.norm(w)

        guess = jax.random.normal(jax.random.key(0), x.shape, x.dtype)
        return jax.lax.fori_loop(0, _ITERATIONS, iterate, guess)

    largest = jnp.linalg.norm(hessian_times(dominant(hessian_times)))
    lowest = dominant(lambda v: 1.5 * largest * v - hessian_times(v))
    return jnp.where(lowest @ hessian_times(lowest) < _FLAT * largest, lowest, 0)
