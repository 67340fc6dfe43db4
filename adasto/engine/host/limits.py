"""The cores and memory that this process may use, within its job's or container's limits."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    limits = [os.process_cpu_count() or 1]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
                limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def available_bytes() -> int:
    limits, process = [psutil.virtual_memory().available], psutil.Process()
    for group in _groups("memory"):
        # What the group has in the page cache can be given back, so it does not count.
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with contextlib.suppress(OSError, ValueError):
                most = int((group / limit).read_text())
                limits.append(most - _usage(group, used, process.memory_info().rss))
    if psutil.LINUX and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:  # pyright: ignore
        limits.append(cap - process.memory_info().vms)
    return max(0, min(limits))


def _usage(group: Path, name: str, otherwise: int) -> int:
    with contextlib.suppress(OSError, KeyError):
        return int(dict(map(str.split, (group / "memory.stat").read_text().splitlines()))[name])
    return otherwise


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's Linux control group and of those above it, in v1 and v2."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_MOUNTS / controllers / each for each in (own, *own.parents))
