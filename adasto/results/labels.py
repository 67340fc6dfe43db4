"""The labels along a result's axes: cells of the grid, and steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_DEFAULT_CHECKPOINTS = 64
_DIGITS = 6


def cell_label(grid: dict[str, np.ndarray], index: Sequence[Any]) -> str:
    """A cell's coordinates, such as `rate=0.1, name=adam`."""
    pairs = zip(grid.items(), index, strict=True)
    return ", ".join(f"{name}={label(axis, place)}" for (name, axis), place in pairs)


def label(axis: np.ndarray, place: int, digits: int = _DIGITS) -> str:
    """One value of an axis, with enough digits to tell it from the others and from 1."""
    value = axis[place].item()
    if type(value) is not float or not np.isfinite(value):
        return str(value)
    with np.errstate(over="ignore"):
        gaps = np.abs(np.append(axis, 1) - value)
    nearest = gaps[gaps > 0].min(initial=np.inf)
    texts = (f"{value:.{count}g}" for count in range(digits, 18))
    return next(text for text in texts if abs(float(text) - value) <= nearest / 200)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def locate(
    grid: dict[str, np.ndarray], coordinates: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, np.ndarray]]:
    """The array index of some coordinates, and the axes that it leaves."""
    if unknown := coordinates.keys() - grid.keys():
        raise ValueError(f"The axes are {list(grid)}, not {sorted(unknown)}.")
    index = tuple(
        _position(name, values, coordinates[name]) if name in coordinates else slice(None)
        for name, values in grid.items()
    )
    return index, {name: values for name, values in grid.items() if name not in coordinates}


def log_spaced(steps: int) -> np.ndarray:
    """Up to 64 steps, with every power of ten and the last step.

    The density halves as `steps` grows, so the checkpoints of a longer study are among those of
    a shorter one, and the shorter one can be extended.
    """
    per_decade = 64
    while True:
        exponents = np.arange(int(np.log10(steps) * per_decade) + 1) / per_decade
        at = np.unique(np.append(np.round(10**exponents), steps)).astype(np.int64)
        if len(at) <= _MOST_DEFAULT_CHECKPOINTS:
            return at
        per_decade //= 2


def with_step(steps: np.ndarray, step: int) -> np.ndarray:
    """Increasing steps with one more, unless it is there. `np.union1d` would hash them all."""
    place = int(np.searchsorted(steps, step))
    return steps if step in steps[place : place + 1] else np.insert(steps, place, step)


def _position(name: str, values: np.ndarray, wanted: Any) -> int:
    matches = values == wanted
    if not np.any(matches) and values.dtype.kind == "f" and not isinstance(wanted, str):
        # np.logspace rarely gives exactly the number that a user types, or that a label shows.
        scale = np.abs(values[np.isfinite(values)]).max(initial=0)
        matches = np.isclose(values, wanted, rtol=1e-5, atol=1e-15 * scale)
        for place in np.flatnonzero(matches):
            matches[place] = _is_spelling_of(wanted, values, place, scale)
    if np.sum(matches) != 1:
        raise ValueError(f"There is no single {name}={wanted!r} among {values.tolist()}.")
    return int(np.argmax(matches))


def _is_spelling_of(wanted: Any, values: np.ndarray, place: Any, scale: float) -> bool:
    """Whether a number is a value of an axis but for arithmetic's rounding, or a label's."""
    value = values[place]
    if getattr(wanted, "dtype", None) == np.float32:
        return bool(np.float32(value) == wanted)
    # The 0 of a linear axis carries the rounding of its large values.
    slack = 1e-15 * scale if wanted == 0 else 1e-13 * abs(value)
    labels = (float(label(values, place, digits)) for digits in range(_DIGITS, 14))
    return bool(abs(value - wanted) <= slack) or wanted in labels
