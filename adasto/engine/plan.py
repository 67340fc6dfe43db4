"""How to cut a study into blocks for the device at hand. A plan changes speed, never the draws."""

import dataclasses
import math
import os
from typing import Any

import jax

from adasto.engine.batching.layout import Layout
from adasto.engine.program import Program

_CACHE_ELEMENTS = 2048
"""Numbers per array of a CPU block, so that a step's arrays stay in the first-level cache."""
_VECTOR_RUNS = 64
"""LLVM's vector loops take four registers of 16 at a time. Narrower blocks run far slower."""
_WIDE_RUN = 4096
"""A run with arrays or matrix products this large fills the vector registers by itself."""
_RECORD_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static choices of a compiled kernel."""

    layout: Layout
    cells: int
    """Cells of a block. They share each run's noise."""
    ahead: int
    """Steps whose noise is drawn at once."""
    unroll: int
    """Steps written out in one turn of the loop."""
    slots: int
    """Checkpoints that one call can record."""


def tree_bytes(tree: Any) -> int:
    """The size of a tree of arrays or of their types."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cpu_threads() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_plan(program: Program, cells: int, runs: int, *, guarded: bool) -> Plan:
    """Cache-sized blocks, in a number that the threads can share evenly."""
    step = program.advance.cost
    coordinates = sum(math.prod(x.shape) for x in jax.tree.leaves(program.types.run.iterate))
    # The layout depends on the problem alone, so that rounding does not depend on the run count.
    runs_last = max(step.largest, step.matrix_work) < _WIDE_RUN
    if runs_last:
        most = min(max(_CACHE_ELEMENTS // coordinates, _VECTOR_RUNS), 256 if guarded else 1024)
    else:
        most = max(1, 32 * _CACHE_ELEMENTS // step.largest)
    most = min(most, max(1, 2**24 // program.measure.cost.largest))
    # Runs that end at different steps are packed together cell by cell.
    together = 1 if guarded else _even_share(cells, 32)
    threads = math.ceil(cpu_threads() / math.ceil(cells / together))
    if runs_last:
        groups = math.ceil(runs / _VECTOR_RUNS)
        width = _VECTOR_RUNS * _even_share(groups, max(1, most // _VECTOR_RUNS), threads)
    else:
        width = _even_share(runs, most, threads)
    ahead = 32 if together > 1 else 8 if runs_last else 2
    layout = Layout(width, runs_last, on_cpu=True)
    return Plan(layout, together, ahead, 1, _slots(program, together * width))


def _even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size, up to `most`, of equal pieces whose number is a multiple of `multiple`."""
    return math.ceil(total / (multiple * math.ceil(total / (most * multiple))))


def _slots(program: Program, runs: int) -> int:
    per_checkpoint = runs * max(1, tree_bytes(program.columns))
    return min(64, max(1, _RECORD_BYTES // per_checkpoint))
