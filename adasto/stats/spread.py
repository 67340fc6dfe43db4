"""How runs are spread: the weight of a tail, and the covariance of parameters."""

import math
from typing import Any

import jax
import numpy as np
import scipy.special

from adasto.arguments import real_number, whole_number
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats import means
from adasto.stats.estimate import Estimate, Interval, assembled, tail
from adasto.stats.samples import Row, from_array, read

_FEWEST_EXTREMES = 10
_FAR_FROM_ZERO = 4
"""Interquartile ranges beyond which values are taken to have a constant added."""
_MOST_COORDINATES = 512


def tail_index(
    source: Any,
    metric: str | None = None,
    *,
    step: Any = None,
    top: int | None = None,
    center: float | None = None,
    confidence: float = 0.95,
    survivors: bool = False,
    frozen: bool = False,
    axis: int | None = None,
) -> Estimate:
    """Hill's estimate of α in P(|value − center| > t) ∝ t^−α. Moments below α are finite.

    The interval covers the average index beyond the `top` most extreme runs' threshold, which for
    a power law is α. A light tail's index keeps growing as `top` shrinks.

    Args:
        top: the number of extreme runs to use. By default 0.7·√runs.
        center: what distances are measured from, such as the lowest loss. By default the
            interval holds both the estimate from 0 and that from the median.
        source, metric, step, confidence, survivors, frozen, axis: as in `mean`.
    """
    sample = read(source, metric, step, axis=axis, frozen=frozen)
    center = None if center is None else real_number("center", center)
    if top is not None:
        top = whole_number("top", top, most=sample.values.shape[-1] - 1)

    def hill(row: Row, miss: float, center: float) -> list[Interval]:
        sizes = np.abs(row.values.astype(float) - center)
        count = top or math.ceil(0.7 * math.sqrt(len(sizes)))
        if not 0 < count < len(sizes):
            return [Interval(math.nan, 0, note="too few runs")]
        largest = np.partition(sizes, -count - 1)[-count - 1 :]
        if largest[0] == 0 or np.sum(largest == largest.max()) > max(1, count / 4):
            return [Interval(math.nan, 0, note="the extreme runs are tied, so they show no tail")]
        logs = np.log(largest[1:] / largest[0])
        index, dispersion = 1 / logs.mean(), logs.var() / logs.mean() ** 2  # a power law's is 1
        if row.diverged:  # its tail is heavier than any power law's
            return [Interval(math.nan, 0, note=means.survivors_note(index))]
        if top is None and count < _FEWEST_EXTREMES:
            return [Interval(index, 0, note="too few runs: 166 would do")]
        # So few runs tend to understate the dispersion, so two of its standard errors are added.
        size = count / max(1, dispersion + 4 / count**0.5)
        low, high = scipy.special.gammaincinv(size, miss), scipy.special.gammainccinv(size, miss)
        note = "the tail is no power law" * bool(abs(math.log(dispersion or 1)) > 6 / count**0.5)
        return [Interval(index, index * low / size, index * high / size, note)]

    def from_either(row: Row, miss: float) -> list[Interval]:
        if center is not None or not len(row.values):
            return hill(row, miss, center or 0)
        first, median, third = np.quantile(row.values.astype(float), [0.25, 0.5, 0.75])
        (plain,), (shifted,) = hill(row, miss, 0), hill(row, miss, median)
        chosen = shifted if abs(median) > _FAR_FROM_ZERO * (third - first) else plain
        if plain.low <= shifted.value <= plain.high:
            return [chosen]
        ends = min(plain.low, shifted.low), max(plain.high, shifted.high)
        return [Interval(chosen.value, *ends, chosen.note or "it depends on `center`: give one")]

    return sample.estimate("tail index", from_either, confidence, survivors=survivors)


def covariance(
    source: Any,
    *,
    confidence: float = 0.95,
    simultaneous: bool = False,
    survivors: bool = False,
    frozen: bool = False,
    axis: int | None = None,
) -> Estimate:
    """The covariance over runs of the last parameters, along the axes "row" and "column".

    Each entry's interval is `mean`'s, for the products of deviations.

    Args:
        source: a result, or an array of vectors such as `result.data["average"].sel(step=100)`.
        confidence, simultaneous, survivors, frozen, axis: as in `mean`.
    """
    values, coords, labels = (
        _parameters(source, frozen)
        if isinstance(source, Result)
        else _vectors(source, axis, frozen)
    )
    if (size := len(labels)) > _MOST_COORDINATES:
        raise ValueError(
            f"{size:,} coordinates are over the limit of {_MOST_COORDINATES}: pass some."
        )
    if clash := {"row", "column"} & coords.keys():
        raise ValueError(f"A covariance needs the axis name {clash.pop()!r}. Choose a cell first.")
    cells = list(np.ndindex(values.shape[:-2]))
    miss = tail(confidence, len(cells) * size * (size + 1) // 2 if simultaneous else 1)
    entries, failed = [], ~np.isfinite(values).all(axis=-2)
    for cell in cells:
        alive = values[cell][:, ~failed[cell]].astype(float, order="C")
        count = alive.shape[1]
        alive -= alive.sum(axis=1, keepdims=True) / max(1, count)
        row, table = Row(alive, unknown=0 if survivors else int(failed[cell].sum())), {}
        skewed = list(map(means.is_skewed, alive))
        for i, j in np.ndindex(size, size):
            if i <= j:
                found = means.of_products(alive[i], alive[j], miss, skewed[i] or skewed[j])
                table[i, j] = means.with_diverged(found, row)
            entries.append(table[min(i, j), max(i, j)])
    return assembled(
        entries,
        coords | {"row": labels, "column": labels},
        confidence=confidence,
        runs=values.shape[-1],
        name="covariance" + " of the survivors" * survivors,
        diverged=failed.sum(axis=-1)[..., None, None],
        simultaneous=simultaneous,
    )


def _parameters(result: Result, frozen: bool) -> tuple[np.ndarray, dict[str, Any], np.ndarray]:
    """Over (*grid, coordinate, run), with the grid and the coordinates' names."""
    shape, leaves = result.status.shape, jax.tree.leaves_with_path(result.params)
    if not frozen and np.any((result.status != Status.DIVERGED) & (result.ended_at < result.steps)):
        raise ValueError("Some runs stopped early. Pass frozen=True to use where they stopped.")
    flat = np.concatenate([np.asarray(x).reshape(*shape, -1) for _, x in leaves], axis=-1)
    flat = np.where((result.status == Status.DIVERGED)[..., None], np.nan, flat)
    values = from_array(flat, axis=-2).values
    if len(leaves) == 1 or values.shape[-2] > _MOST_COORDINATES:
        return values, result.grid, np.arange(values.shape[-2])
    names = [
        f"{jax.tree_util.keystr(path, simple=True, separator='.')}{list(index) or ''}"
        for path, leaf in leaves
        for index in np.ndindex(leaf.shape[len(shape) :])
    ]
    return values, result.grid, np.array(names)


def _vectors(array: Any, axis: int | None, frozen: bool) -> tuple[np.ndarray, Any, np.ndarray]:
    sample = from_array(array, axis, frozen=frozen)
    if not sample.coords:
        return sample.values[None], {}, np.arange(1)
    *others, (_, labels) = sample.coords.items()
    return sample.values, dict(others), labels
