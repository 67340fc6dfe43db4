"""A jaxpr with its calls inlined, its constants folded and its dead code removed.

A value in a graph is a variable's number, a `Known` float, a `Table`, or a literal that is part of
the code, such as an integer.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from adasto.jaxprs.digests import is_sealed
from adasto.jaxprs.folding import FOLDED, LARGEST_SETTING, Known, fold, is_float
from adasto.jaxprs.traced import CALLS

_CHEAP_POWERS = (-1, -0.5, 0.5, 1, 2, 3)
"""XLA replaces these by products and roots, if it can see them."""
_MULTIPLY = lax.mul_p, {"out_dtype": None}


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Table:
    """A constant that is large, or holds no floats."""

    array: Any
    is_ref: bool = False
    """Whether the code reads it as a `jax.Ref`."""


class Node(NamedTuple):
    """An equation. Control flow has `bodies`, which may read the values around them."""

    primitive: core.Primitive
    params: dict[str, Any]
    context: Any
    inputs: list[Any]
    outputs: list[int]
    has_effects: bool
    bodies: Sequence[Graph] = ()


class Graph(NamedTuple):
    inputs: list[int]
    nodes: list[Node]
    outputs: list[Any]


def constant(value: Any, aval: Any) -> Any:
    """A concrete array as a value of a graph."""
    if is_float(aval.dtype) and 0 < aval.size <= LARGEST_SETTING:
        return Known.of(value, aval.dtype)
    return Table(value)


def simplify(
    jaxpr: core.Jaxpr, read: Callable[[Any, Any], Any], given: Sequence[Any] = ()
) -> Graph:
    """`read(constant, aval)` gives the value of a constant, and `given` those of first inputs."""
    builder = _Builder(read, itertools.count())
    graph = builder.graph(jaxpr, list(given), len(jaxpr.invars) - len(given))
    return _without_dead_code(graph, set())


def evaluate(graph: Graph, args: Sequence[Any], read: Callable[[Any], Any]) -> list[Any]:
    """The outputs of a graph. `read` gives the array for any value that is not a variable."""
    values: dict[int, Any] = {}

    def run(graph: Graph, args: Sequence[Any]) -> list[Any]:
        values.update(zip(graph.inputs, args, strict=True))
        for node in graph.nodes:
            inputs = [get(x) for x in node.inputs]
            with node.context.manager:
                outputs = _control_flow(node, inputs, run) if node.bodies else _bind(node, inputs)
            values.update(zip(node.outputs, outputs, strict=True))
        return [get(x) for x in graph.outputs]

    def get(value: Any) -> Any:
        if type(value) is core.Literal:
            return value.val
        return values[value] if type(value) is int else read(value)

    return run(graph, args)


@dataclasses.dataclass(frozen=True)
class _Builder:
    read: Callable[[Any, Any], Any]
    numbers: itertools.count

    def fresh(self, count: int) -> list[int]:
        return list(itertools.islice(self.numbers, count))

    def graph(self, jaxpr: core.Jaxpr, given: list[Any], inputs: int) -> Graph:
        """The jaxpr's first arguments are `given`, and the others are the graph's inputs."""
        fresh, nodes = self.fresh(inputs), []
        return Graph(fresh, nodes, self.inline(jaxpr, [*given, *fresh], nodes))

    def inline(self, jaxpr: core.Jaxpr, args: list[Any], nodes: list[Node]) -> list[Any]:
        jaxpr = _in_plain_primitives(jaxpr)
        consts = map(self.read, jaxpr.consts, (x.aval for x in jaxpr.constvars), strict=True)
        values = dict(zip(jaxpr.all_invars, [*consts, *args], strict=True))

        def get(atom: Any) -> Any:
            if isinstance(atom, core.Var):
                return values[atom]
            dtype = atom.aval.dtype
            if jnp.issubdtype(dtype, jnp.complexfloating):
                return Table(np.asarray(atom.val, dtype))
            return Known.of(atom.val, dtype) if is_float(dtype) else atom

        for equation in jaxpr.eqns:
            outputs = self.add(equation, [get(atom) for atom in equation.invars], nodes)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [get(atom) for atom in jaxpr.outvars]

    def add(self, equation: Any, inputs: list[Any], nodes: list[Node]) -> list[Any]:
        primitive, params, bodies = equation.primitive, equation.params, ()
        name = primitive.name
        is_foldable = inputs and all(type(x) is Known for x in inputs)
        if name in CALLS and (is_foldable or name != "jit" or not is_sealed(params["jaxpr"])):
            return self.inline(params[CALLS[name]], inputs, nodes)
        if name == "custom_linear_solve":
            before, count = sum(params["const_lengths"][:2]), params["const_lengths"].solve
            operands = [*inputs[before : before + count], *inputs[sum(params["const_lengths"]) :]]
            return self.inline(params["jaxprs"].solve, operands, nodes)
        if name in FOLDED and (known := fold(equation, inputs)):
            return [known]
        if name in ("cond", "while", "scan") and not params.get("branches_platforms"):
            params, inputs, bodies = self.control_flow(name, params, inputs)
        elif name == "div" and type(inputs[1]) is Known and inputs[1].dtype.itemsize >= 4:
            # XLA multiplies by the reciprocal of a constant, and would divide by an argument.
            with np.errstate(all="ignore"):
                inverse = dataclasses.replace(inputs[1], values=1 / inputs[1].rounded())
            (primitive, params), inputs = _MULTIPLY, [inputs[0], inverse]
        elif name == "pow" and equation.outvars[0].aval.ndim:
            inputs[1] = _literal_if(inputs[1], _CHEAP_POWERS)
        elif name == "pad":
            inputs[1] = _literal_if(inputs[1], (0,))
        elif name == "gather" or params.get("name") == "_take":
            inputs[0] = _table_if_rows(inputs[0])
        outputs = self.fresh(len(equation.outvars))
        effects = bool(equation.effects)
        nodes.append(Node(primitive, params, equation.ctx, inputs, outputs, effects, bodies))
        return outputs

    def control_flow(
        self, name: str, params: dict[str, Any], inputs: list[Any]
    ) -> tuple[dict[str, Any], list[Any], list[Graph]]:
        """Plain parameters, the inputs that remain, and bodies that close over the others."""
        if name == "cond":
            return {}, inputs[:1], [self.graph(each, inputs[1:], 0) for each in params["branches"]]
        if name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = inputs[second:]
            test = self.graph(params["cond_jaxpr"], inputs[:first], len(carry))
            return (
                {"rank": params["cond_jaxpr"].out_avals[0].ndim},
                carry,
                [test, self.graph(params["body_jaxpr"], inputs[first:second], len(carry))],
            )
        consts, carried, scanned = map(len, params["ft_in"].unpack())
        plain = {key: params[key] for key in ("length", "reverse", "unroll")}
        body = self.graph(params["jaxpr"], inputs[:consts], carried + scanned)
        return plain | {"carried": carried}, inputs[consts:], [body]


def _in_plain_primitives(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Some of JAX's functions stay Python objects in a jaxpr until it is lowered."""
    if not jaxpr.is_high:
        return jaxpr
    whole = jax.jit(core.jaxpr_as_fun(jaxpr.with_consts([])))
    low = whole.trace(*(var.aval for var in jaxpr.all_invars)).lojax.jaxpr
    return low.with_consts([*low.consts, *jaxpr.consts])


