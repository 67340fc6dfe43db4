"""A small step written out number by number, so that one thread can hold a run in its registers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from adasto.engine.backends.tuned.accelerator.straight import straightened
from adasto.engine.backends.tuned.batching import rules
from adasto.engine.backends.tuned.batching.sums import REDUCTIONS
from adasto.jaxprs.traced import Traced, trace, without_dead_code

_CHEAP = frozenset(
    "add and convert_element_type eq ge gt le lt mul ne neg not or select_n sub".split()  # noqa: SIM905
)
"""It is quicker to do these again in each thread than to load their results."""


class NotScalar(Exception):
    """Says what keeps a step from being written out."""


class Node(NamedTuple):
    """One number: a function of earlier nodes, or without a function an input."""

    function: Callable[..., Any] | None
    inputs: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """`function(given, state) -> state`, in two parts."""

    ahead: Traced
    """From `given`: the arrays that do not depend on the state, and so can be made in advance."""
    loads: list[tuple[int, int]]
    """The numbers of those that the step reads, as (array, flat index)."""
    nodes: dict[int, Node]
    """In an order in which they can be computed."""
    inputs: list[int]
    """The nodes of the state's numbers, and then those of the loads."""
    outputs: list[int]

    def step(self, state: Sequence[jax.Array], loaded: Sequence[jax.Array]) -> list[jax.Array]:
        values = dict(zip(self.inputs, [*state, *loaded], strict=True))
        for number, (function, inputs) in self.nodes.items():
            if function:
                values[number] = function(*(values[k] for k in inputs))
        return [jnp.asarray(values[k]) for k in self.outputs]


def written_out(
    function: Callable[..., Any], given: Any, state: list[Any], most: int
) -> Recurrence:
    """Raises `NotScalar` if some operation has no rule, or there would be over `most` nodes."""
    nested = trace(function, given, state)
    flat = trace(lambda *args: straightened(nested.jaxpr, jax.tree.leaves(args)), given, state)
    jaxpr, graph = without_dead_code(flat)[0].jaxpr, _Graph(most)
    fixed = len(jaxpr.invars) - len(state)
    varying = {x: graph.fresh(x) for x in jaxpr.invars[fixed:]}
    makers, known = {}, dict(varying)

    def read(atom: Any) -> np.ndarray:
        if isinstance(atom, core.Literal):
            return graph.literal(np.asarray(atom.val, cast(Any, atom.aval).dtype))
        if atom not in known:
            maker = makers.get(atom)
            if maker and _is_cheap(maker):
                known.update(zip(maker.outvars, graph.apply(maker, read), strict=True))
            else:
                known[atom] = loaded[atom] = graph.fresh(atom)
        return known[atom]

    loaded: dict[Any, np.ndarray] = {}
    early = []
    for equation in jaxpr.eqns:
        if equation.effects:
            raise NotScalar(f"its {equation.primitive.name} has side effects")
        if any(isinstance(x, core.Var) and x in varying for x in equation.invars):
            results = dict(zip(equation.outvars, graph.apply(equation, read), strict=True))
            varying |= results
            known |= results
        else:
            early.append(equation)
            makers |= dict.fromkeys(equation.outvars, equation)
    outputs = [int(k) for atom in jaxpr.outvars for k in read(atom).flat]
    nodes = graph.needed_for(outputs)
    loaded = {x: numbers for x, numbers in loaded.items() if any(k in nodes for k in numbers.flat)}
    loads = {
        int(k): (array, index)
        for array, numbers in enumerate(loaded.values())
        for index, k in enumerate(numbers.flat)
        if k in nodes
    }
    ahead = jaxpr.replace(
        invars=jaxpr.invars[:fixed],
        outvars=list(loaded),
        eqns=early,
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in loaded]
    own = [int(k) for x in jaxpr.invars[fixed:] for k in varying[x].flat]
    return Recurrence(Traced(ahead, types), list(loads.values()), nodes, [*own, *loads], outputs)


def _is_cheap(equation: Any) -> bool:
    name, made = equation.primitive.name, equation.outvars[0].aval.size
    is_part = any(x.aval.size > 4 * made for x in equation.invars)  # such as a row of a table
    return (name in _CHEAP or name in _MOVES) and not is_part


