"""H_f by sampling: spheres around the start, of radius growing tenfold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.theory.finding import Finding
from adasto.theory.flat import FlatObjective

_RADII = np.array([0.1, 1, 10, 100, 1000])
_POINTS = 48
_UNBOUNDED = 2.5
"""A ratio that grows by this much in each of the last two decades is taken to grow for ever."""


def check(objective: FlatObjective, rng: np.random.Generator) -> dict[str, Finding]:
    centre = np.asarray(objective.point)
    radii = _RADII * max(1, np.linalg.norm(centre))
    directions, probes = rng.normal(size=(2, len(radii), _POINTS, centre.size))
    offsets = radii[:, None, None] * directions / np.linalg.norm(directions, axis=-1, keepdims=True)

    def at_each(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
        """Over (sphere, point), a few points at a time."""
        flat = tuple(array.reshape(-1, centre.size) for array in arrays)
        values = jax.lax.map(lambda args: function(*args), flat, batch_size=4)
        return np.asarray(values).reshape(*arrays[0].shape[:2], *values.shape[1:])

    valleys = at_each(lambda offset: _lowest_on_sphere(objective, offset), offsets[:, :4])
    points = centre + np.concatenate([offsets[:, 4:], valleys], axis=1)
    values = at_each(objective.value, points)
    slopes = at_each(lambda x: jnp.sum(objective.gradient(x) ** 2), points)
    curvatures = at_each(lambda x, v: _largest_curvature(objective, x, v), points, probes)
    jumps = at_each(lambda a, b: _steepening(objective, a, b), points[1:2, :-1], points[1:2, 1:])
    lowest = values.min(axis=1)
    # Adding a constant changes no gradient, so a loss that is bounded below can be made positive.
    lift = 0 if lowest.min() > 0 else 1 - lowest.min()
    growth, lipschitz = (slopes / (values + lift)).max(axis=1), curvatures.max(axis=1)
    rises, kinked = np.diff(lowest)[-2:], bool(np.any(jumps > 100))

    def by_radius(numbers: np.ndarray) -> str:
        return (
            f"{', '.join(f'{x:.3g}' for x in numbers)} at radius {radii[0]:.3g} to {radii[-1]:.3g}"
        )

    return {
        "coercive": Finding(
            "f is bounded below and grows in every direction",
            not rises[1] > max(0, rises[0] / 2) + 1e-9 * abs(lowest[-1]),
            float(lowest[-1]),
            f"its lowest values are {by_radius(lowest)}",
        ),
        "growth": Finding(
            "‖∇f‖² ≤ c f",
            _grows(growth),
            float(growth.max()),
            f"the largest ratios are {by_radius(growth)}"
            + f", with {lift:.3g} added to f" * bool(lift),
        ),
        "lipschitz": Finding(
            "∇f is Lipschitz",
            _grows(lipschitz) or kinked,
            float(lipschitz.max()),
            f"the largest curvatures are {by_radius(lipschitz)}"
            + ", and the gradient jumps" * kinked,
        ),
    }


def _grows(by_radius: np.ndarray) -> bool:
    steady = np.all(by_radius[-2:] > _UNBOUNDED * by_radius[-3:-1])
    return bool(steady or not np.isfinite(by_radius).all())


def _unit(v: jax.Array) -> jax.Array:
    return v / jnp.maximum(jnp.linalg.norm(v), 1e-300)


def _lowest_on_sphere(objective: FlatObjective, offset: jax.Array) -> jax.Array:
    """Descend along the sphere: random points alone would miss a narrow valley."""
    radius, centre = jnp.linalg.norm(offset), objective.point

    def descend(_: Any, carry: Any) -> Any:
        offset, angle = carry
        gradient, outward = objective.gradient(centre + offset), _unit(offset)
        trial = radius * _unit(outward - angle * _unit(gradient - outward * (gradient @ outward)))
        better = objective.value(centre + trial) < objective.value(centre + offset)
        return jnp.where(better, trial, offset), jnp.where(
            better, jnp.minimum(1.5 * angle, 1), angle / 2
        )

    return jax.lax.fori_loop(0, 200, descend, (offset, 0.5))[0]


def _largest_curvature(objective: FlatObjective, x: jax.Array, probe: jax.Array) -> jax.Array:
    """By power iteration, which approaches it from below."""
    last = jax.lax.fori_loop(0, 25, lambda _, v: objective.hessian_times(x, _unit(v)), probe)
    return jnp.linalg.norm(last)


def _steepening(objective: FlatObjective, a: jax.Array, b: jax.Array) -> jax.Array:
    """How much the gradient's difference quotient grows while bisection closes in on a change.

    Near 1 for a smooth loss, and about 2¹⁰ at a kink, where the Hessian shows nothing.
    """

    def change(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.linalg.norm(objective.gradient(a) - objective.gradient(b))

    def halve(ends: Any, _: None) -> Any:
        (a, b), middle = ends, (ends[0] + ends[1]) / 2
        left, right = change(a, middle), change(middle, b)
        ends = jnp.where(left > right, a, middle), jnp.where(left > right, middle, b)
        return ends, jnp.maximum(left, right)

    changes = jax.lax.scan(halve, (a, b), length=28)[1]
    rounding = 1e-11 * (jnp.linalg.norm(objective.gradient(a)) + changes[0])
    return 2**10 * changes[-1] / (changes[-11] + 2**10 * rounding)
