"""When `stop` fired. Runs still going at the last step are censored there.

A run that diverged, or that rounding held in place, is known neither to have stopped nor to have
stayed. The intervals here hold whichever way such runs would have gone.
"""

from typing import Any

import numpy as np

from adasto.arguments import fraction, whole_number
from adasto.results.labels import log_spaced
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats.binomial import share
from adasto.stats.estimate import Estimate, tail
from adasto.stats.location import order_statistics
from adasto.stats.samples import require_result


def stopped(result: Result, *, confidence: float = 0.95) -> Estimate:
    """The probability that `stop` fires by the last step. Its value counts stopped runs alone."""
    hits, diverged, unresolved = (counts[..., 0] for counts in _counts(result, None))
    runs = result.status.shape[-1]
    return share(
        hits,
        runs,
        confidence,
        unknown=diverged + unresolved,
        value=hits / runs,
        name=f"probability of stopping by step {result.steps:,}",
        coords=result.grid,
        diverged=diverged,
        unresolved=unresolved,
    )


def survival(
    result: Result, at: Any = None, *, confidence: float = 0.95, simultaneous: bool = False
) -> Estimate:
    """The probability that `stop` has not fired by each step of `at` (default: log-spaced).

    With censoring at the last step only, this is the Kaplan–Meier curve, and its intervals are
    exact. With `simultaneous` they all hold together. In the value, a diverged run has not stopped.
    """
    require_result(result)
    chosen = log_spaced(result.steps) if at is None else np.ravel(at)
    steps = np.array([whole_number("A step of at", n, least=0, most=result.steps) for n in chosen])
    hits, diverged, unresolved = _counts(result, steps)
    runs, unknown = result.status.shape[-1], diverged + unresolved
    with np.errstate(invalid="ignore"):
        value = (runs - hits - unresolved) / (runs - unresolved)
    curve = share(
        runs - hits - unknown,
        runs,
        confidence,
        unknown=unknown,
        value=value,
        simultaneous=simultaneous,
        name="probability of not having stopped",
        coords=result.grid | {"step": steps},
        diverged=diverged,
        unresolved=unresolved,
    )
    return curve.sel(step=steps[0]) if at is not None and np.ndim(at) == 0 else curve


def escape_time(result: Result, q: float = 0.5, *, confidence: float = 0.95) -> Estimate:
    """A quantile of the step at which `stop` fires. It is infinite, "unreached", past the end."""
    _, diverged, unresolved = (counts[..., 0] for counts in _counts(result, None))
    q, miss = fraction("q", q), tail(confidence)
    latest = np.where(result.status == Status.STOPPED, result.ended_at, np.inf)
    # The earliest that each run could have stopped, given what was seen of it.
    earliest = np.where(result.status == Status.UNRESOLVED, 1, result.ended_at)
    earliest = earliest + (result.status == Status.COMPLETED)
    value, low, high = np.empty((3, *result.status.shape[:-1], 1))
    for index in np.ndindex(result.status.shape[:-1]):
        value[index], _, high[index], _ = order_statistics(latest[index], [q], miss)[0]
        low[index] = max(1, order_statistics(earliest[index], [q], miss)[0].low)
    return Estimate(
        value[..., 0],
        low[..., 0],
        high[..., 0],
        confidence,
        result.status.shape[-1],
        f"{q:g} quantile of the stopping step",
        result.grid,
        diverged,
        unresolved,
        horizon=result.steps,
    )


def _counts(result: Result, steps: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """How many runs had stopped, had diverged and are unresolved, over (*grid, step)."""
    require_result(result)
    if not result.has_stop:
        raise ValueError("This statistic is about `stop`, and the study was run without one.")
    steps = np.array([result.steps]) if steps is None else steps
    counts = np.zeros((3, *result.status.shape[:-1], len(steps)), int)
    for index in np.ndindex(result.status.shape[:-1]):
        status, ended_at = result.status[index], result.ended_at[index]
        for kind, ended in enumerate((Status.STOPPED, Status.DIVERGED)):
            counts[(kind, *index)] = np.searchsorted(
                np.sort(ended_at[status == ended]), steps, "right"
            )
        counts[(2, *index)] = np.count_nonzero(status == Status.UNRESOLVED)
    return tuple(counts)