def _literal_if(value: Any, special: Sequence[float]) -> Any:
    if type(value) is not Known or value.shape or value.values[0] not in special:
        return value
    if (value.values != value.values[0]).any():
        return value
    number = np.asarray(value.values[0], value.dtype)
    return core.Literal(number, jax.typeof(number))


def _table_if_rows(value: Any) -> Any:
    """A matrix whose rows are picked is data, however small, and back ends may lay it out anew."""
    if type(value) is not Known or len(value.shape) < 2 or len(value.values) > 1:
        return value
    return Table(value.in_full().values[0].astype(value.dtype))


def _without_dead_code(graph: Graph, live: set[int]) -> Graph:
    live.update(x for x in graph.outputs if type(x) is int)
    nodes = []
    for node in reversed(graph.nodes):
        if node.has_effects or not live.isdisjoint(node.outputs):
            if node.bodies:
                node = node._replace(bodies=[_without_dead_code(x, live) for x in node.bodies])
            live.update(x for x in node.inputs if type(x) is int)
            nodes.append(node)
    return graph._replace(nodes=nodes[::-1])


def _bind(node: Node, inputs: list[Any]) -> Sequence[Any]:
    outputs = node.primitive.bind(*inputs, **node.primitive.get_bind_params(node.params))
    return outputs if node.primitive.multiple_results else [outputs]


def _control_flow(node: Node, inputs: list[Any], run: Callable[..., list[Any]]) -> Sequence[Any]:
    name, params, body = node.primitive.name, dict(node.params), node.bodies[-1]
    if name == "cond":
        return lax.switch(inputs[0], [lambda each=each: run(each, []) for each in node.bodies])
    if name == "while":
        return _while(lambda x: run(node.bodies[0], x)[0], lambda x: run(body, x), inputs, **params)
    carried = params.pop("carried")

    def turn(carry: list[Any], scanned: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(body, [*carry, *scanned])
        return outputs[:carried], outputs[carried:]

    carry, stacked = lax.scan(turn, inputs[:carried], inputs[carried:], **params)
    return [*carry, *stacked]


def _while(test: Callable[..., Any], body: Callable[..., Any], first: list[Any], rank: int) -> Any:
    if not rank:
        return lax.while_loop(test, body, first)

    # `vmap` leaves one condition per entry of the leading axes, and each entry loops on its own.
    def turn(carry: list[Any]) -> list[Any]:
        going = test(carry)
        return [
            lax.select(lax.broadcast_in_dim(going, old.shape, range(rank)), new, old)
            for old, new in zip(carry, body(carry), strict=True)
        ]

    return lax.while_loop(lambda carry: test(carry).any(), turn, first)
