"""How to cut a study into blocks for the devices at hand. A plan never changes the draws."""

import dataclasses
import math

import jax

from adasto.engine.backends.tuned.batching.layout import Layout
from adasto.engine.host.execution import Placement
from adasto.engine.tracing.program import Program
from adasto.pytrees import tree_bytes

_CACHE_ELEMENTS = 1024
"""Numbers per array of a CPU tile, so that a step's arrays stay in the cache."""
_VECTOR_RUNS = 64
"""LLVM's vector loops take four registers of 16 at a time."""
_WIDE_LEAF, _WIDE_ARRAY = 128, 4096
"""A run with leaves, or with other arrays, this large fills the vector registers by itself."""
_PLAIN_WORK = 100
"""Operations per coordinate beyond which a step holds more than elementwise arithmetic."""
_CALL_BYTES = 2**21
"""A CPU block holds tiles up to this size, to spread the cost of a call from Python."""
_CHECKPOINT_WORK = 4 * 10**9
"""The most work in one checkpoint of a CPU block, since Ctrl-C has to wait for it."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static choices of a compiled kernel. A *block* is what one call takes."""

    layout: Layout
    """Of one *tile*: the runs that take their steps together."""
    tiles: int
    """Tiles of a block on each device. They go one after another."""
    devices: int
    cells: int
    """Cells of a block. They share each run's noise."""
    ahead: int
    """Steps of a *chunk*, whose noise is drawn at once."""
    unroll: int
    """Steps written out in one turn of the loop."""
    slots: int
    """Checkpoints that one call can record."""

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.cells, self.layout.width * self.tiles * self.devices


def plan_for(program: Program, placement: Placement, cells: int, runs: int, guarded: bool) -> Plan:
    # The layout depends on the problem alone, so that rounding does not depend on the run count.
    iterate, step = program.types.run.iterate, program.advance.cost
    wide = program.coordinates >= _WIDE_LEAF * len(jax.tree.leaves(iterate))
    runs_last = not wide and max(step.largest, step.matrix_work) < _WIDE_ARRAY
    # Runs that end at different steps are packed together cell by cell.
    together = 1 if guarded else even_share(cells, 32)
    runs = math.ceil(runs / (len(placement.devices) * placement.cluster.count))
    if not placement.cpu_plan:
        return _accelerator_plan(program, placement, together, runs, runs_last)

    measured = max(8, _CHECKPOINT_WORK // program.measure.cost.work)
    together = even_share(cells, min(together, max(1, measured // _VECTOR_RUNS)))
    threads = math.ceil(placement.threads / math.ceil(cells / together))
    most = min(_widest_tile(program, runs_last, together, guarded), measured)
    width = _width(program, runs_last, most, math.ceil(runs / threads))
    slots = _slots(program, together * width, 2**24, 16 if guarded else 64)
    per_run = tree_bytes(program.types) + slots * tree_bytes(program.columns)
    call_bytes = _CALL_BYTES // 4 if guarded else _CALL_BYTES  # shared evenly as runs thin out
    per_call = min(call_bytes // per_run, measured) // together
    tiles = max(1, min(per_call // width, math.ceil(runs / (width * threads))))
    ahead = _chunk_steps(width * tree_bytes(program.draw.output) // 2, runs_last, together, guarded)
    layout = Layout(width, runs_last, on_cpu=True)
    return Plan(layout, tiles, len(placement.devices), together, ahead, 1, slots)


def _chunk_steps(noise_bytes: int, runs_last: bool, cells: int, guarded: bool) -> int:
    """Long chunks spread their fixed costs, and short ones keep their noise in the cache."""
    if cells > 1:  # each cell's state is copied in and out once a chunk
        return 64 if cells >= 16 else 32
    if noise_bytes <= 512:
        return 32
    if not runs_last:
        return 2
    return 8 if guarded or noise_bytes < 4096 else 4


def _widest_tile(program: Program, runs_last: bool, cells: int, guarded: bool) -> int:
    coordinates, step = program.coordinates, program.advance.cost
    if runs_last and cells > 1 and coordinates <= 4:
        most = _VECTOR_RUNS  # such a step is straight code, and leaves the cache to the noise
    elif runs_last:  # runs that end early leave their lanes idle
        most = min(max(_CACHE_ELEMENTS // coordinates, 128), 256 if guarded else 1024)
    elif step.matrix_work:
        most = min(16, 2 * _CACHE_ELEMENTS // step.largest)
    elif step.largest <= 2 * coordinates and step.work <= _PLAIN_WORK * coordinates:
        most = _CACHE_ELEMENTS // coordinates
    else:  # data, or a matrix that the runs share, is read once for all of a tile
        most = min(64, 32 * _CACHE_ELEMENTS // coordinates)
    return max(1, min(most, 2**24 // max(step.largest, program.measure.cost.largest)))


def _width(program: Program, runs_last: bool, most: int, runs: int) -> int:
    """A power of two: the remainder of a vector loop is other code, and may round differently."""
    most = 2 ** int(math.log2(most))
    width = min(most, 2 ** math.ceil(math.log2(runs)))
    while width > (_VECTOR_RUNS if runs_last else 8) and -runs % width > runs / 8:
        width //= 2
    if not runs_last:
        return width
    # A few idle lanes cost a small run less than short loops do.
    return max(width, min(most, 32 if program.coordinates < 8 else 8))


def _accelerator_plan(
    program: Program, placement: Placement, cells: int, runs: int, runs_last: bool
) -> Plan:
    """Blocks as large as memory allows, and many steps to a turn of the loop."""
    budget = (placement.devices[0].memory_stats() or {}).get("bytes_limit", 2**32) // 4
    unroll = 16 if program.advance.cost.work < 1000 else 4
    ahead = unroll * (8 if tree_bytes(program.draw.output) < 1024 else 1)
    per_run = working_bytes(program, cells, ahead)
    cells = max(1, min(cells, budget // per_run * cells))
    grain = 128 if runs_last else 1
    most = max(1, budget // working_bytes(program, cells, ahead) // grain)
    layout = Layout(grain * even_share(math.ceil(runs / grain), most), runs_last, on_cpu=False)
    slots = _slots(program, cells * layout.width, budget // 2, 64)
    return Plan(layout, 1, len(placement.devices), cells, ahead, unroll, slots)


def working_bytes(program: Program, cells: int, ahead: int) -> int:
    """A rough bound on what one run of a tile takes on the device, in all of its cells."""
    largest = max(program.advance.cost.largest, program.measure.cost.largest)
    state = cells * (4 * tree_bytes(program.types) + 16 * largest)
    return state + 2 * ahead * tree_bytes(program.draw.output)


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size, up to `most`, of equal pieces whose number is a multiple of `multiple`."""
    return math.ceil(total / (multiple * math.ceil(total / (most * multiple))))


def _slots(program: Program, runs: int, budget: int, most: int) -> int:
    return min(most, max(1, budget // (runs * max(1, tree_bytes(program.columns)))))
