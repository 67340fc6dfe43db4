"""Whether `build` would take the same branches in every cell.

An `if` on a traced float raises, and so shows itself. One behind `isinstance(x, float)` or a `try`
does not, and may single out a cell that no plain trace visits.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def branches_differ(
    build: Callable[[dict[str, Any]], Any], cell: dict[str, Any], axes: dict[str, np.ndarray]
) -> bool:
    """Whether `build` looks up a float of `cell`, or makes a comparison that the cells split on."""
    differences: list[bool] = []
    build(cell | {name: _Watched(cell[name], values, differences) for name, values in axes.items()})
    return any(differences)


def _compared(test: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def compare(self: _Watched, other: Any) -> Any:
        if isinstance(other, int | float):
            others = other.axis[:, None] if isinstance(other, _Watched) else other
            outcomes = test(self.axis, others)
            self.differences.append(bool(outcomes.any() != outcomes.all()))
        return test(self.real, other.real if isinstance(other, _Watched) else other)

    return compare


def _computed(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compute(self: _Watched, *others: Any) -> Any:
        value = operation(self.real, *(x.real if isinstance(x, _Watched) else x for x in others))
        if type(value) is not float or any(isinstance(x, _Watched) for x in others):
            return value
        with np.errstate(all="ignore"):
            return _Watched(value, operation(self.axis, *others), self.differences)

    return compute


class _Watched(float):
    """A float that notes each comparison whose outcome varies along its axis."""

    axis: np.ndarray
    differences: list[bool]

    def __new__(cls, value: float, axis: np.ndarray, differences: list[bool]) -> _Watched:
        self = super().__new__(cls, value)
        self.axis, self.differences = axis, differences
        return self

    __lt__, __le__ = _compared(operator.lt), _compared(operator.le)
    __gt__, __ge__ = _compared(operator.gt), _compared(operator.ge)
    __eq__, __ne__ = _compared(operator.eq), _compared(operator.ne)
    __abs__, __neg__ = _computed(operator.abs), _computed(operator.neg)
    __add__ = __radd__ = _computed(operator.add)
    __mul__ = __rmul__ = _computed(operator.mul)
    __sub__, __rsub__ = _computed(operator.sub), _computed(lambda x, y: y - x)
    __truediv__, __rtruediv__ = _computed(operator.truediv), _computed(lambda x, y: y / x)
    __pow__, __rpow__ = _computed(operator.pow), _computed(lambda x, y: y**x)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        self.differences.append(len(self.axis) > 1)
        return hash(self.real)
