"""How to cut a study into blocks for a GPU or TPU."""

import math

from adasto.engine.backends.protocol import BlockShape, Hardware, Horizon, Request, even_share
from adasto.engine.backends.tuned.accelerator import tuning
from adasto.engine.backends.tuned.accelerator.fused import FusedStep, fused_step
from adasto.engine.backends.tuned.batching.layout import Layout
from adasto.engine.backends.tuned.plan import Plan, bytes_per_run, has_runs_last, slots_for
from adasto.engine.tracing.program import Program
from adasto.pytrees import tree_bytes


def fusion(
    program: Program, hardware: Hardware, guarded: bool, horizon: Horizon
) -> FusedStep | str:
    """The step for one kernel, or the reason why steps are launched one by one."""
    if hardware.devices[0].platform == "tpu":
        return "only XLA's GPU and CPU compilers are known to take them in order"
    too_short = "the study is too short to win back the time that it takes to compile"
    if horizon.steps < tuning.SHORT_STUDY:
        return too_short
    step = fused_step(program, guarded)
    is_slow = isinstance(step, FusedStep) and len(step.recurrence.inputs) > tuning.QUICK_OPERANDS
    return too_short if is_slow and horizon.steps < tuning.LONG_STUDY else step


def accelerator_plan(
    program: Program, hardware: Hardware, request: Request, room: int, horizon: Horizon
) -> Plan:
    """Tiles that fill the device, within about `room` bytes by our own estimate."""
    guarded, runs = request.guarded, hardware.share(request.runs)
    step, cost = fusion(program, hardware, guarded, horizon), program.step.cost
    fused = step if isinstance(step, FusedStep) else None
    filling = tuning.FUSED_LANES if fused else tuning.BATCHED_ELEMENTS // cost.largest
    most = max(1, min(filling, room // bytes_per_run(program, 1, 2)))
    width = _rounded_up(even_share(runs, _power_below(most)), is_free=fused is not None)
    cells = even_share(request.cells, max(1, most // width))
    lanes = cells * width
    slots = slots_for(program, lanes * math.ceil(runs / width), tuning.RECORD_BYTES, 64)
    held = 2 * tree_bytes(program.types) + 2 * slots * tree_bytes(program.columns)
    tiles = max(1, min(math.ceil(runs / width), room // (lanes * held)))

    spacing = 4 ** ((horizon.spacing.bit_length() - 1) // 2)  # in few sizes, as each is compiled
    turn = (
        min(tuning.FUSED_TURN, tuning.FUSED_WASTE * spacing) if fused else min(tuning.TURN, spacing)
    )
    turn = max(2, min(turn, _power_below(tuning.TURN_WORK // (lanes * cost.work))))
    # What a fused step makes ahead may depend on the cell's settings.
    made = max(1, width * tree_bytes(program.drawn), lanes * fused.bytes_ahead if fused else 0)
    ahead = min(turn, max(2, _power_below(min(room, tuning.CHUNK_BYTES) // made)))
    if fused:
        unroll = min(8, _power_below(tuning.TURN_OPERATIONS // len(fused.recurrence.nodes)))
    else:
        unroll = (
            tuning.BATCHED_UNROLL
            if horizon.steps >= tuning.LONG_STUDY and turn == tuning.TURN
            else 1
        )
    return Plan(
        BlockShape(cells, width, tiles, len(hardware.devices), slots),
        Layout(width, fused is not None or has_runs_last(program), on_cpu=False),
        ahead,
        guarded,
        min(ahead, unroll),
        turn // ahead,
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
