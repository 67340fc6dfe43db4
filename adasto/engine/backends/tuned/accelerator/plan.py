"""How to cut a study into blocks for a GPU or TPU."""

import math

from adasto.engine.backends.protocol import BlockShape, Hardware, Request, even_share
from adasto.engine.backends.tuned import tuning
from adasto.engine.backends.tuned.accelerator.fused import FusedStep, fused_step
from adasto.engine.backends.tuned.batching.layout import Layout
from adasto.engine.backends.tuned.plan import Plan, bytes_per_run, has_runs_last, slots_for
from adasto.engine.tracing.program import Program
from adasto.pytrees import tree_bytes


def fusion(program: Program, hardware: Hardware, guarded: bool) -> FusedStep | str:
    """The step for one kernel, or the reason why steps are launched one by one."""
    if hardware.devices[0].platform == "tpu":
        return "that has never been run on a TPU"
    return fused_step(program, guarded)


def accelerator_plan(program: Program, hardware: Hardware, request: Request, room: int) -> Plan:
    """Tiles that fill the device, within about `room` bytes by our own estimate."""
    guarded, runs = request.guarded, hardware.share(request.runs)
    step = fusion(program, hardware, guarded)
    fused = step if isinstance(step, FusedStep) else None
    filling = tuning.FUSED_LANES if fused else tuning.BATCHED_ELEMENTS // program.step.cost.largest
    most = max(1, min(filling, room // bytes_per_run(program, 1, 2)))
    width = _rounded_up(even_share(runs, _power_below(most)), is_free=fused is not None)
    cells = even_share(request.cells, max(1, most // width))
    lanes = cells * width
    slots = slots_for(program, lanes * math.ceil(runs / width), tuning.RECORD_BYTES, 64)
    held = 2 * tree_bytes(program.types) + 2 * slots * tree_bytes(program.columns)
    tiles = max(1, min(math.ceil(runs / width), room // (lanes * held)))
    # A turn that is too long wastes its end at each checkpoint.
    steps = _power_below(tuning.TURN_WORK // (lanes * program.step.cost.work))
    steps = min(max(2, steps), tuning.FUSED_TURN if fused else tuning.BATCHED_TURN)
    noise = max(1, tree_bytes(program.drawn), fused.bytes_ahead if fused else 0)
    ahead = min(steps, max(2, _power_below(min(room, tuning.CHUNK_BYTES) // (width * noise))))
    operations = len(fused.recurrence.nodes) if fused else program.step.cost.work
    unroll = min(ahead, 8, _power_below(tuning.TURN_OPERATIONS // operations))
    return Plan(
        BlockShape(cells, width, tiles, len(hardware.devices), slots),
        Layout(width, fused is not None or (tuning.LAST and has_runs_last(program)), on_cpu=False),
        ahead,
        guarded,
        unroll if fused else min(ahead, tuning.BATCHED_UNROLL),
        steps // ahead,
        fused,
    )


def _rounded_up(runs: int, is_free: bool) -> int:
    """Widths come in few sizes, so that another run count seldom compiles anything.

    `is_free` says that idle lanes cost nothing until they fill the device.
    """
    power = 2 ** math.ceil(math.log2(runs))
    grain = max(1, power // 16, min(power, tuning.IDLE_LANES) if is_free else 1)
    return grain * math.ceil(runs / grain)


def _power_below(number: int) -> int:
    return 2 ** (max(1, number).bit_length() - 1)
