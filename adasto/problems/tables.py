"""pandas objects as arrays, with nothing silently rounded, parsed or paired wrongly."""

import contextlib
import itertools
import sys
from typing import Any

import jax
import numpy as np

from adasto.arguments import is_list_of_numbers

type WholeColumns = dict[str, int]
"""The largest magnitude of each integer column that shares an array with floats, by its name."""


def is_pandas(leaf: Any) -> bool:
    pandas = sys.modules.get("pandas")  # slow to import, and loaded if the user has such an object
    return pandas is not None and isinstance(leaf, pandas.DataFrame | pandas.Series)


def to_array(name: str, frame: Any) -> np.ndarray:
    """A Series or a DataFrame, in the narrowest type that holds all of its columns."""
    columns = [values for _, values in _columns(name, frame)]
    if frame.ndim == 1:
        return columns[0]
    return np.stack(columns, axis=1) if columns else np.zeros(frame.shape)


def whole_columns(name: str, tree: Any) -> WholeColumns:
    found = {}
    for path, frame in _frames(name, tree):
        columns = _columns(path, frame)
        if np.result_type(bool, *(values.dtype for _, values in columns)).kind == "f":
            found |= {
                label: max(int(values.max()), -int(values.min()))
                for label, values in columns
                if values.dtype.kind in "iu" and values.size
            }
    return found


def require_exact(columns: WholeColumns, dtype: np.dtype) -> None:
    for label, largest in columns.items():
        if largest > 2 ** (np.finfo(dtype).nmant + 1):
            raise ValueError(
                f"{label} holds whole numbers up to {largest:,}, which {dtype} would round. "
                "Pass it apart from the float columns, or convert it to floats yourself."
            )


def require_aligned(name: str, tree: Any) -> None:
    """Rows are paired by position, which contradicts labels that are the same in another order."""
    for (first, a), (second, b) in itertools.combinations(_frames(name, tree), 2):
        a, b = a.index, b.index
        if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise ValueError(
                f"{first} and {second} have the same index labels in different orders, and rows "
                "are paired by position. Align them, as with `y.loc[x.index]`, or pass "
                "`.to_numpy()` if their positions are right."
            )


def _frames(name: str, tree: Any) -> list[tuple[str, Any]]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_list_of_numbers)
    return [(name + jax.tree_util.keystr(path), leaf) for path, leaf in leaves if is_pandas(leaf)]


def _columns(name: str, frame: Any) -> list[tuple[str, np.ndarray]]:
    named = (
        [(f"The column {label!r} of {name}", column) for label, column in frame.items()]
        if frame.ndim == 2
        else [(name if frame.name is None else f"The column {frame.name!r} of {name}", frame)]
    )
    return [(label, _numbers(label, column)) for label, column in named]


def _numbers(label: str, column: Any) -> np.ndarray:
    if (missing := np.flatnonzero(column.isna())).size:
        raise ValueError(f"{label} holds NaN or missing values, first at index [{missing[0]}].")
    values = np.asarray(column.infer_objects().to_numpy())
    if values.dtype == object and not any(isinstance(x, str | bytes) for x in values):
        with contextlib.suppress(TypeError, ValueError):
            return values.astype(float)  # such as decimals and fractions
    if values.dtype.kind not in "biufc":
        raise TypeError(
            f"{label} must hold numbers, not {column.dtype} values such as {values[:1]}."
        )
    return values
