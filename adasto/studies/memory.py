"""Refusing a study that would not fit, before anything is allocated."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from adasto.engine.backends.tuned.plan import plan_for, working_bytes
from adasto.engine.host.ensemble import bytes_per_run
from adasto.engine.host.execution import Execution
from adasto.studies.part import Part

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def needs(
    parts: list[Part],
    execution: Execution,
    runs: int,
    planned_runs: int,
    checkpoints: int,
    held: Callable[[Any], int],
) -> dict[str, int]:
    """The bytes that a study takes on the host, by what takes them and how to lower it."""
    placement, states, records, tiles = execution.placement(), [], [], []
    for program, _, _, places in parts:
        state, record = bytes_per_run(program, checkpoints)
        plan = plan_for(program, placement, len(places), planned_runs, program.has_stop)
        states.append(len(places) * runs * state)
        records.append(len(places) * (runs * (record + 32) + 8 * checkpoints) + 32 * checkpoints)
        tiles.append(plan.layout.width * working_bytes(program, plan.cells, plan.ahead))
    on_host = placement.threads * len(placement.devices) * (placement.devices[0].platform == "cpu")
    # Parts are joined at the end, and a snapshot or another process's share is read whole.
    alone = len(parts) == placement.cluster.count == 1 and execution.snapshot is None
    copies = 1 if alone else 2
    advice = " or pass keep_state=False" * (len(parts[0].places) > 1)
    return {
        f"the runs' states: lower runs{advice}": copies * held(states),
        "the records: lower runs, record less or pass record=None": copies * sum(records),
        "one step's arrays: lower the batch size or the dimension": on_host * max(tiles),
    }


def available_bytes() -> int:
    """Free memory on the host, within any cap on this container or process."""
    limits = [psutil.virtual_memory().available]
    process = psutil.Process()
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()) - process.memory_info().rss)
    if psutil.LINUX and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:  # pyright: ignore
        limits.append(cap - process.memory_info().vms)
    return max(0, min(limits))


def require(needs: dict[str, int]) -> None:
    """Raise unless the sum fits. Each key names a need and how to lower it."""
    total = sum(needs.values())
    if total > 2**24 and total > (free := available_bytes()):
        parts = [
            f"  {_size(size)} for {what}" for what, size in needs.items() if size > total / 100
        ]
        raise MemoryError(
            "\n".join([f"This study needs {_size(total)}, and {_size(free)} is free:", *parts])
        )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
