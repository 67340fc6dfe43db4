"""Evaluates a jaxpr for a block of runs.

This is `jax.vmap` with two differences. The axis of runs stays where the layout puts it, where
vmap would move it to the front at most operations. And the caller sees which values stayed
shared, so a step count and the schedules that read it cost one scalar per step. A primitive with
no rule of its own goes to `jax.vmap`, so the rules change speed, never meaning.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from adasto.engine.batching import runs_last
from adasto.engine.batching.layout import Layout, PerRun, is_per_run
from adasto.engine.batching.rewrites import rewrite
from adasto.engine.batching.traced import trace

# Derivatives have been taken by now, so custom rules and checkpoints are plain calls.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def over_runs(function: Callable[..., Any], layout: Layout, *args: Any) -> Any:
    """Apply a single-run function to pytrees whose leaves are `PerRun` or shared."""
    leaves, structure = jax.tree.flatten(args, is_leaf=is_per_run)
    traced = trace(function, *structure.unflatten(map(layout.single, leaves)))
    return jax.tree.structure(traced.output).unflatten(_evaluate(traced.jaxpr, leaves, layout))


def _evaluate(jaxpr: Any, args: Sequence[Any], layout: Layout) -> list[Any]:
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        dtype = getattr(atom.aval, "dtype", None)
        return np.asarray(atom.val, dtype) if type(atom) is core.Literal else values[atom]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, [read(atom) for atom in equation.invars], layout)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Any], layout: Layout) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params

    def bind(*args: Any) -> Sequence[Any]:
        outputs = equation.primitive.bind(*args, **params)
        return outputs if equation.primitive.multiple_results else [outputs]

    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], inputs, layout)
    if replacement := rewrite(equation, layout.on_cpu):
        return over_runs(replacement, layout, *inputs)
    if not any(map(is_per_run, inputs)):
        return bind(*inputs)
    if name == "optimization_barrier":
        return lax.optimization_barrier(inputs)
    if name == "cond":
        return _cond(params["branches"], inputs[0], inputs[1:], layout)
    if name == "while" and (outputs := _while(params, inputs, layout)):
        return outputs
    arrays = runs_last.apply(equation, inputs, layout) if layout.runs_last else None
    if arrays is None:
        axes = [layout.axis if is_per_run(value) else None for value in inputs]
        arrays = jax.vmap(bind, axes, layout.axis)(*jax.tree.leaves(inputs))
        if name == "gather" and layout.on_cpu:  # it would make every loop it joins a scalar one
            arrays = lax.optimization_barrier(arrays)
    return [PerRun(array) for array in arrays]


def _per_run_outputs(jaxpr: Any, args: Sequence[Any], layout: Layout) -> list[bool]:
    return [is_per_run(x) for x in jax.eval_shape(lambda: _evaluate(jaxpr, args, layout))]


def _promote(values: Sequence[Any], per_run: Sequence[bool], layout: Layout) -> list[Any]:
    return [PerRun(layout.spread(x)) if p else x for x, p in zip(values, per_run, strict=True)]


def _cond(branches: Sequence[Any], index: Any, args: list[Any], layout: Layout) -> Sequence[Any]:
    if is_per_run(index):
        cases = [_evaluate(branch, args, layout) for branch in branches]

        def choose(index: Any, cases: Any) -> list[Any]:
            return [lax.select_n(index, *options) for options in zip(*cases, strict=True)]

        return over_runs(choose, layout, index, cases)
    flags = [_per_run_outputs(branch, args, layout) for branch in branches]
    per_run = [any(options) for options in zip(*flags, strict=True)]
    return lax.switch(
        index,
        [lambda b=b: _promote(_evaluate(b, args, layout), per_run, layout) for b in branches],
    )


def _while(params: dict[str, Any], inputs: list[Any], layout: Layout) -> Sequence[Any] | None:
    """A loop whose length all runs share; None for any other."""
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test_consts, body_consts, carry = inputs[:first], inputs[first:second], inputs[second:]
    while True:
        if any(_per_run_outputs(test, [*test_consts, *carry], layout)):
            return None
        after = _per_run_outputs(body, [*body_consts, *carry], layout)
        per_run = [flag or is_per_run(x) for flag, x in zip(after, carry, strict=True)]
        if per_run == [is_per_run(x) for x in carry]:
            break
        carry = _promote(carry, per_run, layout)
    return lax.while_loop(
        lambda carry: _evaluate(test, [*test_consts, *carry], layout)[0],
        lambda carry: _promote(_evaluate(body, [*body_consts, *carry], layout), per_run, layout),
        carry,
    )
