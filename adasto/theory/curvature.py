"""What kind of point this is."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import scipy.sparse.linalg

from adasto.arguments import positive_number
from adasto.problems.problem import Problem
from adasto.theory.flat import FlatObjective

_MOST_DENSE = 300
_NEWTON_STEPS = 60


@dataclasses.dataclass(frozen=True)
class Classification:
    kind: Literal["minimum", "strict saddle", "maximum", "degenerate", "not critical"]
    gradient_norm: float
    lowest: float
    """The Hessian's lowest eigenvalue. Theorem 3 is about critical points where it is negative."""
    highest: float


def classify(
    problem: Problem | Callable[..., Any], params: Any, *, tolerance: float = 1e-5
) -> Classification:
    """Classify a point of a problem or of a loss, in float64, whatever the loss's scale.

    With L the largest curvature, an eigenvalue within `tolerance`·L counts as 0, and the point is
    critical if its gradient is within `tolerance`·L·(1 + its largest coordinate). A noisy run's
    last point needs a looser tolerance. The kind is that of the critical point to which Newton's
    method leads, since beside a degenerate one the curvature is small but not 0. Above 300
    dimensions the Hessian is never formed: Lanczos iteration uses its products with vectors.
    """
    tolerance = positive_number("tolerance", tolerance)
    with jax.enable_x64(True):
        objective = FlatObjective(problem, params)
        x = objective.point
        gradient_norm = float(np.linalg.norm(jax.jit(objective.gradient)(x)))
        lowest, highest = _extreme_curvatures(objective, tolerance / 10)
        zero = tolerance * max(-lowest, highest)
        if not np.isfinite(gradient_norm):
            raise ValueError("The gradient is not finite at this point.")
        if gradient_norm > zero * (1 + np.abs(np.asarray(x)).max()):
            return Classification("not critical", gradient_norm, lowest, highest)
        objective.point = jax.numpy.asarray(_by_newton(objective))
        low, high = (
            _extreme_curvatures(objective, tolerance / 10) if gradient_norm else (lowest, highest)
        )
    if low < -zero:
        kind = "maximum" if high < -zero else "strict saddle"
    else:
        kind = "minimum" if low > zero else "degenerate"
    return Classification(kind, gradient_norm, lowest, highest)


def _by_newton(objective: FlatObjective) -> np.ndarray:
    """Steps are taken for as long as they shrink the gradient."""
    x, times = np.asarray(objective.point), jax.jit(objective.hessian_times)
    gradient = jax.jit(objective.gradient)
    for _ in range(_NEWTON_STEPS):
        if not (size := float(np.linalg.norm(slope := np.asarray(gradient(x))))):
            break
        hessian = _operator(lambda v, x=x: times(x, v), x.size)
        # With a unit right-hand side, MINRES's own tests for stopping do not depend on the scale.
        moved = (
            x
            - size
            * scipy.sparse.linalg.minres(hessian, np.divide(slope, size), rtol=1e-10, maxiter=200)[
                0
            ]
        )
        if not np.linalg.norm(gradient(moved)) < size:
            break
        x = moved
    return x


def _operator(times: Callable[[np.ndarray], Any], size: int) -> Any:
    def product(v: np.ndarray) -> np.ndarray:
        return np.array(times(v.ravel()))

    return scipy.sparse.linalg.LinearOperator((size, size), product, dtype=float)  # pyright: ignore


def _extreme_curvatures(objective: FlatObjective, accuracy: Any) -> tuple[float, float]:
    x, times = objective.point, jax.jit(objective.hessian_times)
    start = np.random.default_rng(0).normal(size=x.size)
    scale = float(np.linalg.norm(times(x, start)) / np.linalg.norm(start))
    if not np.isfinite(scale):
        raise ValueError("The loss has no finite second derivative at this point.")
    if x.size <= _MOST_DENSE:
        values = np.linalg.eigvalsh(jax.jit(jax.jacfwd(objective.gradient))(x))
        return float(values[0]), float(values[-1])
    if scale == 0:
        return 0.0, 0.0

    def eigenvalue(which: str, shift: float) -> float:
        operator = _operator(lambda v: times(x, v) + shift * v, x.size)
        found = scipy.sparse.linalg.eigsh(operator, 1, which=which, v0=start, tol=accuracy, ncv=40)
        return float(found[0][0]) - shift

    # ARPACK's tolerance is relative, so the spectrum is first moved away from 0.
    largest = eigenvalue("LM", 0.0)
    other = eigenvalue("SA" if largest > 0 else "LA", 2 * largest)
    return min(largest, other), max(largest, other)
