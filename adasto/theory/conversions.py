"""Between the classical settings (α, β₂) and the paper's (γ, p, q). Both directions are derived."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.arguments import Setting, value_at, whole_number
from adasto.optim import settings
from adasto.optim.schedules import OneMinus, one_minus


def from_classical(
    alpha: Setting, beta2: Setting, *, steps: float, eps: Setting = 1e-7, v0: Setting = 0.1
) -> dict[str, Any]:
    """Arguments of `adasto.two_time_scale` that take the steps of `adasto.classical`.

    With S_0 = 1 and S_{n+1} = β₂ S_n + 1, w is v/S. S has no closed form for a general β₂, so it
    is tabulated for `steps` updates, and the schedules are NaN after them.
    """
    steps = whole_number("steps", steps, most=10**8)
    decays = np.asarray(jax.vmap(lambda count: one_minus(beta2, count))(jnp.arange(steps)), float)
    sums = np.ones(steps + 1)
    for n, decay in enumerate(decays):
        sums[n + 1] = sums[n] - decay * sums[n] + 1

    def total(count: Any) -> jax.Array:
        return jnp.asarray(sums).at[count].get(mode="fill", fill_value=jnp.nan)

    return {
        "gamma_theta": lambda count: value_at(alpha, count) / jnp.sqrt(total(count)),
        "gamma_w": lambda count: 1 / total(count + 1),
        "p": 1.0,
        "q": 1.0,
        "eps": lambda count: value_at(eps, count) / total(count),
        "w0": v0,
    }


def to_classical(
    gamma: Setting, p: Setting, q: Setting, *, eps: Setting = 1.0, w0: Setting = 1.0
) -> dict[str, Any]:
    """Arguments of `adasto.classical` that take the steps of `adasto.adaptive`.

    v is w divided by the weight γp of its latest term, and ε becomes a schedule, which makes the
    match exact.
    """
    if settings.first_value("p", p) == 0 or settings.first_value("gamma", gamma) == 0:
        raise ValueError("With gamma·p = 0, w ignores the gradients, which no classical form does.")

    def weight(count: Any) -> Any:
        """Of the term that entered w at `count`. w0 is given the first one's."""
        count = jnp.maximum(count, 0)
        return value_at(gamma, count) * value_at(p, count)

    def decay(count: Any) -> Any:
        kept = 1 - value_at(gamma, count) * value_at(q, count)
        return 1 - kept * weight(count - 1) / weight(count)

    return {
        "alpha": lambda count: value_at(gamma, count) / jnp.sqrt(weight(count - 1)),
        "beta2": OneMinus(decay),
        "eps": lambda count: value_at(eps, count) / weight(count - 1),
        "v0": value_at(w0, 0) / weight(0),
    }
