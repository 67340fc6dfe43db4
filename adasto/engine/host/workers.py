"""The threads that feed blocks to the device, while the caller's thread stays free for Ctrl-C."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from adasto.engine.host.execution import usual_jax
from adasto.engine.host.limits import cores
from adasto.engine.host.progress import Progress

_PATIENCE_SECONDS = 1.2


class Workers:
    """A pool for one study. Tasks check `should_pause` between calls to the device."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._pool = concurrent.futures.ThreadPoolExecutor(cores() + 2, "adasto")
        self.deadline = float("inf")
        self.writing = threading.Lock()
        """Held while runs are put back or saved, so that no snapshot holds half of a run."""
        self._halted = threading.Event()

    def should_pause(self) -> bool:
        return self._halted.is_set() or time.monotonic() > self.deadline

    def run(self, tasks: Sequence[Callable[[], None]], threads: int) -> None:
        """Do the tasks, or as many as fit before the deadline."""
        # The rest of JAX's configuration is part of the compiled kernels. This one is read
        # again when they are called, and `jax.enable_x64` holds for one thread only.
        x64, queue = jax.enable_x64.value, iter(tasks)

        def work() -> None:
            with jax.enable_x64(x64), usual_jax():
                for task in queue:
                    task()
                    if self.should_pause():
                        return

        futures = [self._pool.submit(work) for _ in range(min(threads, len(tasks)))]
        try:
            self._wait(futures)
        except BaseException:
            self._halted.set()
            concurrent.futures.wait(futures, _PATIENCE_SECONDS)
            raise

    def side_by_side(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """The results of jobs that cannot be halted, such as compilations."""
        futures = [self._pool.submit(job) for job in jobs]
        self._wait(futures)
        return [future.result() for future in futures]

    def _wait(self, pending: Any) -> None:
        while pending:
            done, pending = concurrent.futures.wait(pending, 0.1, "FIRST_EXCEPTION")
            for future in done:
                future.result()
            self.progress.show()

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self.progress.close()
