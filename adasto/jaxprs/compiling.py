"""Compiling lifted code, and running it once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.arguments import is_key
from adasto.jaxprs.cache import cached, compiled_bytes
from adasto.jaxprs.lifting import lift
from adasto.jaxprs.traced import trace

QUICK = {"xla_backend_optimization_level": 0}
"""For code that runs for less time than it takes to compile."""


def compile_with(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """Options only tune, and XLA renames them freely, so those that it refuses are left out."""
    try:
        return lowered.compile(options)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not options:
            raise
        rest = {name: value for name, value in options.items() if name not in str(error)}
    return compile_with(lowered, rest if rest != options else {})


def run_now(function: Callable[[], Any]) -> Any:
    """The value of a function, also while something else is being traced.

    An arbitrary number stands in for each traced value that the function closes over.
    """
    lifted = lift({"only": trace(function)}, traced=_stand_in)
    signature = lifted.signature

    def build() -> tuple[jax.stages.Compiled, int]:
        only = lifted.functions()["only"]
        traced = jax.jit(lambda row, tables: only(signature.unpack(row, tables))).trace(
            signature.row, signature.tables
        )
        return compile_with(traced.lower(), QUICK), compiled_bytes(traced.jaxpr)

    compiled = cached(lifted.key, ("now", jax.default_device.value), build)
    row = lifted.first_row().astype(signature.row.dtype)
    return jax.device_get(compiled(row, jax.device_get(lifted.tables)))


def _stand_in(tracer: Any) -> Any:
    if is_key(tracer):
        with jax.ensure_compile_time_eval():
            return jnp.zeros(tracer.shape, tracer.dtype)
    return np.random.default_rng(0).uniform(0.25, 0.75, tracer.shape).astype(tracer.dtype)
