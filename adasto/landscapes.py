"""Test functions with known critical points, as problems with additive noise.

Each takes the dimension, a noise law and a start. Those with a saddle or a maximum start on it.
Only `well`, `curved`, `maximum`, `ripple` and `quadratic` meet the paper's assumptions on f.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.arguments import is_traced, positive_number, whole_number
from adasto.noise import Noise, gaussian
from adasto.problems.problem import CriticalPoint, Problem

__all__ = [
    "curved",
    "degenerate_saddle",
    "maximum",
    "quadratic",
    "ripple",
    "rosenbrock",
    "saddle",
    "well",
]

_WELL_BOTTOM = math.sqrt(3)
_RIPPLE_BOTTOM = 0.8471479436499811  # the positive root of t = 1.5 sin 3t
_MOST_DIMENSIONS = 10_000_000


def well(dim: int = 2, *, noise: Noise | None = gaussian(), init: Any = None) -> Problem:
    """½ + ½(sqrt(1 + x₀²) − 2)² + ½Σ x_i²: a strict saddle at 0 between minima at x₀ = ±√3."""
    return _problem(_well, _dimension(dim), noise, init, 0.0, _well_points)


def curved(dim: int = 2, *, noise: Noise | None = gaussian(), init: Any = None) -> Problem:
    """The well plus 1 + sin x₀ (1 − cos x₁)/4, which bends the saddle's stable manifold."""
    return _problem(_curved, _dimension(dim, least=2), noise, init, 0.0, _well_points)


def maximum(dim: int = 2, *, noise: Noise | None = gaussian(), init: Any = None) -> Problem:
    """A well in every coordinate, so 0 is a maximum and the 2^dim minima are at ±√3."""
    return _problem(
        _maximum, _dimension(dim), noise, init, 0.0, lambda d: _lattice(d, _WELL_BOTTOM)
    )


def ripple(dim: int = 2, *, noise: Noise | None = gaussian(), init: Any = None) -> Problem:
    """1 + Σ(x_i²/2 + (1 + cos 3x_i)/2): a maximum at 0 and 2^dim minima."""
    return _problem(
        _ripple, _dimension(dim), noise, init, 0.0, lambda d: _lattice(d, _RIPPLE_BOTTOM)
    )


def quadratic(
    dim: int = 2, *, condition: Any = 1.0, noise: Noise | None = gaussian(), init: Any = None
) -> Problem:
    """1 + ½Σ λ_i x_i², with curvatures log-spaced from 1 down to 1/condition. Starts at ones."""
    if not is_traced(condition):
        condition = positive_number("condition", condition)
    curvatures = condition ** -np.linspace(0, 1, _dimension(dim))
    return _problem(
        partial(_quadratic, curvatures),
        len(curvatures),
        noise,
        init,
        1.0,
        _on_axis(minimum=("minimum", 0.0)),
    )


def saddle(
    dim: int = 2, *, curvature: Any = 1.0, noise: Noise | None = gaussian(), init: Any = None
) -> Problem:
    """½(−curvature·x₀² + Σ x_i²): the linear model of a strict saddle, unbounded below."""
    if not is_traced(curvature):
        curvature = positive_number("curvature", curvature)
    return _problem(
        partial(_saddle, curvature),
        _dimension(dim),
        noise,
        init,
        0.0,
        _on_axis(saddle=("strict saddle", 0.0)),
    )


def degenerate_saddle(
    dim: int = 2, *, noise: Noise | None = gaussian(), init: Any = None
) -> Problem:
    """1 + x₀³/3 + x₀⁴/4 + ½Σ x_i²: no negative curvature at 0, and a minimum at x₀ = −1."""
    points = _on_axis(saddle=("degenerate", 0.0), minimum=("minimum", -1.0))
    return _problem(_degenerate_saddle, _dimension(dim), noise, init, 0.0, points)


def rosenbrock(dim: int = 2, *, noise: Noise | None = gaussian(), init: Any = None) -> Problem:
    """Σ(100(x_{i+1} − x_i²)² + (1 − x_i)²), from 0. Only its global minimum, at ones, is listed."""

    def points(dim: int) -> list[CriticalPoint]:
        return [CriticalPoint("minimum", "minimum", np.ones(dim))]

    return _problem(_rosenbrock, _dimension(dim, least=2), noise, init, 0.0, points)


