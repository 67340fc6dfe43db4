"""The quantities in the proof of Theorem 1, as metrics for `adasto.Record`. All are derived."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adasto.arguments import Setting, is_traced, real_number, value_at
from adasto.engine.step.record import Metric, Running, running_sum
from adasto.engine.step.stepper import State
from adasto.optim.recursion import AdaptiveState
from adasto.pytrees import only_node


def second_moment(opt_state: Any) -> Any:
    """w, from the state of an optimizer that contains one of adasto's."""
    return only_node(opt_state, AdaptiveState, "optimizer of adasto").w


def lyapunov(*, eps: Any = 1.0, p_max: Any = 1.0) -> Metric:
    """V = Σ(w + ε) + a f² + b f Σ sqrt(w + ε), which falls along the limit flow when f > 0.

    `p_max` bounds p_n. The weights b = 2 p_max + 1 and a = b p_max / 2 meet the proof's
    conditions b > 2 p_max and 2a ≥ b p_max.
    """
    if not is_traced(p_max) and real_number("p_max", p_max) < 0:
        raise ValueError(f"p_max must not be negative, not {p_max}.")
    b = 2 * p_max + 1

    def metric(state: State) -> Any:
        shifted, f = jax.tree.map(lambda w: w + eps, second_moment(state.opt_state)), state.loss
        roots = optax.tree.sum(jax.tree.map(jnp.sqrt, shifted))
        return optax.tree.sum(shifted) + b * p_max / 2 * f**2 + b * f * roots

    return metric


def gradient_series(gamma: Setting) -> Running:
    """Σ γ_{n+1} ‖∇f(θ_n)‖₁² over every step n ≥ 1. Under Theorem 1 it converges."""
    return running_sum(lambda s: value_at(gamma, s.step) * optax.tree.norm(s.grad, ord=1) ** 2)


def w_series(gamma: Setting, q: Setting = 1.0) -> Running:
    """Σ γ_{n+1} q_n ‖w_n‖₁ over every step n ≥ 1. Under Theorem 1 it converges."""

    def term(state: State) -> Any:
        total = optax.tree.sum(second_moment(state.opt_state))
        return value_at(gamma, state.step) * value_at(q, state.step) * total

    return running_sum(term)
