"""Applying a function of one run to many runs a single time, outside the loop over steps."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adasto.engine.tracing.cells import Part
from adasto.jaxprs.cache import cached, compiled_bytes
from adasto.jaxprs.traced import among_zeros, trace, without_dead_code
from adasto.pytrees import tree_bytes

_BLOCK_BYTES, _MOST_WIDTH = 2**22, 2**14


class Mapper:
    """`jax.vmap` of `function(constants, *args)` for the cells of a part, in blocks of one size.

    `name` stands for the function in the cache, so it must say all that the program does not.
    """

    def __init__(self, name: str, function: Callable[..., Any], part: Part, device: Any) -> None:
        self._name, self._function, self._part = name, function, part
        self._here = jax.NamedSharding(jax.sharding.Mesh([device], "run"), jax.P())
        self._compiled: Any = None

    def __call__(self, cell: int, *args: Any) -> Any:
        """`args` are NumPy arrays, or trees of them, that lead with an axis of at least one run."""
        if self._compiled is None:
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
            key = self._part.program.key
            self._compiled, self._width, read = cached(
                key, (self._name, self._here), lambda: self._compile(types)
            )
            self._tables = jax.device_put([self._part.tables[k] for k in read], self._here)
        row, count = self._part.settings.rows([cell])[0], len(jax.tree.leaves(args)[0])
        blocks = []
        for first in range(0, count, self._width):
            runs = np.arange(first, min(count, first + self._width))
            # Repeats of real runs fill the last block.
            block = jax.tree.map(lambda x, runs=runs: x[np.resize(runs, self._width)], args)
            outputs = self._compiled(row, self._tables, *block)
            blocks.append(jax.tree.map(lambda x, runs=runs: np.asarray(x)[: len(runs)], outputs))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *blocks)

    def _compile(self, types: tuple[Any, ...]) -> tuple[Any, int]:
        signature = self._part.program.signature
        one, is_read = without_dead_code(trace(self._function, signature.types, *types))
        read = [k for k in range(len(signature.tables)) if is_read[len(signature.settings) + k]]
        per_run = max(tree_bytes(types), 4 * one.cost.largest, one.cost.work)
        width = min(_MOST_WIDTH, 2 ** int(math.log2(max(1, _BLOCK_BYTES // per_run))))

        def many(row: jax.Array, arrays: list[jax.Array], *args: Any) -> Any:
            constants = signature.unpack(row, among_zeros(signature.tables, read, arrays))
            return jax.vmap(lambda *each: one(constants, *each))(*args)

        blocks = jax.tree.map(lambda x: jax.ShapeDtypeStruct((width, *x.shape), x.dtype), types)
        tables = [signature.tables[k] for k in read]
        traced = jax.jit(many, in_shardings=self._here).trace(signature.row, tables, *blocks)
        return (traced.lower().compile(), width, read), compiled_bytes(traced.jaxpr)
