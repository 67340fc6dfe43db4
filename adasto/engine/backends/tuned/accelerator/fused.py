"""A chunk of steps in one kernel, with a thread for each run."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from adasto.engine.backends.protocol import OUT_OF_ORDER
from adasto.engine.backends.tuned.accelerator import tuning, window
from adasto.engine.backends.tuned.accelerator.operands import Rows
from adasto.engine.backends.tuned.accelerator.scalars import NotScalar, Recurrence, written_out
from adasto.engine.backends.tuned.batching.interpreter import over_runs, walk
from adasto.engine.backends.tuned.batching.layout import Layout, PerRun, is_per_run, leaves
from adasto.engine.backends.tuned.sharing import shared_leaves
from adasto.engine.step.tracked import RUNNING, Tracked
from adasto.engine.tracing.program import Program
from adasto.engine.tracing.source import INDEX
from adasto.jaxprs.cache import cached
from adasto.jaxprs.flow import propagate
from adasto.jaxprs.lifting import Constants
from adasto.jaxprs.traced import CALLS

_BYTES_PER_NODE = 2**9


@dataclasses.dataclass(frozen=True)
class FusedStep:
    """A step that is small enough for one thread."""

    recurrence: Recurrence = dataclasses.field(compare=False)
    counters: tuple[bool, ...]
    """Per leaf of `Tracked`, whether it is the same in all live runs and grows by 1 a step."""
    per_step: tuple[bool, ...]
    """Per array that is made ahead, whether it changes from step to step."""
    bytes_ahead: int
    """What those take for one step of one run."""

    def chunk(
        self,
        layout: Layout,
        together: int,
        constants: Constants,
        runs: Tracked,
        counters: list[Any],
        drawn: Any,
        is_due: jax.Array,
        half: jax.Array,
    ) -> Tracked:
        """The runs after those steps of a chunk that are due, `together` to a turn of the loop.

        `counters` holds the values at the chunk's first step.
        """
        steps, recurrence = len(is_due), self.recurrence

        def ahead(constants: Any, key: Any, half: Any, counters: Any, *each: Any) -> list[Any]:
            def one(place: jax.Array, *each: Any) -> list[jax.Array]:
                now = jax.tree.map(lambda count: count + place, counters)
                return recurrence.ahead(constants, key, half, now, *each)

            axes = [0 if varies else None for varies in self.per_step]
            return jax.vmap(one, out_axes=axes)(lax.iota(jnp.int32, steps), *each)

        made = over_runs(ahead, layout, constants, runs.run.key, half, counters, drawn, is_due)
        arrays = []
        for value, varies in zip(made, self.per_step, strict=True):
            array, lanes = (value.array, layout.width) if is_per_run(value) else (value, 1)
            leading = (steps // together, together) if varies else (1, 1)
            # Unless it is stored, each thread would do this work in turn.
            arrays.append(Rows.of(array.reshape(*leading, -1, lanes), store=varies))
        reads = [
            [(array, offset * self.per_step[array], index) for array, index in recurrence.loads]
            for offset in range(together)
        ]
        places = [(k, offset, arrays[k].place(row)) for k, offset, row in itertools.chain(*reads)]
        distinct = list(dict.fromkeys(places))
        own, structure = jax.tree.flatten(_without_key(runs))
        held = [Rows.of(x.reshape(-1, layout.width), store=False) for x in own]

        def turn(packed: window.Scalars, inputs: window.Scalars) -> window.Scalars:
            loaded = dict(zip(distinct, inputs, strict=True))
            state = [x for each, rows in _grouped(held, packed) for x in each.unpacked(rows)]
            for step in reads:
                numbers = [
                    arrays[k].number(loaded[k, offset, arrays[k].place(row)], row)
                    for k, offset, row in step
                ]
                state = recurrence.step(state, numbers)
            leaves = iter(state)
            return [
                x for each in held for x in each.packed(list(itertools.islice(leaves, each.rows)))
            ]

        state = [row for each in held for row in jnp.unstack(each.array)]
        inputs = [arrays[k].array[:, offset, place] for k, offset, place in distinct]
        state, in_order = window.fold(turn, state, inputs, steps // together)
        after = structure.unflatten(
            jnp.array(each.unpacked(rows), x.dtype).reshape(x.shape)
            for (each, rows), x in zip(_grouped(held, state), own, strict=True)
        )
        status = PerRun(jnp.where(in_order, after.status.array, OUT_OF_ORDER))
        return after._replace(run=after.run._replace(key=runs.run.key), status=status)


def _grouped(held: list[Rows], rows: window.Scalars) -> Iterator[tuple[Rows, window.Scalars]]:
    flat = iter(rows)
    return ((each, list(itertools.islice(flat, len(each.array)))) for each in held)


def fused_step(program: Program, guarded: bool) -> FusedStep | str:
    """Or the reason why the step cannot be fused."""

    def make() -> tuple[FusedStep | str, int]:
        try:
            step = _fused_step(program, guarded)
        except NotScalar as reason:
            return str(reason), 0
        return step, _BYTES_PER_NODE * len(step.recurrence.nodes)

    return cached(program.key, ("fused", guarded), make)


def _fused_step(program: Program, guarded: bool) -> FusedStep:
    advance = program.advance_if(guarded)
    own, structure = jax.tree.flatten(_without_key(program.types))
    if (size := sum(x.size for x in own)) > tuning.MOST_NUMBERS:
        raise NotScalar(f"a run holds {size:,} numbers, and {tuning.MOST_NUMBERS} fit")
    is_counter = _counters(program, guarded)

    def step(given: Any, state: list[jax.Array]) -> list[jax.Array]:
        (constants, key, half, counters, drawn, is_due), before = given, structure.unflatten(state)
        whole, tree = jax.tree.flatten(before._replace(run=before.run._replace(key=key)))
        merged = [x if count is None else count for x, count in zip(whole, counters, strict=True)]
        after = _without_key(advance(constants, tree.unflatten(merged), drawn, half))
        goes = is_due & (not guarded or before.status == RUNNING)
        return jax.tree.leaves(optax.tree.where(goes, after, before))

    fixed = program.signature.types, program.types.run.key, INDEX
    counters = [INDEX if counts else None for counts in is_counter]
    changing = counters, program.drawn, jax.ShapeDtypeStruct((), bool)
    recurrence = written_out(step, (*fixed, *changing), own, tuning.MOST_OPERATIONS)
    if (loads := len(recurrence.loads)) > tuning.MOST_LOADS:
        raise NotScalar(f"it reads {loads:,} numbers, and {tuning.MOST_LOADS} fit")

    def reached_by(*marks: Any) -> list[bool]:
        flat = jax.tree.leaves(jax.tree.broadcast(marks, (*fixed, *changing)))
        return list(map(bool, propagate(recurrence.ahead.jaxpr, flat)))

    per_run = itertools.compress(recurrence.ahead.output, reached_by(0, 1, 0, 0, 1, 0))
    size = sum(x.size * x.dtype.itemsize for x in per_run)
    return FusedStep(recurrence, tuple(is_counter), tuple(reached_by(0, 0, 0, 1, 1, 1)), size)


def _without_key(runs: Tracked) -> Tracked:
    return runs._replace(run=runs.run._replace(key=None))


def _counters(program: Program, guarded: bool) -> list[bool]:
    """Known ahead, they let schedules be computed once for all runs, and side by side."""
    jaxpr, types = program.advance_if(guarded).jaxpr, leaves(program.types)
    first = len(jax.tree.leaves(program.signature.types))

    def counts(place: int) -> bool:
        wanted = [k == place for k in range(len(types))]
        needed, _ = partial_eval.dce_jaxpr(jaxpr.with_consts([]), wanted, instantiate=True)
        own = len(jaxpr.consts) + first + place
        names = ["n" if k == own else "?" for k in range(len(needed.invars))]
        return len(needed.eqns) < 8 and _formulas(needed, names)[0] in _INCREMENTS

    pairs = zip(types, shared_leaves(program, guarded), strict=True)
    return [same and x.dtype == np.int32 and counts(k) for k, (x, same) in enumerate(pairs)]


_INCREMENTS = "add(n, 1)", "select_n(lt(n, 2147483647), 2147483647, add(n, 1))"
"""The second is `optax.safe_increment`, whose limit no study reaches."""


def _formulas(jaxpr: core.Jaxpr, names: list[Any]) -> list[str]:
    """The outputs of a short jaxpr as text, given the names of its inputs."""

    def apply(position: int, equation: Any, following: Any, inputs: list[Any]) -> list[str]:
        if (name := equation.primitive.name) in CALLS:
            return _formulas(equation.params[CALLS[name]], inputs)
        return [f"{name}({', '.join(map(str, inputs))})"] * len(equation.outvars)

    return list(map(str, walk(jaxpr, names, apply)))
