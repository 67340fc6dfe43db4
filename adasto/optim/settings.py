"""Checks of an optimizer's settings, wherever their values are known before compiling."""

from typing import Any

import jax

from adasto.arguments import is_traced, real_number, value_at


def first_value(name: str, setting: Any) -> float | None:
    """A number, or a schedule's first value; None if it is traced."""
    with jax.ensure_compile_time_eval():
        value = value_at(setting, 0)
    return None if is_traced(value) else real_number(name, value)


def require_non_negative(**settings: Any) -> None:
    for name, setting in settings.items():
        value = first_value(name, setting)
        if value is not None and value < 0:
            raise ValueError(f"{name} must not be negative, not {value:g}.")


def require_memory(name: str, setting: Any) -> None:
    """A factor that keeps part of an average. A schedule may start above 1, but a constant not."""
    require_non_negative(**{name: setting})
    value = None if callable(setting) else first_value(name, setting)
    if value is not None and value > 1:
        raise ValueError(f"{name} must not exceed 1, not {value:g}.")


def require_decay_below_one(step_name: str, step: Any, q: Any) -> None:
    first_step, first_q = first_value(step_name, step), first_value("q", q)
    if first_step is not None and first_q is not None and first_step * first_q >= 1:
        raise ValueError(
            f"{step_name} * q must stay below 1, or w can turn negative: "
            f"{step_name} = {first_step:g} and q = {first_q:g} give {first_step * first_q:g}."
        )


def require_a_denominator(**settings: Any) -> None:
    """The first lagged step divides by the root of the sum of these."""
    if all(first_value(name, setting) == 0 for name, setting in settings.items()):
        raise ValueError(
            f"{' and '.join(settings)} cannot both be 0: the first step would divide by 0."
        )
