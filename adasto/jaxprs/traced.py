"""A function traced once, so that no user code runs after a study is set up."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend import core


class Cost(NamedTuple):
    """Rough measures of one call for one run."""

    work: int
    """Elementwise operations, or their equivalent."""
    largest: int
    """Elements of the largest array that it computes."""
    matrix_work: int
    """Multiplications in products of two matrices."""


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A jaxpr with the pytree of its output types."""

    jaxpr: Any
    output: Any

    def __call__(self, *args: Any) -> Any:
        flat = jax.core.eval_jaxpr(self.jaxpr, self.jaxpr.consts, *jax.tree.leaves(args))
        return jax.tree.structure(self.output).unflatten(flat)

    @functools.cached_property
    def cost(self) -> Cost:
        return _cost(self.jaxpr)


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace at the types of `args`. The wrapper keeps JAX from reusing an earlier trace."""
    return Traced(*jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args))


def _cost(jaxpr: Any) -> Cost:
    work, largest, matrix_work = 1, 1, 0
    for equation in jaxpr.eqns:
        inner = [_cost(each) for each in core.jaxprs_in_params(equation.params)]
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        work += repeats * sum(cost.work for cost in inner)
        matrix_work += repeats * sum(cost.matrix_work for cost in inner)
        computes = not inner and equation.primitive.name != "optimization_barrier"
        made = computes * sum(map(_size, equation.outvars))
        work, largest = work + made, max(largest, made, *(cost.largest for cost in inner))
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            products = made * math.prod(equation.invars[0].aval.shape[k] for k in contracted)
            work += products // 4
            matrix_work += products if products > max(made, *map(_size, equation.invars)) else 0
    return Cost(work, largest, matrix_work)


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