class _Graph:
    """Arrays of node numbers stand for a jaxpr's arrays. Equal nodes get one number."""

    def __init__(self, most: int) -> None:
        self._nodes: list[Node] = []
        self._numbers: dict[Hashable, int] = {}
        self._most = most

    def fresh(self, variable: Any) -> np.ndarray:
        dtype, shape = variable.aval.dtype, variable.aval.shape
        if not isinstance(dtype, np.dtype):
            raise NotScalar("its random keys depend on the run's state")
        numbers = [self._add(object(), Node(None)) for _ in range(math.prod(shape))]
        return np.array(numbers, int).reshape(shape)

    def literal(self, array: np.ndarray) -> np.ndarray:
        def one(x: np.ndarray) -> int:
            return self._add((x.dtype, x.tobytes()), Node(lambda: x))

        return np.array([one(np.asarray(x)) for x in array.flat], int).reshape(array.shape)

    def apply(self, equation: Any, read: Callable[[Any], np.ndarray]) -> list[np.ndarray]:
        name, params, output = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in _MOVES:
            moved = _MOVES[name](*map(read, equation.invars), output=output.shape, **params)
            return list(moved) if equation.primitive.multiple_results else [np.asarray(moved)]
        if rules.is_elementwise(equation):
            key = equation.primitive, tuple(params.items())
            inputs = map(read, equation.invars)
            return [self._each(key, lambda *x: rules.bind(equation, *x)[0], *inputs)]
        if all(x.aval.size for x in equation.invars) and name in (
            *REDUCTIONS,
            "dot_general",
            "cumsum",
        ):
            # XLA sums 16-bit floats in 32 bits.
            is_narrow = jnp.issubdtype(output.dtype, jnp.floating) and output.dtype.itemsize < 4
            wide = np.dtype(np.float32) if is_narrow else output.dtype
            inputs = [self._cast(read(x), x.aval.dtype, wide) for x in equation.invars]
            total = self._summed(name, params, *inputs).reshape(output.shape)
            return [self._cast(total, wide, output.dtype)]
        raise NotScalar(f"it uses {name}")

    def needed_for(self, outputs: list[int]) -> dict[int, Node]:
        needed = set(outputs)
        for number in reversed(range(len(self._nodes))):
            if number in needed:
                needed.update(self._nodes[number].inputs)
        return {number: self._nodes[number] for number in sorted(needed)}

    def _add(self, key: Hashable, node: Node) -> int:
        if key not in self._numbers:
            if len(self._nodes) >= self._most:
                raise NotScalar(f"it has over {self._most:,} operations")
            self._numbers[key] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[key]

    def _each(self, key: Hashable, function: Callable[..., Any], *arrays: Any) -> np.ndarray:
        together = np.broadcast(*arrays)
        numbers = [self._add((key, inputs), Node(function, inputs)) for inputs in together]
        return np.array(numbers, int).reshape(together.shape)

    def _cast(self, numbers: np.ndarray, dtype: Any, wanted: Any) -> np.ndarray:
        if dtype == wanted:
            return numbers
        return self._each(wanted.name, lambda x: lax.convert_element_type(x, wanted), numbers)

    def _summed(self, name: str, params: dict[str, Any], *inputs: np.ndarray) -> np.ndarray:
        if name == "dot_general":
            return self._product(inputs[0], inputs[1], params["dimension_numbers"])
        if name == "cumsum":
            order = slice(None, None, -1 if params["reverse"] else 1)
            terms = np.moveaxis(inputs[0], params["axis"], 0)[order]
            sums = itertools.accumulate(terms, functools.partial(self._each, lax.add, lax.add))
            return np.moveaxis(np.array(list(sums))[order], 0, params["axis"])
        axes = params["axes"]
        terms = np.moveaxis(inputs[0], axes, range(len(axes)))
        return self._combined(REDUCTIONS[name], terms.reshape(-1, *terms.shape[len(axes) :]))

    def _combined(self, combine: Callable[..., Any], terms: np.ndarray) -> np.ndarray:
        """Over the first axis, in four chains that need not wait for each other."""
        pair = functools.partial(self._each, combine, combine)
        chains = [functools.reduce(pair, terms[k::4]) for k in range(min(4, len(terms)))]
        return np.asarray(functools.reduce(pair, chains))

    def _product(self, left: np.ndarray, right: np.ndarray, dimensions: Any) -> np.ndarray:
        def arranged(x: np.ndarray, summed: Any, batch: Any) -> np.ndarray:
            sizes = [math.prod(x.shape[k] for k in axes) for axes in (summed, batch)]
            return np.moveaxis(x, (*summed, *batch), range(len(summed + batch))).reshape(*sizes, -1)

        left, right = map(arranged, (left, right), *dimensions, strict=True)
        terms = self._each(lax.mul, lax.mul, left[..., None], right[:, :, None])
        return self._combined(lax.add, terms)


def _broadcast(x: np.ndarray, *, output: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    added = [axis for axis in range(len(output)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, tuple(added)), output)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))]


def _pad(x: np.ndarray, fill: np.ndarray, *, output: Any, padding_config: Any) -> np.ndarray:
    padded = np.full(output, fill)
    for index in np.ndindex(x.shape):
        pairs = zip(index, padding_config, strict=True)
        place = tuple(before + k * (between + 1) for k, (before, _, between) in pairs)
        if all(0 <= k < size for k, size in zip(place, output, strict=True)):
            padded[place] = x[index]
    return padded


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "pad": _pad,
    "reshape": lambda x, *, output, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(output),
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, output, **_: x.reshape(output),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, *, reps, **_: np.tile(x, reps),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, *, axis, **_: map(np.asarray, np.unstack(x, axis=axis)),
}
"""Operations that only move numbers, so NumPy can do them on the nodes' numbers."""
