"""Which outputs of a jaxpr depend on which inputs."""

import functools
import operator
from collections.abc import Callable, Sequence

from jax.extend import core

from adasto.jaxprs.traced import CALLS

_CONTAGIOUS = {"add": 2, "sub": 2, "mul": 2, "div": 1, "neg": 1}
"""How many of an operation's first operands pass on to its output that they are not finite."""

type Rule = Callable[[core.JaxprEqn, int], int]
"""From an equation and the bits that mark its inputs, the bits that mark its outputs."""


def propagate(jaxpr: core.Jaxpr, marks: Sequence[int], rule: Rule = lambda _, x: x) -> list[int]:
    """The marks of the outputs, given those of the inputs. Constants have none.

    Calls and branches are followed exactly. In a loop, everything may reach everything.
    """
    known = dict(zip(jaxpr.invars, marks, strict=True))
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, _read(known, equation.invars)
        if name in CALLS:
            outputs = propagate(equation.params[CALLS[name]], inputs, rule)
        elif name == "optimization_barrier":
            outputs = inputs
        elif name == "cond":
            cases = (propagate(each, inputs[1:], rule) for each in equation.params["branches"])
            outputs = [union([inputs[0], *options]) for options in zip(*cases, strict=True)]
        else:
            mark = union(inputs)
            for inner in core.jaxprs_in_params(equation.params):
                mark |= union(propagate(inner, [mark] * len(inner.invars), rule))
            outputs = [rule(equation, mark)] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return _read(known, jaxpr.outvars)


def union(marks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def always_reaching(jaxpr: core.Jaxpr, marks: Sequence[int]) -> list[int]:
    """The marks of the outputs that cannot be finite where a marked input is not."""
    known = dict(zip(jaxpr.invars, marks, strict=True))
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, _read(known, equation.invars)
        if name in CALLS:
            outputs = always_reaching(equation.params[CALLS[name]], inputs)
        elif name == "optimization_barrier":
            outputs = inputs
        else:
            outputs = [union(inputs[: _CONTAGIOUS.get(name, 0)])] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return _read(known, jaxpr.outvars)


def _read(known: dict[core.Var, int], atoms: Sequence[core.Var | core.Literal]) -> list[int]:
    return [0 if isinstance(x, core.Literal) else known.get(x, 0) for x in atoms]
