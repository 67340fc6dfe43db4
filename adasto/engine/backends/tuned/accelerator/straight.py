"""A step as straight code: no calls, barriers or branches, and no indexing of small arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from adasto.engine.backends.tuned.batching import rules
from adasto.engine.backends.tuned.batching.interpreter import walk
from adasto.jaxprs.traced import CALLS

_SOURCES = {"gather": [0], "dynamic_slice": [0], "scatter": [0, 2], "dynamic_update_slice": [0, 1]}
"""Operations that move numbers by index, and the operands that the numbers come from."""
_MOST_CHOICES = 32


def straightened(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    """A jaxpr's outputs. Both branches of a `cond` are taken, as they are under `vmap`."""

    def apply(position: int, equation: Any, following: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return straightened(params[CALLS[name]], inputs)
        if name == "optimization_barrier":
            return inputs
        if name == "cond" and (platforms := params.get("branches_platforms")):
            if None in platforms:  # the branch that suits any platform
                return straightened(params["branches"][platforms.index(None)], inputs[1:])
        elif name == "cond":
            cases = [straightened(branch, inputs[1:]) for branch in params["branches"]]
            return [lax.select_n(inputs[0], *options) for options in zip(*cases, strict=True)]
        with equation.ctx.manager:
            if name in _SOURCES and _are_few([inputs[k] for k in _SOURCES[name]]):
                return [_chosen(equation, inputs, _SOURCES[name])]
            if name == "scatter-add" and _are_few([inputs[0], inputs[2]]):
                return [_added(equation, *inputs)]
            return rules.bind(equation, *inputs)

    return walk(jaxpr, args, apply)


def _are_few(arrays: list[Any]) -> bool:
    are_wide = all(x.dtype in (jnp.float32, jnp.float64) for x in arrays)
    return are_wide and 0 < sum(x.size for x in arrays) <= _MOST_CHOICES


def _chosen(equation: Any, inputs: list[Any], sources: list[int]) -> jax.Array:
    """Moving labels in place of the numbers shows where each goes, and can be done ahead."""
    numbers = [x for k in sources for x in jnp.unstack(jnp.ravel(inputs[k]))]

    def moved(labels: jax.Array) -> jax.Array:
        operands, start = list(inputs), 0
        for k in sources:
            operands[k] = labels[start : start + inputs[k].size].reshape(inputs[k].shape)
            start += inputs[k].size
        return rules.bind(equation, *operands)[0]

    labels = jnp.arange(1, len(numbers) + 1, dtype=numbers[0].dtype)
    places = moved(labels)
    # What an index out of bounds gives does not depend on the labels.
    output, places = places, jnp.where(places == moved(-labels), 0, places)
    for label, number in enumerate(numbers, 1):
        output = lax.select(places == label, lax.broadcast(number, output.shape), output)
    return output


def _added(equation: Any, target: Any, indices: Any, terms: Any) -> jax.Array:
    zeros, units = jnp.zeros_like(target), jnp.eye(terms.size, dtype=terms.dtype)
    for unit, term in zip(units, jnp.unstack(jnp.ravel(terms)), strict=True):
        reached = rules.bind(equation, zeros, indices, unit.reshape(terms.shape))[0]
        target = target + lax.select(reached != 0, lax.broadcast(term, zeros.shape), zeros)
    return target
