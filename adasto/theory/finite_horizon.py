"""Theorem 2: constant settings for a horizon that is known in advance."""

import dataclasses
import math
from typing import Any

import optax

from adasto.arguments import positive_number, whole_number
from adasto.noise import Noise, gaussian
from adasto.optim.adaptive import adaptive


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """One of Theorem 2's settings. The paper states them; the rates are derived."""

    name: str
    steps: int
    gamma: float
    p: float
    """Also q."""
    variance: float
    """σ², where one example has variance 1."""
    rate: float
    """E‖∇f(θ_τ)‖² is at most this times a constant that the theorem leaves unknown."""

    @property
    def batch_size(self) -> int:
        return math.ceil(round(1 / self.variance, 9))

    @property
    def samples(self) -> int:
        return self.steps * self.batch_size

    def optimizer(self, *, eps: Any = 1.0, w0: Any = 1.0) -> optax.GradientTransformationExtraArgs:
        """Chain it with `adasto.random_iterate()` to get θ_τ."""
        return adaptive(self.gamma, self.p, self.p, eps=eps, w0=w0)

    def noise(self) -> Noise:
        return gaussian(math.sqrt(self.variance))

    def __repr__(self) -> str:
        return (
            f"Tuning {self.name}: γ = {self.gamma:.4g}, p = q = {self.p:.4g}, {self.steps:,} steps "
            f"of batch {self.batch_size:,} ({self.samples:,} samples); "
            f"E‖∇f(θ_τ)‖² ≤ C × {self.rate:.4g}, with C unknown"
        )


def tunings(dim: int, steps: float) -> dict[str, Tuning]:
    """The tunings "i" to "iv" for a dimension and a horizon. Tuning i needs steps ≫ dim²."""
    d, n = whole_number("dim", dim), whole_number("steps", steps, least=2, most=10**300)
    root = math.sqrt(n)
    rows = {
        "i": (1 / (d * root), 1 / root, 1.0, d / root),
        "ii": (1 / root, 1.0, 1 / (d * root), 1 / root),
        "iii": (1 / math.sqrt(d * n), 1 / math.sqrt(d * n), 1.0, math.sqrt(d / n)),
        "iv": (1 / root, 1 / root, 1 / d, 1 / root),
    }
    return {name: Tuning(name, n, *row) for name, row in rows.items()}


def tunings_for(delta: float, dim: int) -> dict[str, Tuning]:
    """Each tuning at the shortest horizon whose `rate` is at most `delta`.

    The theorem's constants are unknown, so these costs show how the work scales with `delta` and
    `dim`. They do not promise that the target is met.
    """
    delta = positive_number("delta", delta)

    def shortest(name: str, rate_at_four: float) -> Tuning:
        # Every rate falls as 1/√N.
        steps = math.ceil(round((2 * rate_at_four / delta) ** 2, 6))
        return tunings(dim, max(2, steps))[name]

    return {name: shortest(name, tuning.rate) for name, tuning in tunings(dim, 4).items()}