def _dimension(dim: Any, least: int = 1) -> int:
    return whole_number("dim", dim, least=least, most=_MOST_DIMENSIONS)


def _problem(
    loss: Callable[[jax.Array], jax.Array],
    dim: int,
    noise: Noise | None,
    init: Any,
    default: float,
    points: Callable[[int], list[CriticalPoint]],
) -> Problem:
    start = np.full(dim, default) if init is None else list(init) if type(init) is tuple else init
    return Problem(partial(_checked, loss, dim), start, noise, critical_points=points(dim))


# The losses are functions of the module, and not closures, so that the problems pickle.


def _checked(loss: Callable[[jax.Array], jax.Array], dim: int, x: Any) -> jax.Array:
    if getattr(x, "shape", None) != (dim,):
        found = jax.tree.map(jnp.shape, x)
        raise ValueError(f"This landscape takes one vector of length dim={dim}, not {found}.")
    return loss(x)


def _along_first(x: jax.Array, first: jax.Array) -> jax.Array:
    return first + 0.5 * jnp.sum(x[1:] ** 2)


def _well(x: jax.Array) -> jax.Array:
    return _along_first(x, 0.5 + 0.5 * (jnp.sqrt(1 + x[0] ** 2) - 2) ** 2)


def _curved(x: jax.Array) -> jax.Array:
    return _well(x) + 1 + jnp.sin(x[0]) * (1 - jnp.cos(x[1])) / 4


def _maximum(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jnp.sum((jnp.sqrt(1 + x * x) - 2) ** 2)


def _ripple(x: jax.Array) -> jax.Array:
    return 1 + jnp.sum(x * x / 2 + (1 + jnp.cos(3 * x)) / 2)


def _degenerate_saddle(x: jax.Array) -> jax.Array:
    return _along_first(x, 1 + x[0] ** 3 / 3 + x[0] ** 4 / 4)


def _rosenbrock(x: jax.Array) -> jax.Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _quadratic(curvatures: Any, x: jax.Array) -> jax.Array:
    return 1 + 0.5 * jnp.sum(jnp.asarray(curvatures, x.dtype) * x * x)


def _saddle(curvature: Any, x: jax.Array) -> jax.Array:
    return _along_first(x, -curvature * x[0] ** 2 / 2)


def _on_axis(**named: tuple[str, float]) -> Callable[[int], list[CriticalPoint]]:
    def points(dim: int) -> list[CriticalPoint]:
        return [
            CriticalPoint(
                name.replace("_", " "),
                "maximum" if (kind, dim) == ("strict saddle", 1) else kind,
                np.pad([first], (0, dim - 1)),
            )
            for name, (kind, first) in named.items()
        ]

    return points


_well_points = _on_axis(
    saddle=("strict saddle", 0.0),
    left_minimum=("minimum", -_WELL_BOTTOM),
    right_minimum=("minimum", _WELL_BOTTOM),
)


def _lattice(dim: int, bottom: float) -> list[CriticalPoint]:
    """Every coordinate on the hump at 0 or in a trough at ±bottom."""

    def kind(humps: int) -> str:
        return "minimum" if humps == 0 else "maximum" if humps == dim else "strict saddle"

    if dim <= 3:
        return [
            CriticalPoint(
                f"{kind(signs.count(0))} ({', '.join('0+-'[sign] for sign in signs)})",
                kind(signs.count(0)),
                bottom * np.array(signs, float),
            )
            for signs in itertools.product((0, -1, 1), repeat=dim)
        ]
    # Of the 3^dim points, one stands for all that have its number of humps. Each is a view.
    steps = np.repeat([0.0, bottom], dim).copy()
    steps.flags.writeable = False  # since all the points share it
    counts = range(dim + 1) if dim <= 1000 else [*range(1000), dim]
    return [
        CriticalPoint(
            f"saddles of index {humps}" if 0 < humps < dim else "maximum" if humps else "minima",
            kind(humps),
            steps[dim - humps : 2 * dim - humps],
            _sorted_sizes,
        )
        for humps in reversed(counts)
    ]


def _sorted_sizes(x: np.ndarray) -> np.ndarray:
    return np.sort(np.abs(x), axis=-1)
