"""Refusing a study that would not fit, before anything is allocated."""

import contextlib
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
