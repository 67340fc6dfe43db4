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
    last point needs a looser tolerance. Above 300 dimensions the Hessian is never formed: Lanczos
    iteration uses its products with vectors.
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
        kind = "not critical"
    elif lowest < -zero:
        kind = "maximum" if highest < -zero else "strict saddle"
    else:
        kind = "minimum" if lowest > zero else "degenerate"
    return Classification(kind, gradient_norm, lowest, highest)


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
        def product(v: np.ndarray) -> np.ndarray:
            return np.asarray(times(x, v.ravel())) + shift * v.ravel()

        operator = scipy.sparse.linalg.LinearOperator((x.size,) * 2, product, dtype=float)  # pyright: ignore
        return (
            float(
                scipy.sparse.linalg.eigsh(operator, 1, which=which, v0=start, tol=accuracy, ncv=40)[
                    0
                ][0]
            )
            - shift
        )

    # ARPACK's tolerance is relative, so the spectrum is first moved away from 0.
    largest = eigenvalue("LM", 0.0)
    other = eigenvalue("SA" if largest > 0 else "LA", 2 * largest)
    return min(largest, other), max(largest, other)
