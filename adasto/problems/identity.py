"""Telling one objective from another, whatever the start, noise, batch size or precision."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from adasto.arguments import is_key
from adasto.jaxprs.digests import digest
from adasto.jaxprs.traced import equations, trace
from adasto.problems.inputs import working_dtype
from adasto.problems.oracle import fixed_key
from adasto.problems.problem import Problem

_ENTRIES_READ = 4096
_CASTS = ("convert_element_type", "device_put", "copy")


def objective_digest(problem: Problem) -> str | None:
    """Of the loss's operations, and of evenly spaced entries of its constants and data.

    None if the loss takes no batch of two examples.
    """

    def probe(params: Any) -> jax.Array:
        examples, pair = getattr(problem.oracle, "examples", None), jnp.arange(2)
        key, dtype = jnp.zeros(2, jnp.uint32), working_dtype(params)
        batch = [examples.fetch(pair, key, 0, pair, dtype)] if examples else []
        return problem.current_loss(1)(params, *batch, key=fixed_key)

    params = trace(lambda: problem.start(fixed_key())).output
    try:
        jaxpr = trace(probe, params).jaxpr
    except Exception:  # the study has traced it already, so the batch's size is to blame
        return None
    return digest([str([x.shape for x in jax.tree.leaves(params)]), *_tokens(jaxpr)])


def _tokens(jaxpr: core.Jaxpr) -> Iterator[Any]:
    yield from map(_entries, jaxpr.consts)
    for equation in equations(jaxpr):
        if equation.primitive.name not in _CASTS:
            yield equation.primitive.name
            yield str([equation.params.get(name) for name in ("y", "start_indices")])
        yield from (_entries(x.val) for x in equation.invars if isinstance(x, core.Literal))
        for inner in core.jaxprs_in_params(equation.params):
            yield from map(_entries, inner.consts)


def _entries(constant: Any) -> Any:
    if not isinstance(constant, np.ndarray | np.generic | jax.Array | int | float) or is_key(
        constant
    ):
        return ""
    array = np.asarray(constant)
    # An odd stride does not keep to one column of a table.
    with np.errstate(over="ignore"):
        return array.flat[:: array.size // _ENTRIES_READ | 1].astype(np.complex64)
