"""A study's step, stopping rule and metrics for one run, traced into jaxprs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.engine.backends.tuned.batching.interpreter import over_runs
from adasto.engine.backends.tuned.batching.layout import Layout, PerRun, is_per_run
from adasto.engine.step import tracked
from adasto.engine.step.record import Metric, Running
from adasto.engine.step.stepper import Stepper
from adasto.jaxprs.traced import Traced, trace

_INDEX = jax.ShapeDtypeStruct((), np.int32)
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class Program:
    """Single-run functions of a study. `cell` is a dict of the grid's traced floats.

    `build(cell)` gives the study's `Stepper`, and `example` is the cell of concrete floats at
    which shapes are read.
    """

    def __init__(
        self,
        build: Callable[[Mapping[str, Any]], Stepper],
        example: Mapping[str, float],
        stop: Metric | None,
        metrics: Mapping[str, Metric | Running],
    ) -> None:
        if not (stop is None or callable(stop)):
            raise TypeError(f"stop must be a function of the state, not {stop!r}.")
        self.has_stop = stop is not None
        # Weak, as Python floats are, so that a setting never widens the parameters.
        self.cell_type = dict.fromkeys(example, jax.typeof(0.0))
        fixed = build(example)
        running = {name: x for name, x in metrics.items() if isinstance(x, Running)}

        def traced(function: Callable[..., Any], *args: Any) -> Traced:
            return trace(
                lambda cell, *rest: function(build(cell) if cell else fixed, *rest),
                self.cell_type,
                *args,
            )

        self.start = traced(functools.partial(tracked.start, running), _KEY, _INDEX)
        self.types: tracked.Tracked = jax.tree.map(_strong, self.start.output)
        self.coordinates = sum(leaf.size for leaf in jax.tree.leaves(self.types.run.iterate))
        self.draw = trace(fixed.draw, _KEY, _INDEX)
        drawn = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.draw.output)
        self.advance = traced(
            functools.partial(tracked.advance, running, stop), self.types, drawn, _INDEX
        )
        self.measure = traced(functools.partial(tracked.measure, metrics), self.types)
        types = self.measure.output[0]
        self.columns = {
            column: types[column]
            for name in metrics
            for column in types
            if column == name or column.startswith(f"{name}.")
        }
        """The type of each recorded array, in the user's order, which JAX does not keep."""
        self.params = trace(lambda run: fixed.state(run).params, self.types.run)
        self.rekey = trace(fixed.optimizer.rekey, self.types.run.opt_state, _KEY)
        schedule = traced(_scheduled_batch_size, _INDEX)
        self.batch_size: int | Traced = (
            fixed.problem.oracle.batch_size if schedule.output is None else schedule
        )
        self.shared = self._find_shared(drawn)
        """Per leaf of `Tracked`, whether all live runs of a cell have the same value."""
        self.kernels: dict[Any, Any] = {}
        """What has been compiled from this program, which lives as long as it does."""

    def _find_shared(self, drawn: Any) -> list[bool]:
        layout = Layout(width=2, runs_last=True, on_cpu=False)

        def per_run(like: Any) -> PerRun:
            return PerRun(jnp.zeros((*like.shape, layout.width), like.dtype))

        def is_shared(function: Callable[[], Any]) -> list[bool]:
            outputs = jax.tree.leaves(jax.eval_shape(function), is_leaf=is_per_run)
            return [not is_per_run(output) for output in outputs]

        cell, seed = dict.fromkeys(self.cell_type, 0.0), np.zeros(2, np.uint32)
        leaves, structure = jax.tree.flatten(self.types)
        never = jax.tree.map(lambda _: False, self.types)
        scalars = jax.tree.map(lambda x: x.shape == (), self.types.run.opt_state)
        allowed = never._replace(run=never.run._replace(step=True, opt_state=scalars))
        started = is_shared(lambda: over_runs(self.start, layout, cell, seed, per_run(_INDEX)))
        shared = [a and b for a, b in zip(jax.tree.leaves(allowed), started, strict=True)]

        def step() -> Any:
            state = structure.unflatten(
                jnp.zeros((), x.dtype) if same else per_run(x)
                for x, same in zip(leaves, shared, strict=True)
            )
            noise = jax.tree.map(per_run, drawn)
            return over_runs(self.advance, layout, cell, state, noise, np.int32(0))

        while (kept := [a and b for a, b in zip(shared, is_shared(step), strict=True)]) != shared:
            shared = kept
        return shared


def _strong(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def _scheduled_batch_size(stepper: Stepper, count: jax.Array) -> Any:
    schedule = stepper.problem.oracle.batch_size
    return schedule(count) if callable(schedule) else None
