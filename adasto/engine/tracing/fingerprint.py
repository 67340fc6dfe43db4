"""Digests of what a study computes, by which a snapshot tells its own study from another."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from adasto.arguments import is_key
from adasto.engine.step.record import Metric, Running
from adasto.engine.step.stepper import Stepper
from adasto.engine.tracing.program import Program
from adasto.jaxprs.traced import trace
from adasto.problems.oracle import Observation

_ADDRESS = re.compile("0x[0-9a-f]{6}")


def code_digests(
    program: Program,
    build: Callable[[Mapping[str, Any]], Stepper],
    stop: Metric | None,
    metrics: Mapping[str, Metric | Running],
) -> dict[str, str]:
    """Each is of a jaxpr with its constants, so names and comments do not count, and data does."""

    def problem(stepper: Stepper, run: Any) -> Any:
        task, point = stepper.problem, stepper.optimizer.gradient_point(run.iterate)
        drawn = jax.tree.map(lambda pair: pair[0], stepper.draw(run.key, run.step))
        seen = task.oracle.observe(task.loss, point, run.key, run.step, drawn)
        return task.start(jax.random.wrap_key_data(run.key, impl="threefry2x32")), seen[:2]

    def optimizer(stepper: Stepper, run: Any) -> Any:
        point = stepper.optimizer.gradient_point(run.iterate)

        def value_fn(params: Any) -> jax.Array:
            return jnp.sum(jax.tree.leaves(params)[0] ** 2)

        seen = Observation(value_fn(point), point, value_fn)
        first = stepper.optimizer.init(run.iterate, run.key)
        return first, stepper.optimizer.update(seen, run.opt_state, run.iterate)

    def measured(stepper: Stepper, run: Any) -> Any:
        plain = {
            f"{name} {getattr(each, 'combine', '')}": each.metric
            if isinstance(each, Running)
            else each
            for name, each in metrics.items()
        }
        return {name: metric(stepper.state(run)) for name, metric in plain.items()}

    def digest_of(piece: Callable[[Stepper, Any], Any]) -> str:
        traced = trace(
            lambda cell, run: piece(build(cell), run), program.cell_type, program.types.run
        )
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(traced.output)]
        return digest([*paths, *_tokens(traced.jaxpr)])

    return {
        "loss, data, noise or start": digest_of(problem),
        "optimizer": digest_of(optimizer),
        "stop": digest_of(lambda stepper, run: stop(stepper.state(run)) if stop else None),
        "set of metrics": digest_of(measured),
    }


def digest(tokens: Any) -> str:
    """SHA-256 of a sequence of strings and arrays."""
    total = hashlib.sha256()
    for token in tokens:
        if not isinstance(token, str):
            array = np.asarray(jax.random.key_data(token) if is_key(token) else token)
            token = f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
        total.update(token.encode() + b"\0")
    return total.hexdigest()


def _tokens(jaxpr: Any) -> Iterator[Any]:
    """What the outputs depend on, with variables numbered in order."""
    consts = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    numbers = {var: k for k, var in enumerate(jaxpr.invars)}
    aliases = {}

    def atoms(items: Any) -> Iterator[Any]:
        for item in items:
            atom = item if type(item) is core.Literal else aliases.get(item, item)
            yield str(atom.aval)
            if type(atom) is core.Literal or atom in consts:
                yield atom.val if type(atom) is core.Literal else consts[atom]
            else:
                yield str(numbers.setdefault(atom, len(numbers)))

    for equation in _needed(jaxpr):
        if equation.params.get("name") == "adasto_end_of_loop":  # a hint that changes no value
            aliases.update(zip(equation.outvars, equation.invars, strict=True))
            continue
        yield equation.primitive.name
        yield from atoms([*equation.invars, *equation.outvars])
        for name, value in sorted(equation.params.items()):
            if list(core.jaxprs_in_params({name: value})):
                for inner in value if isinstance(value, tuple) else [value]:
                    yield from _tokens(inner)
            elif name != "name" and not callable(value) and not _ADDRESS.search(repr(value)):
                yield f"{name}={value!r}"
    yield from atoms(jaxpr.outvars)


def _needed(jaxpr: Any) -> list[Any]:
    equations, live = [], set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(map(id, equation.outvars)):
            equations.append(equation)
            live.update(map(id, equation.invars))
    return equations[::-1]
