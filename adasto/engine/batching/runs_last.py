"""Rules that keep runs on the last axis, so that XLA emits vector loops over runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adasto.arguments import is_traced
from adasto.engine.batching.layout import Layout, is_per_run

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or pow
    real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_BLIND_TO_A_LAST_AXIS = frozenset(
    {"argmax", "argmin", "concatenate", "cumsum", "rev", "split", "squeeze", "stack", "unstack"}
)
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MOST_TERMS = 32
"""The most terms of a sum that are written out in one loop."""
_LARGE_MATRIX = 512
"""From this size a matrix that all runs share is worth a real matrix product."""
_TILE = 8


def apply(equation: Any, inputs: list[Any], layout: Layout) -> Sequence[jax.Array] | None:
    """The equation's outputs with runs last, or None where `jax.vmap` should decide."""
    name, params = equation.primitive.name, equation.params
    if not equation.outvars or any(0 in atom.aval.shape for atom in equation.invars):
        return None
    shape = (*equation.outvars[0].aval.shape, layout.width)
    last = len(shape) - 1

    def bind(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        outputs = equation.primitive.bind(*arrays, **params)
        return outputs if equation.primitive.multiple_results else [outputs]

    same_size = name == "bitcast_convert_type" and equation.invars[0].aval.ndim == last
    if name in _ELEMENTWISE or same_size:
        arrays = [layout.spread(value) for value in inputs]
        return bind([lax.broadcast_in_dim(x, shape, (*range(x.ndim - 1), last)) for x in arrays])
    if name in _BLIND_TO_A_LAST_AXIS:
        return bind([layout.spread(value) for value in inputs])
    if name == "dot_general":
        return _dot(
            inputs, params["dimension_numbers"], shape, equation.outvars[0].aval.dtype, layout
        )
    if name == "gather":
        return _rows(inputs[0], inputs[1], params) if layout.on_cpu else None
    if not is_per_run(inputs[0]) or any(map(is_per_run, inputs[1:])):
        return None
    x = inputs[0].array
    if name == "broadcast_in_dim":
        return [lax.broadcast_in_dim(x, shape, (*params["broadcast_dimensions"], last))]
    if name == "reshape" and params["dimensions"] is None:
        return [lax.reshape(x, shape)]
    if name == "transpose":
        return [lax.transpose(x, (*params["permutation"], last))]
    if name == "pad":
        return [_pad(x, inputs[1], params["padding_config"], shape)]
    if name in _REDUCTIONS and layout.on_cpu:
        for axis in sorted(params["axes"], reverse=True):
            x = _fold(_REDUCTIONS[name], functools.partial(_rows_of, x, axis), x.shape[axis])
        return [x]
    return None


def _pad(x: jax.Array, fill: Any, config: Any, shape: tuple[int, ...]) -> jax.Array:
    if math.prod(x.shape[:-1]) > 1:
        return lax.pad(x, fill, (*config, (0, 0, 0)))
    # The gradient of `x[k]`: a choice vectorises where a pad branches.
    here = jnp.ones(shape, bool)
    for axis, (before, _, _) in enumerate(config):
        here &= lax.broadcasted_iota(jnp.int32, shape, axis) == before
    return jnp.where(here, x, fill)


def _rows_of(x: jax.Array, axis: int, start: int, stop: int) -> jax.Array:
    return jnp.moveaxis(lax.slice_in_dim(x, start, stop, axis=axis), axis, 0)


def _fold(combine: Callable[..., Any], terms: Callable[[int, int], Any], count: int) -> jax.Array:
    """Reduce over the first axis of `terms(start, stop)` by loops that are all elementwise."""
    if count <= _MOST_TERMS:
        parts = [terms(k, k + 1) for k in range(count)]
        # Four chains, so that the additions need not wait for each other.
        chains = [functools.reduce(combine, parts[k::4]) for k in range(min(4, count))]
        total = lax.squeeze(functools.reduce(combine, chains), (0,))
        return lax.optimization_barrier(total) if count > 2 else total
    length, rest = divmod(count, 16)
    partial = functools.reduce(combine, [terms(k * length, (k + 1) * length) for k in range(16)])
    total = _fold(
        combine, functools.partial(_rows_of, lax.optimization_barrier(partial), 0), length
    )
    if rest:
        tail = _fold(combine, lambda start, stop: terms(count - stop, count - start), rest)
        return combine(total, tail)
    return total


def _dot(
    inputs: list[Any], dimensions: Any, shape: tuple[int, ...], dtype: Any, layout: Layout
) -> list[jax.Array] | None:
    """A small product as a sum of elementwise ones."""
    contracted, batch = dimensions
    shared = [value for value in inputs if not is_per_run(value)]
    large = shared and np.size(shared[0]) >= _LARGE_MATRIX and contracted[0]
    if large or not layout.on_cpu or dtype not in (np.float32, np.float64):
        return None
    arrays = [layout.spread(value).astype(dtype) for value in inputs]
    summed = [arrays[0].shape[axis] for axis in contracted[0]]
    free = [
        [axis for axis in range(x.ndim - 1) if axis not in (*contracted[side], *batch[side])]
        for side, x in enumerate(arrays)
    ]
    rank, first_free = len(summed) + len(shape), len(summed) + len(batch[0])

    def terms(start: int, stop: int) -> jax.Array:
        factors = []
        for side, x in enumerate(arrays):
            if summed:
                x = lax.slice_in_dim(x, start, stop, axis=contracted[side][0])
            x = lax.transpose(x, (*contracted[side], *batch[side], *free[side], x.ndim - 1))
            offset = first_free + side * len(free[0])
            places = (*range(first_free), *range(offset, offset + len(free[side])), rank - 1)
            factors.append(lax.broadcast_in_dim(x, (*x.shape[: len(summed)], *shape), places))
        return lax.mul(*factors)

    if not summed:
        return [terms(0, 1)]
    total = _fold(lax.add, terms, summed[0])
    for count in summed[1:]:
        total = _fold(lax.add, functools.partial(_rows_of, total, 0), count)
    return [total]


def _rows(table: Any, index: Any, params: dict[str, Any]) -> list[jax.Array] | None:
    """Whole rows of a constant table, such as a mini-batch.

    Fetching element by element is the slowest way to turn rows into lanes. Copying short tiles,
    and then transposing those, takes about half the time.
    """
    if is_per_run(table) or is_traced(table) or table.ndim < 2 or table[:1].size < _TILE:
        return None
    rows, numbers = index.array.shape[:-2], params["dimension_numbers"]
    whole_rows = (
        numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and numbers.offset_dims == tuple(range(len(rows), len(rows) + table.ndim - 1))
        and tuple(params["slice_sizes"]) == (1, *table.shape[1:])
        and params["mode"] in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    )
    if not whole_rows:
        return None
    flat = np.asarray(table).reshape(len(table), -1)
    tiles = np.pad(flat, ((0, 0), (0, -flat.shape[1] % _TILE))).reshape(len(table), -1, _TILE)
    width = index.array.shape[-1]
    x = jnp.take(tiles, index.array.reshape(-1, width), axis=0, mode="clip")  # row, run, tile, k
    x = jnp.swapaxes(lax.optimization_barrier(x), 1, 2)  # row, tile, run, k
    x = jnp.swapaxes(lax.optimization_barrier(x), 2, 3)  # row, tile, k, run
    x = lax.optimization_barrier(x.reshape(len(x), -1, width))
    return [x[:, : flat.shape[1]].reshape(*rows, *table.shape[1:], width)]
