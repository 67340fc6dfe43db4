"""Pytrees in results: those that differ between cells, and their description without pickles."""

import dataclasses
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class PerCell:
    """Trees that cannot be stacked: an object array over the grid, with one tree per cell."""

    cells: np.ndarray

    @classmethod
    def of(cls, trees: list[Any], shape: tuple[int, ...]) -> PerCell:
        return cls(np.fromiter(trees, object, len(trees)).reshape(shape))

    @staticmethod
    def members(tree: Any) -> list[Any]:
        """The trees of a `PerCell`, or an ordinary tree alone."""
        return list(tree.cells.flat) if isinstance(tree, PerCell) else [tree]

    def select(self, index: tuple[Any, ...]) -> Any:
        """Index the grid, and stack the remaining cells if they now agree."""
        cells = self.cells[(*index, ...)]
        if cells.ndim == 0:
            return cells.item()
        if not stackable(list(cells.flat), leading=0):
            return PerCell(cells)
        return jax.tree.map(
            lambda *leaves: np.stack(leaves).reshape(cells.shape + leaves[0].shape), *cells.flat
        )


def stackable(trees: list[Any], *, leading: int) -> bool:
    """Whether trees have one structure, and one type per leaf past the `leading` axes."""
    kinds = {
        (jax.tree.structure(tree), *((x.shape[leading:], x.dtype) for x in jax.tree.leaves(tree)))
        for tree in trees
    }
    return len(kinds) == 1


def leaves_by_path(tree: Any) -> dict[tuple[str, ...], Any]:
    """Leaves under paths such as `("0", "mu", "w")`, whatever containers hold them."""
    return {
        tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def outline(tree: Any) -> Any:
    """The containers as JSON, with each leaf replaced by its number."""
    structure = jax.tree.structure(tree)

    def describe(node: Any) -> Any:
        if node is None or isinstance(node, _Place):
            return node and node.number
        if type(node) in (list, tuple):
            return {type(node).__name__: [describe(child) for child in node]}
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        return {"dict": [[_json_key(path[0]), describe(child)] for path, child in children]}

    return describe(structure.unflatten(map(_Place, range(structure.num_leaves))))


def rebuild(described: Any, leaves: list[Any]) -> Any:
    """The inverse of `outline`."""
    if not isinstance(described, dict):
        return None if described is None else leaves[described]
    ((kind, children),) = described.items()
    if kind == "dict":
        return {_hashable(key): rebuild(child, leaves) for key, child in children}
    return {"list": list, "tuple": tuple}[kind](rebuild(child, leaves) for child in children)


def recast(tree: Any, templates: list[Any]) -> Any | None:
    """The tree in the containers of the first template that has the same paths, if any has."""
    leaves = leaves_by_path(tree)
    for template in templates:
        paths = leaves_by_path(template)
        if paths.keys() == leaves.keys():
            return jax.tree.structure(template).unflatten(leaves[path] for path in paths)
    return None


@dataclasses.dataclass(frozen=True)
class _Place:
    number: int


def _json_key(entry: Any) -> Any:
    key = getattr(entry, "key", None)
    return key if _is_plain(key) else jax.tree_util.keystr((entry,), simple=True)


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in (str, int, float, bool)


def _hashable(key: Any) -> Any:
    """JSON has turned a tuple into a list."""
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
