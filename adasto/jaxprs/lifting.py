"""Traced functions split into code, which has a digest, and the constants that it reads.

Two traces that differ only in floats or arrays give the same code, which is then compiled once.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from adasto.arguments import is_traced
from adasto.arrays import frozen_copy, is_frozen
from adasto.jaxprs.digests import Embedded, describe_literal, describe_operation, digest
from adasto.jaxprs.folding import Known
from adasto.jaxprs.graph import Graph, Table, constant, evaluate, simplify
from adasto.jaxprs.traced import Traced, trace, types_of

_MOST_COPIES = 12


class Constants(NamedTuple):
    """The first argument of a lifted function."""

    settings: list[Any]
    """Floats and small arrays of floats. The cells of a grid may differ in these."""
    tables: list[Any]
    """Data and other arrays."""


class Signature(NamedTuple):
    """The types of some `Constants`. The settings travel as one row of numbers."""

    settings: list[jax.ShapeDtypeStruct]
    tables: list[jax.ShapeDtypeStruct]

    @property
    def types(self) -> Constants:
        return Constants(self.settings, self.tables)

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        wide = any(x.dtype == np.float64 for x in self.settings)
        size = sum(x.size for x in self.settings)
        return jax.ShapeDtypeStruct((size,), np.float64 if wide else np.float32)

    def unpack(self, row: jax.Array, tables: list[jax.Array]) -> Constants:
        ends = itertools.accumulate(x.size for x in self.settings)
        settings = [
            lax.slice(row, (end - x.size,), (end,)).reshape(x.shape).astype(x.dtype)
            for x, end in zip(self.settings, ends, strict=True)
        ]
        return Constants(settings, tables)


class Key(NamedTuple):
    """Equal only for code that computes the same from the same constants."""

    digest: str
    opaque: tuple[Any, ...]


class _Slot(NamedTuple):
    """In a graph, a constant's place among the settings or the tables."""

    is_table: bool
    place: int
    spread_to: tuple[int, ...] = ()
    is_ref: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Lifted:
    key: Key
    signature: Signature
    settings: list[np.ndarray]
    """Each in float64, over (cell, number). One that the cells share has one row."""
    tables: list[Any]
    is_verifiable: bool
    """False if a result may depend on a Python object that the digest cannot see into."""
    graphs: dict[str, tuple[Graph, list[Any], Any]]

    def functions(self) -> dict[str, Traced]:
        """Each function, of `Constants` and its own arguments. None refers to a constant."""

        def lifted(graph: Graph, inputs: list[Any], output: Any) -> Traced:
            def call(constants: Constants, *args: Any) -> Any:
                def read(slot: _Slot) -> Any:
                    value = constants[slot.is_table][slot.place]
                    if slot.is_ref:
                        return jax.new_ref(value)
                    return lax.broadcast(value, slot.spread_to) if slot.spread_to else value

                return output.unflatten(evaluate(graph, args, read))

            return trace(call, self.signature.types, *inputs)

        return {name: lifted(*parts) for name, parts in self.graphs.items()}

    def first_row(self) -> np.ndarray:
        """The first cell's settings."""
        return np.concatenate([np.zeros(0), *(x[0] for x in self.settings)])


def lift(
    functions: Mapping[str, Traced],
    notes: str = "",
    traced: Callable[[Any], Any] | None = None,
) -> Lifted:
    """Take the constants out of functions whose outputs are lists, tuples and arrays.

    `traced(tracer)` gives the value of a constant that is itself traced: a `Known`, or an array.
    `notes` are whatever else the digest should cover.
    """

    def read(value: Any, aval: Any) -> Any:
        if isinstance(value, jax.Ref):
            with jax.ensure_compile_time_eval():
                return Table(value[...], is_ref=True)
        if is_traced(value):
            if traced is None:
                raise TypeError(
                    "The study uses a traced value that has escaped from an earlier jit, vmap or "
                    "sweep, as by being stored in a global."
                )
            value = traced(value)
        return value if type(value) is Known else constant(value, aval)

    collector = _Collector([notes, str(jax.enable_x64.value)])
    graphs = {}
    for name, function in functions.items():
        inputs, output = types_of(function.jaxpr.in_avals), jax.tree.structure(function.output)
        collector.tokens.append(f"{name} {[(x.shape, x.dtype.name) for x in inputs]} {output}")
        graphs[name] = collector.collect(simplify(function.jaxpr, read), {}), inputs, output
    return Lifted(
        Key(digest(["\n".join(collector.tokens)]), tuple(collector.opaque)),
        Signature(collector.types, [_type(x) for x in collector.tables]),
        collector.settings,
        list(map(_unchanging, collector.tables)),
        collector.is_verifiable,
        graphs,
    )


