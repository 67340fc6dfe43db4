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


def two_time_scale(
    gamma_theta: Setting,
    gamma_w: Setting,
    p: Setting = 1.0,
    q: Setting = 1.0,
    *,
    eps: Setting = 1.0,
    w0: Setting = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """`adaptive` with one step size for θ and another for w. The theorems do not cover it.

    θ' = θ − γ_θ g / sqrt(w + ε)        w' = w + γ_w (p g² − q w)
    """
    settings.require_non_negative(gamma_theta=gamma_theta)
    return _lagged(lambda count: -value_at(gamma_theta, count), "gamma_w", gamma_w, p, q, eps, w0)


def scale_by_adaptive(
    gamma: Setting, p: Setting, q: Setting, *, eps: Setting = 1.0, w0: Setting = 1.0
) -> optax.GradientTransformationExtraArgs:
    """The bare form for chains: g / sqrt(w + ε), with no sign and no step for θ.

    Here `gamma` moves w alone. Followed by `optax.scale_by_learning_rate(gamma)` it is `adaptive`.
    """
    return _lagged(1.0, "gamma", gamma, p, q, eps, w0)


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
