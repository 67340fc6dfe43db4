"""What surrounds a running study: its threads, its snapshot and the other processes."""

import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from adasto.engine.host.execution import Execution
from adasto.engine.host.progress import Progress
from adasto.engine.host.snapshot import Contents, Identity, Snapshot
from adasto.engine.host.workers import Workers

_PAUSE_SECONDS = 3.0
_PAUSE_SHARE = 0.04
"""Of the time, the most that saving and talking to other processes may take."""
_TERMINATED = 128 + signal.SIGTERM
"""The exit status by which shells report that signal."""


class Session:
    """A context that saves progress every few seconds, at Ctrl-C or SIGTERM, and at the end."""

    def __init__(self, execution: Execution, runs: int, identity: Callable[[], Identity]) -> None:
        self.hardware, self.cluster = execution.placement()
        if self.hardware.is_compile_only:
            raise ValueError(
                "Compile-only devices cannot run a study. Pass them to adasto.explain."
            )
        wanted = execution.progress if self.cluster.index == 0 else False
        self.workers = Workers(Progress(runs / self.cluster.count, wanted))
        self._check_code, self._snapshot = execution.check_snapshot, None
        self._contents: Callable[[], Contents] | None = None
        self._pauses = execution.snapshot is not None or self.cluster.count > 1
        self._next_save = 0.0
        self._takes_sigterm = self._was_terminated = False
        if self._pauses:
            known = identity()
            if len({str(each) for each in self.cluster.gather(known)}) > 1:
                raise ValueError(
                    "The processes were given different studies. To run one alone, pass "
                    "Execution(devices=jax.local_devices())."
                )
            if execution.snapshot is not None:
                self._snapshot = Snapshot(execution.snapshot, known)

    def resume(self, restore: Callable[[Contents], None], contents: Callable[[], Contents]) -> None:
        """Fill the arrays of `contents()` from the snapshot, if there is one, and keep it current.

        `restore` raises a ValueError with a reason if what was saved does not fit.
        """
        if snapshot := self._snapshot:

            def read() -> bool:
                if saved := snapshot.open(self._check_code):
                    try:
                        restore(saved)
                    except ValueError as reason:
                        raise snapshot.refusal(str(reason)) from None
                return saved is not None

            if self.cluster.on_first(read):
                self.cluster.broadcast(list(contents()[1].values()))
            self._contents = contents
        if self._pauses and not self.cluster.hears_sigterm:
            self._take_sigterm()
        self._next_save = time.monotonic() + _PAUSE_SECONDS

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        self.workers.run(tasks, self.hardware.threads)

    def meet(self, busy: bool, arrays: Sequence[np.ndarray]) -> bool:
        """Called when the workers pause or finish. Says whether any process has work left.

        If none has, every process holds the whole of `arrays` afterwards.
        """
        if not self._pauses:
            return busy
        due = self._snapshot is not None and time.monotonic() >= self._next_save
        busies, dues, signals = zip(
            *self.cluster.gather([busy, due, self._was_terminated or self.cluster.is_preempted()]),
            strict=True,
        )
        busy, due, began = any(busies), dues[0] or any(signals), time.monotonic()
        if due or not busy:
            self.cluster.exchange(arrays)
        if due:
            self.cluster.on_first(self._save)
            spent = time.monotonic() - began
            self._next_save = time.monotonic() + max(_PAUSE_SECONDS, spent / _PAUSE_SHARE)
        if any(signals):
            self._contents = None  # it has just been saved
            raise SystemExit(_TERMINATED)
        self.set_deadline()
        return busy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self._contents:
                self.cluster.on_first(self._save)
            elif kind in (KeyboardInterrupt, SystemExit) and self.cluster.count == 1:
                self._save()
        finally:
            self.workers.close()
            if self._snapshot:
                self._snapshot.close()
            if self._takes_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._was_terminated and kind is None:
            raise SystemExit(_TERMINATED)

    def _take_sigterm(self) -> None:
        """Schedulers send it before a kill. A handler of the user's own is left in place."""

        def pause(*_: object) -> None:
            self._was_terminated = True
            self.set_deadline()

        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if is_free and threading.current_thread() is threading.main_thread():
            self._takes_sigterm = True
            signal.signal(signal.SIGTERM, pause)

    def _save(self) -> None:
        if self._snapshot and self._contents:
            with self.workers.writing:
                self._snapshot.save(*self._contents())

    def set_deadline(self) -> None:
        if self._was_terminated:
            self.workers.deadline = -math.inf
        elif self.cluster.count > 1:
            # Processes meet often even between saves, so that each notices when another has died.
            self.workers.deadline = time.monotonic() + _PAUSE_SECONDS
        elif self._pauses:
            self.workers.deadline = self._next_save
