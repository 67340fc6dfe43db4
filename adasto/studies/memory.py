"""Refusing a study that would not fit, before anything is allocated."""

from collections.abc import Callable
from typing import Any

import numpy as np

from adasto.engine.backends.choice import backend_for
from adasto.engine.backends.protocol import Horizon, Request, even_share
from adasto.engine.host.ensemble import bytes_per_run
from adasto.engine.host.execution import Execution
from adasto.engine.host.limits import available_bytes
from adasto.engine.tracing.cells import Part

_PIECE_BYTES = 2**28


def needs(
    parts: list[Part],
    execution: Execution,
    runs: int,
    planned_runs: int,
    marks: np.ndarray,
    held: Callable[[Any], int],
) -> dict[str, int]:
    """The bytes that a study takes on the host, by what takes them and how to lower it."""
    (hardware, cluster), states, records, tiles = execution.placement(), [], [], []
    checkpoints = len(marks)
    for part in parts:
        program, cells = part.program, len(part.places)
        state, record = bytes_per_run(program, checkpoints)
        states.append(cells * runs * state)
        records.append(cells * (runs * (record + 32) + 8 * checkpoints) + 32 * checkpoints)
        backend = backend_for(program, hardware, execution.plan, Horizon.of(marks))
        tiles.append(backend.working_bytes(Request(cells, planned_runs, program.has_stop)))
    on_host = hardware.threads * len(hardware.devices) * (hardware.devices[0].platform == "cpu")
    # Parts are joined at the end, and a snapshot or another process's share is read whole.
    alone = len(parts) == cluster.count == 1 and execution.snapshot is None
    copies = 1 if alone else 2
    advice = " or pass keep_state=False" * (len(parts[0].places) > 1)
    return {
        f"the runs' states: lower runs{advice}": copies * held(states),
        "the records: lower runs, record less or pass record=None": copies * sum(records),
        "one step's arrays: lower the batch size or the dimension": on_host * max(tiles),
    }


def pieces(part: Part, runs: int) -> list[Part]:
    """The part cut so that the states of one piece fit in memory."""
    most = max(1, _PIECE_BYTES // (runs * bytes_per_run(part.program, 0)[0]))
    size = even_share(len(part.places), most)
    return [part.keep(slice(start, start + size)) for start in range(0, len(part.places), size)]


def require(needs: dict[str, int]) -> None:
    """Raise unless the sum fits. Each key names a need and how to lower it."""
    total = sum(needs.values())
    if total > 2**24 and total > (free := available_bytes()):
        parts = [
            f"  {in_words(size)} for {what}" for what, size in needs.items() if size > total / 100
        ]
        summary = f"This study needs {in_words(total)}, and {in_words(free)} is free:"
        raise MemoryError("\n".join([summary, *parts]))


def in_words(count: int) -> str:
    if count < 1e6:
        return f"{count / 1e3:,.0f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
