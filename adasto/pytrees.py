"""Questions about pytrees that several layers ask."""

from typing import Any

import jax
import jax.numpy as jnp


def nodes(tree: Any, kind: type) -> list[Any]:
    """The outermost subtrees of a given type."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


def is_finite(tree: Any) -> jax.Array:
    """Whether every entry is finite. A sum of zeros vectorises better than a chain of booleans."""
    return jnp.equal(sum(jnp.sum(0 * leaf) for leaf in jax.tree.leaves(tree)), 0)


def tree_bytes(tree: Any) -> int:
    """The size of a tree of arrays or of their types."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def only_node(opt_state: Any, kind: type, made_by: str) -> Any:
    found = nodes(opt_state, kind)
    if len(found) != 1:
        raise ValueError(f"The optimizer must contain exactly one {made_by}, not {len(found)}.")
    return found[0]
