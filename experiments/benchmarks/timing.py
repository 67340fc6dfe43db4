"""Clocks and tables."""

import dataclasses
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax


@dataclasses.dataclass
class Timed:
    """A job with the time of its first call and the best of its later ones."""

    job: Callable[[], Any]
    first: float = 0.0
    best: float = float("inf")
    output: Any = None

    def __post_init__(self) -> None:
        self.first = self._once()

    def repeat(self, times: int) -> Timed:
        self.best = min(self.best, *(self._once() for _ in range(times)))
        return self

    def _once(self) -> float:
        began = time.perf_counter()
        self.output = jax.block_until_ready(self.job())
        return time.perf_counter() - began


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A Markdown table, printed row by row as the rows are measured."""
    for row in (header, ["---"] * len(header)):
        print(f"| {' | '.join(row)} |")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def machine() -> str:
    device = jax.devices()[0]
    return (
        f"{jax.device_count()} × {device.device_kind} on {platform.machine()}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )
