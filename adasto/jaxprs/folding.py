"""Arithmetic on constants, done in NumPy for all the cells of a grid at once.

Python computes `1 - decay` itself when `decay` is a float, and JAX records it when `decay` is
traced. Folding both leaves the same equations, so the two traces can be compared.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

LARGEST_SETTING = 1024
"""Float arrays up to this size may differ between the cells that run together."""

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "cos": np.cos,
    "div": np.divide,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "tanh": np.tanh,
    "sub": np.subtract,
    "convert_element_type": np.positive,
    "copy": np.positive,
}
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
FOLDED = frozenset({*_ELEMENTWISE, *_RESHAPES, "integer_pow", "concatenate", "stack"})


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Known:
    """A float array whose value is known when tracing ends."""

    values: np.ndarray
    """In float64, over (cell, *shape), or over (cell,) for one number repeated. A value that
    the cells share has one row."""
    shape: tuple[int, ...]
    dtype: np.dtype
    from_grid: bool = False
    """Whether it stands for a Python float that was computed from a grid's."""

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> Known:
        return cls(np.array(value, np.float64)[None], np.shape(value), dtype)

    @property
    def is_uniform(self) -> bool:
        return self.values.ndim == 1

    def rounded(self) -> np.ndarray:
        """The values as the program will see them."""
        with np.errstate(over="ignore"):
            return self.values.astype(self.dtype).astype(np.float64)

    def in_full(self) -> Known:
        """With a repeated number written out."""
        return dataclasses.replace(self, values=_spread(self.values, self.shape))


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def fold(equation: Any, inputs: Sequence[Any]) -> Known | None:
    """The output of one of the `FOLDED` equations, if its inputs are known and it is small."""
    if not all(type(x) in (Known, core.Literal) for x in inputs):
        return None
    name, params, output = equation.primitive.name, equation.params, equation.outvars[0].aval
    if not is_float(output.dtype):
        return None
    known = [x if type(x) is Known else Known.of(x.val, np.dtype(float)) for x in inputs]
    from_grid = output.weak_type and any(x.from_grid for x in known)
    arrays = [x.values if from_grid else x.rounded() for x in known]
    if name in ("concatenate", "stack") or not all(x.is_uniform for x in known):
        if not 0 < math.prod(output.shape) <= LARGEST_SETTING:
            return None
        arrays = [_spread(array, x.shape) for array, x in zip(arrays, known, strict=True)]
    with np.errstate(all="ignore"):
        values = _evaluate(name, params, arrays, output.shape)
    return None if values is None else Known(values, output.shape, output.dtype, from_grid)


def _evaluate(
    name: str, params: dict[str, Any], arrays: list[np.ndarray], shape: tuple[int, ...]
) -> np.ndarray | None:
    first = arrays[0]
    if name in _RESHAPES:
        if first.ndim == 1:
            return first
        axes = list(params.get("broadcast_dimensions") or params.get("dimensions") or ())
        same_order = axes == sorted(axes) and first[0].size == math.prod(shape)
        return first.reshape(-1, *shape) if same_order else None
    if name == "integer_pow":
        return first ** float(params["y"])
    if name in _ELEMENTWISE:
        rank = max(x.ndim for x in arrays)
        return _ELEMENTWISE[name](*(x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in arrays))
    cells = max(map(len, arrays))
    arrays = [np.broadcast_to(x, (cells, *x.shape[1:])) for x in arrays]
    if name == "stack":
        return np.stack(arrays, params["axis"] + 1)
    return np.concatenate(arrays, params["dimension"] + 1)


def _spread(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.ndim > 1:
        return values
    return np.broadcast_to(values.reshape(-1, *(1,) * len(shape)), (len(values), *shape))
