"""A study's step, stopping rule and metrics for one run, traced into jaxprs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adasto.arguments import is_numeric
from adasto.engine.batching.interpreter import over_runs
from adasto.engine.batching.layout import Layout, PerRun, is_per_run
from adasto.engine.batching.traced import Traced, trace
from adasto.engine.record import Metric, Running
from adasto.engine.step import Run, State, Stepper, add_compensated, has_finite_loss
from adasto.random.streams import run_key
from adasto.results.layout import check_name
from adasto.results.status import Status

RUNNING = int(Status.COMPLETED)
"""A run that nothing has ended is running, until the study is over."""
PUSHED, MOVED = 1, 2

_INDEX = jax.ShapeDtypeStruct((), np.int32)
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class Tracked(NamedTuple):
    """A run with what the engine keeps about it."""

    run: Run
    status: Any
    motion: Any
    """Per coordinate, in the second half: PUSHED if it got an update, MOVED if it changed."""
    totals: dict[str, Any]
    """The running metrics, each with what rounding dropped from it."""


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

        self.start = traced(functools.partial(_start, running), _KEY, _INDEX)
        self.types: Tracked = jax.tree.map(_strong, self.start.output)
        self.draw = trace(fixed.draw, _KEY, _INDEX)
        drawn = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.draw.output)
        self.advance = traced(functools.partial(_advance, running, stop), self.types, drawn, _INDEX)
        self.measure = traced(functools.partial(_measure, metrics), self.types)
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


def is_finite(tree: Any) -> jax.Array:
    """Whether every entry is finite. A sum of zeros vectorises better than a chain of booleans."""
    return jnp.equal(sum(jnp.sum(0 * leaf) for leaf in jax.tree.leaves(tree)), 0)


def all_moved(motion: Any) -> jax.Array:
    return jnp.all(
        jnp.array([jnp.min(flags, initial=MOVED) >= MOVED for flags in jax.tree.leaves(motion)])
    )


def _strong(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def _scheduled_batch_size(stepper: Stepper, count: jax.Array) -> Any:
    schedule = stepper.problem.oracle.batch_size
    return schedule(count) if callable(schedule) else None


def _start(running: dict[str, Running], stepper: Stepper, seed: Any, index: Any) -> Tracked:
    run = stepper.start(run_key(seed, index))
    totals = {}
    for name, each in running.items():
        value = _running_value(name, each, stepper.state(run))
        zero = optax.tree.zeros_like(value)
        totals[name] = (
            zero if each.combine == "sum" else value,
            None if each.combine == "max" else zero,
        )
    return Tracked(run, jnp.int32(RUNNING), optax.tree.zeros_like(run.iterate, np.int8), totals)


def _advance(
    running: dict[str, Running],
    stop: Metric | None,
    stepper: Stepper,
    before: Tracked,
    drawn: Any,
    half: jax.Array,
) -> Tracked:
    """One step, and the status that it would give a live run."""
    run, updates, moved = stepper.advance(before.run, drawn)
    state = stepper.state(run)

    def note(flags: jax.Array, update: jax.Array, moved: jax.Array) -> jax.Array:
        return flags | (PUSHED * (update != 0) + MOVED * moved).astype(flags.dtype)

    noted = jax.tree.map(note, before.motion, updates, moved)
    motion = optax.tree.where(run.step > half, noted, before.motion)
    totals = {
        name: _accumulate(
            each.combine, before.totals[name], _running_value(name, each, state), run.step
        )
        for name, each in running.items()
    }
    status = (
        RUNNING if stop is None else jnp.where(_ask(stop, state), Status.STOPPED.value, RUNNING)
    )
    status = jnp.where(is_finite(run.iterate), status, Status.DIVERGED.value).astype(jnp.int32)
    return Tracked(run, status, motion, totals)


def _accumulate(combine: str, so_far: tuple[Any, Any], value: Any, step: jax.Array) -> Any:
    total, lost = so_far
    if combine == "max":
        total = jax.tree.map(lax.max, total, value)
    else:
        total, lost, _ = add_compensated(total, optax.tree.add(value, lost))
        # An infinite term would otherwise turn an infinite sum into NaN.
        lost = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), lost)
    # Until step 1 the total holds the start's value, for a checkpoint at step 0.
    return optax.tree.where(step == 1, (value, so_far[1]), (total, lost))


def _measure(
    metrics: Mapping[str, Metric | Running], stepper: Stepper, tracked: Tracked
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The metrics, one entry per leaf, and whether the loss is finite."""
    state, values = stepper.state(tracked.run), {}
    for name, metric in metrics.items():
        if isinstance(metric, Running):
            value = tracked.totals[name][0]
            if metric.combine == "mean":
                value = jax.tree.map(lambda total: total / jnp.maximum(state.step, 1), value)
        else:
            value = _evaluate(name, metric, state)
        for keys, leaf in jax.tree.leaves_with_path(value):
            path = jax.tree_util.keystr(keys, simple=True, separator=".")
            column = f"{name}.{path.replace('/', '.')}" if path else name
            check_name("a metric", column)
            if column in values:
                raise ValueError(f"Two metrics would both be named {column!r}.")
            values[column] = leaf
    return values, has_finite_loss(state)


def _evaluate(name: str, metric: Metric, state: State) -> Any:
    def as_array(leaf: Any) -> jax.Array:
        if not is_numeric(leaf) or jnp.iscomplexobj(leaf):
            raise TypeError(f"The metric {name!r} must return real numbers, not {leaf!r}.")
        leaf = jnp.asarray(leaf)
        narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32 if narrow else leaf.dtype)

    value = jax.tree.map(as_array, metric(state))
    if not jax.tree.leaves(value):
        raise TypeError(f"The metric {name!r} returned nothing.")
    return value


def _running_value(name: str, running: Running, state: State) -> Any:
    def widen(leaf: jax.Array) -> jax.Array:
        exact = running.combine == "max" or jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf if exact else leaf.astype(float)

    return jax.tree.map(widen, _evaluate(name, running.metric, state))


def _ask(stop: Metric, state: State) -> jax.Array:
    try:
        answer = stop(state)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            "stop is compiled, so it cannot use `if`, `and`, `or` or `not` on the state. "
            "Use &, | and ~."
        ) from error
    if not is_numeric(answer) or jnp.result_type(answer) != jnp.bool_:
        raise TypeError("stop must return a boolean, as in `lambda state: state.loss < 0.1`.")
    if jnp.size(answer) != 1:
        raise ValueError(
            f"stop must return one boolean, not an array of shape {jnp.shape(answer)}. "
            "Reduce it with jnp.any or jnp.all."
        )
    return jnp.reshape(answer, ())
