"""Which parts of their state the runs of a tile have in common, such as a step count."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.engine.backends.tuned.batching.interpreter import over_runs
from adasto.engine.backends.tuned.batching.layout import Layout, PerRun, is_per_run
from adasto.engine.tracing.program import Program

_LAYOUT = Layout(width=2, runs_last=True, on_cpu=False)


def shared_leaves(program: Program, guarded: bool) -> list[bool]:
    """Per leaf of `Tracked`, whether all live runs of a cell have the same value."""
    leaves, structure = jax.tree.flatten(program.types)
    never = jax.tree.map(lambda _: False, program.types)
    scalars = [leaf.shape == () for leaf in program.types.run.opt_state]
    shared = jax.tree.leaves(never._replace(run=never.run._replace(step=True, opt_state=scalars)))

    def start(constants: Any) -> Any:
        seed, index = np.zeros(2, np.uint32), _per_run(program.types.run.step)
        return over_runs(program.start, _LAYOUT, constants, seed, index)

    def advance(constants: Any) -> Any:
        state = structure.unflatten(
            jnp.zeros((), x.dtype) if same else _per_run(x)
            for x, same in zip(leaves, shared, strict=True)
        )
        noise = jax.tree.map(_per_run, program.drawn)
        return over_runs(program.advance_if(guarded), _LAYOUT, constants, state, noise, np.int32(0))

    def still_shared(function: Callable[[Any], Any]) -> list[bool]:
        outputs = jax.eval_shape(lambda x: function(x), program.signature.types)
        pairs = zip(shared, jax.tree.leaves(outputs, is_leaf=is_per_run), strict=True)
        return [same and not is_per_run(output) for same, output in pairs]

    shared = still_shared(start)
    while (kept := still_shared(advance)) != shared:
        shared = kept
    return shared


def _per_run(like: Any) -> PerRun:
    return PerRun(jnp.zeros((*like.shape, _LAYOUT.width), like.dtype))
