"""The assertions. Each returns its estimate, and judges every cell of a grid."""

import dataclasses
from typing import Any

import numpy as np

from adasto import stats
from adasto.arguments import fraction, positive_number
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats.samples import from_array, from_metric, read, require_result
from adasto.testing.verdict import Claim

_ERROR_RATE = 1e-3


def assert_probability(
    event: Any,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    result: Result | None = None,
    error_rate: float = _ERROR_RATE,
) -> stats.Estimate:
    """The probability of an event, given as one boolean per run, lies in a range.

    Pass the `result` it came from to have cells named and the replay spelled out. `event` may
    also be an estimate, as from `tail_probability`; the error rate is then its own, which is
    (1 − confidence)/2.
    """
    __tracebackhide__ = True
    claim = Claim(at_least, at_most, error_rate)
    if isinstance(event, stats.Estimate):
        claim = dataclasses.replace(claim, error_rate=round((1 - event.confidence) / 2, 12))
        return claim.judge(event, None, None)
    estimate, booleans = stats.probability(event, claim.confidence), from_array(event).values
    if result is not None:
        if booleans.shape != result.status.shape:
            raise ValueError(
                f"event has shape {booleans.shape}, and the runs {result.status.shape}."
            )
        estimate = dataclasses.replace(estimate, coords=result.grid)
    return claim.judge(estimate, result, lambda cell: booleans[cell])


def assert_converges(
    result: Result,
    to: Any = None,
    *,
    within: float,
    probability: float = 0.99,
    error_rate: float = _ERROR_RATE,
) -> stats.Estimate:
    """With at least this probability, a run ends `within` a distance of where it should.

    `to` is parameters, or a problem, whose known minima all count. Without it, `within` bounds the
    gradient's norm at the last checkpoint. A diverged run has not converged.
    """
    __tracebackhide__ = True
    require_result(result)
    claim = Claim(fraction("probability", probability), None, error_rate)
    within = positive_number("within", within)
    if to is None:
        last = result.checkpoints[-1] if len(result.checkpoints) else None
        near = from_metric(result, "grad_norm_sq", last).values <= within**2
        goal = "a zero gradient"
    elif hasattr(to, "critical_points"):
        minima = [point for point in to.critical_points if point.kind == "minimum"]
        names = stats.reached(result, minima, radius=within)
        near, goal = np.isin(names, [point.name for point in minima]), "a minimum"
    else:
        # A run that rounding holds at its target has arrived.
        names = stats.reached(result, {"target": to}, radius=within)
        near, goal = np.isin(names, ["target", "unresolved"]), "the target"
    diverged = result.status == Status.DIVERGED
    estimate = dataclasses.replace(
        stats.probability(near & ~diverged, claim.confidence),
        name=f"probability of ending within {within:g} of {goal}",
        coords=result.grid,
        diverged=diverged.sum(axis=-1),
    )
    return claim.judge(estimate, result, lambda cell: near[cell])


def assert_escapes(
    result: Result, *, probability: float = 0.99, error_rate: float = _ERROR_RATE
) -> stats.Estimate:
    """With at least this probability, `stop` fires by the last step. Diverging is not escaping."""
    __tracebackhide__ = True
    claim = Claim(fraction("probability", probability), None, error_rate)
    estimate = stats.stopped(result, confidence=claim.confidence)
    return claim.judge(estimate, result, lambda cell: result.status[cell] == Status.STOPPED)


def assert_mean(
    source: Any,
    metric: str | None = None,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    step: Any = None,
    error_rate: float = _ERROR_RATE,
) -> stats.Estimate:
    """A mean lies in a range, and no run diverged.

    `source` is an array with runs last, or a result, whose `metric` is read at `step` (default:
    the loss at the last checkpoint). The error rate is that of Student's interval.
    """
    __tracebackhide__ = True
    claim = Claim(at_least, at_most, error_rate)
    result = source if isinstance(source, Result) else None
    if result is not None and step is None and len(result.checkpoints):
        step = result.checkpoints[-1]
    estimate = stats.mean(source, metric, step=step, confidence=claim.confidence)
    values = read(source, metric, step).values
    return claim.judge(estimate, result, lambda cell: values[cell], tolerate_divergence=False)


def assert_lower(
    first: Result,
    second: Result,
    metric: str = "loss",
    *,
    by: float = 0,
    error_rate: float = _ERROR_RATE,
) -> stats.Estimate:
    """At the last checkpoint, the first's mean is lower than the second's `by` at least so much.

    The runs are paired as in `stats.compare`, and none may have diverged.
    """
    __tracebackhide__ = True
    claim = Claim(None, 0 - by, error_rate)
    estimate = stats.compare(first, second, metric, confidence=claim.confidence).difference
    step = first.checkpoints[-1]
    gaps = from_metric(first, metric, step).values - from_metric(second, metric, step).values
    named = first if first.grid or not second.grid else second
    try:
        return claim.judge(estimate, named, lambda cell: gaps[cell], tolerate_divergence=False)
    except AssertionError as failure:
        means = (stats.mean(result, metric, step=step) for result in (first, second))
        failure.add_note("Replay it with each optimizer.\nFirst: {}\nSecond: {}".format(*means))
        raise


def assert_rate(
    result: Result,
    metric: str = "grad_norm_sq",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    error_rate: float = _ERROR_RATE,
    **fit: Any,
) -> stats.Estimate:
    """The exponent of `stats.rate`, which takes `fit`, lies in a range, and no run diverged.

    Falling at least as fast as 1/√n is `at_most=-0.5`. The error rate is the bootstrap's.
    """
    __tracebackhide__ = True
    claim = Claim(at_least, at_most, error_rate)
    estimate = stats.rate(result, metric, confidence=claim.confidence, **fit)
    last = result.metrics[metric][..., -1]
    return claim.judge(estimate, result, lambda cell: last[cell], tolerate_divergence=False)
