"""Arrays that remember which of their axes is over runs."""

from typing import Any

import numpy as np


class OverRuns(np.ndarray):
    """A result's array with further axes after the runs'. Only `adasto.stats` sees a difference."""

    origin: tuple[tuple[int, ...], int] | None = None
    """The shape of the result's own array, and its axis of runs."""

    def __array_finalize__(self, parent: Any) -> None:
        self.origin = getattr(parent, "origin", None) if self.ndim > 1 else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return super().__array_wrap__(array, context) if array.ndim > 1 else np.asarray(array)[()]

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return np.asarray(part) if isinstance(part, OverRuns) and part.ndim < 2 else part

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _marked, (np.asarray(self), self.origin)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def marked(array: np.ndarray, axis: int) -> np.ndarray:
    """A view that knows its axis of runs, unless that is the last."""
    if array.ndim <= axis + 1:
        return np.asarray(array)
    return _marked(array, (array.shape, axis))


def run_axis(array: Any) -> int:
    """The last axis, unless the array was made from one of a result's."""
    if not isinstance(array, OverRuns) or array.origin is None or array.ndim < 2:
        return -1
    shape, axis = array.origin
    alike = [k for k, size in enumerate(array.shape) if size == shape[axis]]
    # Slices and arithmetic keep the order of the strides, and a transposition does not.
    strides = [abs(stride) for stride in array.strides]
    in_order = strides == sorted(strides, reverse=True)
    if len(alike) == 1:
        return alike[0]
    if not alike and array.shape[-1] != shape[-1]:  # the user has arranged it anew
        return -1
    if in_order and array.shape[: axis + 1] == shape[: axis + 1] and alike[0] == axis:
        return axis
    if in_order and array.shape == shape:
        return axis
    raise ValueError(
        f"Cannot tell which axis of shape {array.shape} is over the result's {shape[axis]:,} runs. "
        "Say so with axis=."
    )


def _marked(array: np.ndarray, origin: Any) -> OverRuns:
    view = array.view(OverRuns)
    view.origin = origin
    return view