@dataclasses.dataclass
class _Collector:
    """Describes graphs in the order of their equations, and gives each constant a slot."""

    tokens: list[str]
    opaque: list[Any] = dataclasses.field(default_factory=list)
    is_verifiable: bool = True
    settings: list[np.ndarray] = dataclasses.field(default_factory=list)
    types: list[jax.ShapeDtypeStruct] = dataclasses.field(default_factory=list)
    tables: list[Any] = dataclasses.field(default_factory=list)
    slots: dict[Any, _Slot] = dataclasses.field(default_factory=dict)
    uses: collections.Counter[Known] = dataclasses.field(default_factory=collections.Counter)

    def collect(self, graph: Graph, numbers: dict[int, int]) -> Graph:
        def define(variables: list[int]) -> None:
            numbers.update(zip(variables, itertools.count(len(numbers))))

        self.tokens.append(f"{{{len(graph.inputs)}")
        define(graph.inputs)
        nodes = []
        for node in graph.nodes:
            opaque: list[Any] = []
            self.tokens.append(
                describe_operation(node.primitive.name, node.params, node.context, opaque)
            )
            self.opaque.extend(opaque)
            if node.outputs and any(type(x) is not Embedded for x in opaque):
                self.is_verifiable = False
            if node.primitive.name != "get" and any(getattr(x, "is_ref", 0) for x in node.inputs):
                raise TypeError(
                    "The code writes to a jax.Ref that was made outside it, which all runs would "
                    "share. Make the Ref inside the function."
                )
            inputs = [self._place(x, numbers) for x in node.inputs]
            bodies = [self.collect(body, numbers) for body in node.bodies]
            nodes.append(node._replace(inputs=inputs, bodies=bodies))
            define(node.outputs)
        self.tokens.append("}")
        return Graph(graph.inputs, nodes, [self._place(x, numbers) for x in graph.outputs])

    def _place(self, value: Any, numbers: dict[int, int]) -> Any:
        if type(value) is int:
            self.tokens.append(str(numbers[value]))
            return value
        if type(value) is core.Literal:
            self.tokens.append(describe_literal(value))
            return value
        slot = self._table(value) if type(value) is Table else self._setting(value)
        like: Any = _type(value.array) if type(value) is Table else value
        self.tokens.append(f"{slot} {like.shape} {like.dtype}")
        return slot

    def _setting(self, value: Known) -> _Slot:
        # Each use has its own slot, or the code would depend on which settings happen to be one
        # object. Only an array that is used over and over is not repeated.
        self.uses[value] += 1
        if value.is_uniform or self.uses[value] <= _MOST_COPIES:
            shape = () if value.is_uniform else value.shape
            spread_to = value.shape if value.is_uniform else ()
            self.slots[value] = _Slot(False, len(self.settings), spread_to)
            self.settings.append(value.rounded().reshape(-1, math.prod(shape)))
            self.types.append(jax.ShapeDtypeStruct(shape, value.dtype))
        return self.slots[value]

    def _table(self, value: Table) -> _Slot:
        where = place_in_memory(value.array)
        if where not in self.slots:
            self.slots[where] = _Slot(True, len(self.tables), is_ref=value.is_ref)
            self.tables.append(value.array)
        return self.slots[where]


def place_in_memory(array: Any) -> Any:
    """Equal for two views of the same numbers."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return id(array)


def _type(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(array), jax.typeof(array).dtype)


def _unchanging(array: Any) -> Any:
    """The array, or a copy if its owner could write to it.

    JAX reuses its own float32 copy of a NumPy array for as long as anyone holds that copy, however
    the original changes. So it must not be held either.
    """
    if isinstance(array, jax.Array):
        return array
    array = np.asarray(array)
    return array if is_frozen(array) else frozen_copy(array)
