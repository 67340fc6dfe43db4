"""Where runs went, and whether they stayed."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from adasto.arguments import positive_number
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats.binomial import share
from adasto.stats.estimate import Estimate
from adasto.stats.samples import from_metric, last_checkpoint, require_result

_OTHERS = ("elsewhere", "unresolved", "diverged")
_LONE_RADIUS = 0.25


def reached(result: Result, points: Any, *, radius: float | None = None) -> np.ndarray:
    """The name of the nearest point within `radius` of each run's last parameters.

    `points` is a problem with known critical points, a list of `adasto.CriticalPoint`, or a dict
    from names to parameters. By default a point's radius is a third of its distance to the nearest
    other point, or 0.25 if it is the only one.

    Other runs are "elsewhere" or "diverged". A run that rounding held
    in place is "unresolved", unless its point is known to be a minimum.
    """
    names, labels = _label(result, points, radius)
    return names[labels]


def destinations(
    result: Result, points: Any, *, radius: float | None = None, confidence: float = 0.95
) -> Estimate:
    """The probability of each outcome of `reached`, along the axis "destination".

    The intervals are exact, and allow an unresolved run to belong to any outcome.
    """
    names, labels = _label(result, points, radius)
    counts = np.apply_along_axis(lambda row: np.bincount(row, minlength=len(names)), -1, labels)
    unknown = counts[..., names == "unresolved"] * (names != "unresolved")
    return share(
        counts,
        labels.shape[-1],
        confidence,
        unknown=unknown,
        value=counts / labels.shape[-1],
        name="probability of ending at",
        coords=result.grid | {"destination": names},
        unresolved=unknown,
    )


def staying(
    result: Result,
    metric: str,
    *,
    trust_stuck: bool = False,
    confidence: float = 0.95,
    simultaneous: bool = False,
) -> Estimate:
    """The probability of being inside a set at every step from each checkpoint to the last.

    Record the metric as `adasto.last_step(lambda state: distance(state.params) > delta)`. Tending
    to 1 for every delta is what almost-sure convergence looks like. A diverged run has left.
    A stopped run was not watched to the end, and rounding may be all that holds a stuck one:
    both are unresolved. Pass `trust_stuck=True` if the set surrounds a minimum.
    The intervals are exact, and with `simultaneous` they all hold together.
    """
    sample = from_metric(result, metric, last_checkpoint(result), frozen=True, ever=True)
    last_outside, diverged = result.metrics[metric][..., -1], ~np.isfinite(sample.values)
    if last_outside.dtype.kind != "i":
        raise ValueError(f"staying needs a metric made by adasto.last_step, and {metric!r} is not.")
    unwatched = (result.status != Status.DIVERGED) & (result.ended_at < result.checkpoints[-1])
    doubtful = unwatched | (result.stuck & (not trust_stuck))
    steps = result.checkpoints[result.checkpoints > 0]

    def inside_from(runs: np.ndarray) -> np.ndarray:
        last = np.where(runs & ~diverged, last_outside, np.iinfo(last_outside.dtype).max)
        return np.apply_along_axis(np.searchsorted, -1, np.sort(last), steps)

    unknown = inside_from(doubtful)
    return share(
        inside_from(~doubtful),
        diverged.shape[-1],
        confidence,
        unknown=unknown,
        simultaneous=simultaneous,
        name=f"probability of staying through step {steps[-1]:,}",
        coords=result.grid | {"step": steps},
        diverged=diverged.sum(axis=-1, keepdims=True),
        unresolved=unknown,
    )


def _label(result: Result, points: Any, radius: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The names of all outcomes, and each run's position among them."""
    require_result(result)
    points, shape = _listed(points), result.status.shape
    radius = None if radius is None else positive_number("radius", radius)
    elsewhere, unresolved, diverged = range(len(points), len(points) + len(_OTHERS))
    labels, nearest = np.full(shape, elsewhere), np.full(shape, np.inf)
    views: dict[Any, Any] = {}
    with np.errstate(all="ignore"):  # diverged runs hold NaN
        for number, point in enumerate(points):
            view = point.invariant or _itself
            if view not in views:
                views[view] = view(jax.tree.map(np.asarray, result.params))
            distance = _distance(views[view], view(point.params), len(shape))
            labels[distance <= nearest] = number
            nearest = np.fmin(nearest, distance)
    radii = np.zeros(len(points) + 1)
    for number in np.flatnonzero(np.bincount(labels.ravel())[: len(points)]).tolist():
        template = views[points[number].invariant or _itself]
        radii[number] = radius or _own_radius(points, number, template, len(shape))
    labels[~(nearest <= radii[labels])] = elsewhere
    minima = [number for number, point in enumerate(points) if point.kind == "minimum"]
    labels[result.stuck & ~np.isin(labels, [*minima, elsewhere])] = unresolved
    labels[(result.status == Status.UNRESOLVED) & ~np.isin(labels, minima)] = unresolved
    labels[result.status == Status.DIVERGED] = diverged
    return np.array([*(point.name for point in points), *_OTHERS]), labels


def _own_radius(points: list[Any], number: int, runs: Any, leading: int) -> float:
    """`runs` are the parameters as the point's invariant shows them, and give it its shape."""
    view = points[number].invariant or _itself
    here = jax.tree.map(
        lambda x, own: np.broadcast_to(np.asarray(own, float), x.shape[leading:]),
        runs,
        view(points[number].params),
    )
    gaps = [float(_distance(here, view(other.params), 0)) for other in points]
    return min((gap / 3 for gap in gaps if gap > 0), default=_LONE_RADIUS)


def _listed(points: Any) -> list[Any]:
    if isinstance(points, Mapping):
        points = [
            SimpleNamespace(name=str(name), kind=None, params=params, invariant=None)
            for name, params in points.items()
        ]
    points = list(getattr(points, "critical_points", points))
    if not points or not all(hasattr(point, "kind") for point in points):
        raise ValueError("There are no known points: give a dict from names to parameters.")
    if len({*(point.name for point in points), *_OTHERS}) < len(points) + len(_OTHERS):
        raise ValueError(f"The points need different names, other than {', '.join(_OTHERS)}.")
    return points


def _itself(params: Any) -> Any:
    return params


def _distance(params: Any, point: Any, leading: int) -> Any:
    def squares(runs: np.ndarray, target: Any) -> np.ndarray:
        if np.shape(target) not in ((), runs.shape[leading:]):
            raise ValueError(
                f"A point has shape {np.shape(target)}, params {runs.shape[leading:]}."
            )
        gaps = (runs - np.asarray(target, float)).reshape(
            *runs.shape[:leading], math.prod(runs.shape[leading:])
        )
        return np.einsum("...k,...k", gaps, gaps)

    return np.sqrt(sum(jax.tree.leaves(jax.tree.map(squares, params, point))))
