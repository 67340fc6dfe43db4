"""The algorithm of Gadat and Gavra, with one step size or two."""

from typing import Any

import jax
import optax

from adasto.arguments import Setting, value_at
from adasto.optim import recursion, settings


def adaptive(
    gamma: Setting, p: Setting, q: Setting, *, eps: Setting = 1.0, w0: Setting = 1.0
) -> optax.GradientTransformationExtraArgs:
    """The recursion of Gadat and Gavra (JMLR 23(228), 2022), exactly.

        θ' = θ − γ g / sqrt(w + ε)        w' = w + γ (p g² − q w)

    The denominator lags: it has not seen this step's gradient, which keeps the step unbiased.
    Nothing is clipped, so a small `w0 + eps` makes a large first step; `annealed` is the form to
    train with. Schedules are read at `count`, so `gamma(0)` is γ₁. It needs γ·q < 1.
    """
    return _lagged(lambda count: -value_at(gamma, count), "gamma", gamma, p, q, eps, w0)


def _lagged(
    step: Any, name: str, gamma: Setting, p: Setting, q: Setting, eps: Setting, w0: Setting
) -> optax.GradientTransformationExtraArgs:
    settings.require_non_negative(**{name: gamma}, p=p, q=q, eps=eps, w0=w0)
    settings.require_decay_below_one(name, gamma, q)
    settings.require_a_denominator(eps=eps, w0=w0)

    def rates(count: jax.Array) -> recursion.Rates:
        size, gain, decay, floor = (value_at(setting, count) for setting in (gamma, p, q, eps))
        return recursion.Rates(value_at(step, count), size * gain, size * decay, floor)

    return recursion.transformation(rates, w0)
