"""Arrays that remember which of their axes is over runs."""

from typing import Any, NamedTuple

import numpy as np


class Origin(NamedTuple):
    """The result's own array, from which another was made."""

    shape: tuple[int, ...]
    axis: int
    diverged: np.ndarray | None
    """Over its leading axes. None if no run diverged."""


class OverRuns(np.ndarray):
    """A result's array with further axes after the runs'. Only `adasto.stats` sees a difference."""

    origin: Origin | None = None

    def __array_finalize__(self, parent: Any) -> None:
        self.origin = getattr(parent, "origin", None) if self.ndim > 1 else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return super().__array_wrap__(array, context) if array.ndim > 1 else np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return np.asarray(part) if isinstance(part, OverRuns) and part.ndim < 2 else part

    def reshape(self, *shape: Any, **options: Any) -> Any:
        new = super().reshape(*shape, **options)
        keeps_runs = self.origin and self.origin.shape[self.origin.axis] in new.shape
        return new if keeps_runs else np.asarray(new)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _marked, (np.asarray(self), self.origin)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def marked(array: np.ndarray, axis: int, diverged: np.ndarray | None) -> np.ndarray:
    """A view that knows its axis of runs, unless that is the last."""
    if array.ndim <= axis + 1:
        return np.asarray(array)
    return _marked(array, Origin(array.shape, axis, diverged))


def run_axis(array: Any) -> int:
    """The last axis, unless the array was made from one of a result's."""
    if not isinstance(array, OverRuns) or array.origin is None:
        return -1
    shape, axis, _ = array.origin
    # Slices and arithmetic keep the order of the strides, and a transposition does not.
    strides = [abs(step) for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    in_order = strides == sorted(strides, reverse=True)
    if in_order and array.shape[: axis + 1] == shape[: axis + 1]:
        return axis
    if len(alike := [k for k, size in enumerate(array.shape) if size == shape[axis]]) == 1:
        return alike[0]
    if in_order and array.ndim == len(shape):
        return axis
    raise ValueError(
        f"Cannot tell which axis of shape {array.shape} is over the result's {shape[axis]:,} runs. "
        "Say so with axis=."
    )


def diverged_entries(array: Any) -> Any:
    """Which entries are of diverged runs, as far as an array of its first shape can tell."""
    origin = array.origin if isinstance(array, OverRuns) else None
    if origin is None or origin.diverged is None or array.shape != origin.shape:
        return False
    return origin.diverged.reshape(
        origin.diverged.shape + (1,) * (array.ndim - origin.diverged.ndim)
    )


def _marked(array: np.ndarray, origin: Origin | None) -> OverRuns:
    view = array.view(OverRuns)
    view.origin = origin
    return view
