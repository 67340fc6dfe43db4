"""Adagrad (Duchi, Hazan and Singer, 2011), RMSProp (Hinton, 2012) and what lies between."""

import jax
import optax

from adasto.arguments import Setting, value_at
from adasto.optim import recursion, settings
from adasto.optim.schedules import one_minus


def classical(
    alpha: Setting, beta2: Setting, *, eps: Setting = 1e-7, v0: Setting = 0.1, lagged: bool = True
) -> optax.GradientTransformationExtraArgs:
    """The classical form for any β₂(n), unclipped.

        θ' = θ − α g / sqrt(v + ε)        v' = β₂ v + g²

    β₂ = 1 is Adagrad, a constant below 1 is RMSProp, and `rising_beta2` gives the family between.
    With `lagged=False` the step divides by v', as optax's optimizers do.
    """
    settings.require_non_negative(alpha=alpha, eps=eps, v0=v0)
    settings.require_memory("beta2", beta2)
    if lagged:
        settings.require_a_denominator(eps=eps, v0=v0)

    def rates(count: jax.Array) -> recursion.Rates:
        step = -value_at(alpha, count)
        return recursion.Rates(step, 1.0, one_minus(beta2, count), value_at(eps, count))

    return recursion.transformation(rates, v0, lagged=lagged)


def adagrad(
    learning_rate: Setting,
    initial_accumulator_value: Setting = 0.1,
    eps: Setting = 1e-7,
    *,
    lagged: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with the lagged denominator, on the scale of `optax.adagrad`.

    No coordinate moves by more than `learning_rate` in a step. That is the bound which the
    unlagged update obeys by itself, and `lagged=False` gives `optax.adagrad`.
    """
    settings.require_non_negative(
        learning_rate=learning_rate, initial_accumulator_value=initial_accumulator_value, eps=eps
    )

    def rates(count: jax.Array) -> recursion.Rates:
        return recursion.Rates(-value_at(learning_rate, count), 1.0, 0.0, value_at(eps, count))

    return recursion.transformation(rates, initial_accumulator_value, lagged=lagged, clip=lagged)


def rmsprop(
    learning_rate: Setting,
    decay: Setting = 0.9,
    eps: Setting = 1e-8,
    initial_scale: Setting = 0.0,
    *,
    lagged: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """RMSProp with the lagged denominator, on the scale of `optax.rmsprop`.

    No coordinate moves by more than `learning_rate / sqrt(1 - decay)` in a step. That is the
    bound which the unlagged update obeys by itself, and `lagged=False` gives `optax.rmsprop`.
    """
    settings.require_non_negative(learning_rate=learning_rate, eps=eps, initial_scale=initial_scale)
    settings.require_memory("decay", decay)
    if settings.first_value("decay", decay) == 1:
        raise ValueError("decay must be below 1, or the average never sees a gradient.")

    def rates(count: jax.Array) -> recursion.Rates:
        fresh = one_minus(decay, count)
        return recursion.Rates(-value_at(learning_rate, count), fresh, fresh, value_at(eps, count))

    return recursion.transformation(rates, initial_scale, lagged=lagged, clip=lagged)
