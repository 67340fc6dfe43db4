"""One run under the engine's watch: its status, its motion and its metrics."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adasto.arguments import is_numeric
from adasto.engine.step.record import Metric, Running
from adasto.engine.step.stepper import Run, State, Stepper, add_compensated, has_finite_loss
from adasto.pytrees import is_finite
from adasto.random.streams import run_key
from adasto.results.dataset import check_name
from adasto.results.status import Status

RUNNING = int(Status.COMPLETED)
"""A run that nothing has ended is running, until the study is over."""
PUSHED, MOVED = 1, 2


class Tracked(NamedTuple):
    """A run with what the engine keeps about it."""

    run: Run
    status: Any
    motion: Any
    """Per coordinate, in the second half: PUSHED if it got an update, MOVED if it changed."""
    totals: dict[str, Any]
    """The running metrics, each with what rounding dropped from it."""


def all_moved(motion: Any) -> jax.Array:
    return jnp.array([jnp.all(flags & MOVED) for flags in jax.tree.leaves(motion)]).all()


def start(running: dict[str, Running], stepper: Stepper, seed: Any, index: Any) -> Tracked:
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


def advance(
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


def measure(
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
    return values, has_finite_loss(stepper.problem, state)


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
