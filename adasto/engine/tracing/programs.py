"""The programs traced so far, so that a repeated study compiles nothing."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax

from adasto.engine.step.record import Metric, Record
from adasto.engine.step.stepper import Stepper
from adasto.engine.tracing.captured import Captured
from adasto.engine.tracing.fingerprint import code_digests
from adasto.engine.tracing.program import Program

_MOST_KEPT = 32
_PROGRAMS: collections.OrderedDict[Any, Program] = collections.OrderedDict()
_LOCK = threading.Lock()


def program_for(
    build: Callable[..., tuple[Any, Any]],
    fixed: Mapping[str, Any],
    traced: Mapping[str, float],
    stop: Metric | None,
    record: Record | None,
) -> tuple[Program, Callable[[], dict[str, str]]]:
    """The program of `build(**fixed, **cell)`, and a function that gives its digests.

    `traced` is one example of a cell.
    """
    metrics = dict(record.metrics) if record else {}

    def key() -> Any:
        settings = (jax.enable_x64, jax.default_matmul_precision, jax.threefry_partitionable)
        return Captured(
            (build, dict(fixed), list(traced), stop, metrics, [x.value for x in settings])
        )

    def stepper(cell: Mapping[str, Any]) -> Stepper:
        return Stepper(*built(build, {**fixed, **cell}), {**fixed, **cell})

    def digests(program: Program) -> dict[str, str]:
        return code_digests(program, stepper, stop, metrics)

    with _LOCK:
        program = _PROGRAMS.pop(current := key(), None)
    if program is None:
        with _full_precision():
            program = Program(stepper, traced, stop, metrics)
        if traced and digests(program) != digests(program):
            raise ValueError(
                "build gave two different studies for one cell. It is called several times, so "
                "draw any random data outside it."
            )
        current = key()  # tracing may itself change what a function captures, such as a counter
    with _LOCK:
        _PROGRAMS[current] = program
        while len(_PROGRAMS) > _MOST_KEPT:
            _PROGRAMS.popitem(last=False)
    return program, functools.partial(digests, program)


def release(program: Program) -> None:
    """Free the kernels of a program that no later study will find, as in a large grid."""
    with _LOCK:
        if program not in _PROGRAMS.values():
            program.kernels.clear()


def built(build: Callable[..., Any], cell: Mapping[str, Any]) -> tuple[Any, Any]:
    """The problem and the optimizer of a cell."""
    pair = build(**cell)
    if type(pair) not in (tuple, list) or len(pair) != 2:
        raise TypeError(f"build must return (problem, optimizer), not a {type(pair).__name__}.")
    return pair[0], pair[1]


def _full_precision() -> Any:
    """Accelerators round the factors of a float32 product unless told not to."""
    chosen = jax.default_matmul_precision.value
    return contextlib.nullcontext() if chosen else jax.default_matmul_precision("highest")
