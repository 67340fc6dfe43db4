"""One set of exponents for the optimizer, the noise and the batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from adasto.noise import Noise, gaussian
from adasto.optim.adaptive import adaptive
from adasto.optim.schedules import power_law
from adasto.theory.conditions import Guarantees, guarantees


@dataclasses.dataclass(frozen=True)
class Regime:
    """The paper's power laws, from which every schedule of a study follows.

        γ_n = gamma1·n^−β      p_n = p_limit + p1·n^−r      σ_n = sigma1·n^−s      batch ∝ n^(2s)

    The first update has n = `first_index`. A later index resumes the schedules there, as for a
    run that meets a saddle late. Settings may be traced, so a sweep can build one per cell.
    """

    beta: Any
    r: Any
    s: Any = 0.0
    _: dataclasses.KW_ONLY
    gamma1: Any = 0.5
    p1: Any = 1.0
    p_limit: Any = 0.0
    q: Any = 1.0
    sigma1: Any = 1.0
    eps: Any = 1.0
    w0: Any = 1.0
    first_index: Any = 1

    @property
    def gamma(self) -> optax.Schedule:
        return self._law(self.gamma1, self.beta)

    @property
    def p(self) -> optax.Schedule:
        fading, limit = self._law(self.p1, self.r), self.p_limit
        return lambda count: limit + fading(count)

    @property
    def sigma(self) -> optax.Schedule:
        return self._law(self.sigma1, self.s)

    @property
    def guarantees(self) -> Guarantees:
        """What is proved. Without noise, or with q = 0, the exponents alone do not suffice."""
        found = guarantees(beta=self.beta, r=self.r, s=self.s, p_limit=self.p_limit)
        for_both = {"gamma1": self.gamma1, "q": self.q, "eps": self.eps}
        return found.given(for_both, {"sigma1": np.min(self.sigma1), "p1": self.p1})

    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        return adaptive(self.gamma, self.p, self.q, eps=self.eps, w0=self.w0)

    def noise(self, law: Callable[..., Noise] = gaussian, **options: Any) -> Noise:
        """A law of `adasto.noise` at the level σ_n."""
        return law(sigma=self.sigma, **options)

    def batch_size(self, first: Any = 1) -> optax.Schedule:
        """`first`·n^(2s), for `Problem.from_data`, `Problem.from_sampler` or `growing_batch`."""
        return self._law(first, -2 * self.s)

    def _law(self, scale: Any, exponent: Any) -> optax.Schedule:
        start = 1.0 * self.first_index
        return power_law(scale * start**-exponent, exponent, offset=start)
