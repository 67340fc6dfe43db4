"""The labels along a result's axes: cells of the grid, and steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_MOST_DEFAULT_CHECKPOINTS = 64


def cell_label(grid: dict[str, np.ndarray], index: Sequence[Any]) -> str:
    """A cell's coordinates, such as `rate=0.1, name=adam`."""
    values = {name: axis[i].item() for (name, axis), i in zip(grid.items(), index, strict=True)}
    return ", ".join(f"{k}={v:.6g}" if type(v) is float else f"{k}={v}" for k, v in values.items())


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
        matches = np.isclose(
            values,
            wanted,
            rtol=1e-5,
            atol=1e-15 * np.abs(values[np.isfinite(values)]).max(initial=0),
        )
    if np.sum(matches) != 1:
        raise ValueError(f"There is no single {name}={wanted!r} among {values.tolist()}.")
    return int(np.argmax(matches))
