"""The processes joined by `jax.distributed`. Each advances its own share of the runs."""

import builtins
import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 2**24
"""What all processes together send at once, so that memory does not grow with their number."""
_MEETINGS = itertools.count()


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Every method but `share` must be called by all processes together."""

    index: int = 0
    count: int = 1

    def share(self, runs: int, index: int | None = None) -> slice:
        """The runs of a process."""
        index, size = self.index if index is None else index, math.ceil(runs / self.count)
        return slice(min(runs, index * size), min(runs, (index + 1) * size))

    @property
    def hears_sigterm(self) -> bool:
        """Whether `jax.distributed` does, from the moment that it was initialized."""
        return self.count > 1 and jax.config.jax_enable_preemption_service  # pyright: ignore

    def is_preempted(self) -> bool:
        """True in all processes at one call, soon after any of them has had SIGTERM."""
        return self.hears_sigterm and multihost_utils.reached_preemption_sync_point(next(_MEETINGS))

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, which JSON must be able to hold. It waits for late processes."""
        if self.count == 1:
            return [value]
        content = np.frombuffer(json.dumps(value).encode(), np.uint8)
        with _connection(), multihost_utils.live_devices(jax.devices()) as live:
            # That waits for as long as the others are alive, and a collective for 30 seconds.
            if len(live) < jax.device_count():
                raise RuntimeError("it no longer sends heartbeats")
            longest = multihost_utils.process_allgather(np.int32(len(content))).max()
            rows = multihost_utils.process_allgather(_message([content], longest))
        return [json.loads(bytes(row).rstrip(b"\0")) for row in rows]

    def on_first(self, action: Callable[[], Any]) -> Any:
        """What process 0 gets by doing something. If it raises, they all do, and none waits."""
        answer = failure = None
        try:
            if self.index == 0:
                answer = action()
        except (OSError, ValueError, MemoryError) as error:
            if self.count == 1:
                raise
            failure = type(error).__name__, str(error)
        answer, failure = self.gather([answer, failure])[0]
        if failure:
            raise getattr(builtins, failure[0], OSError)(failure[1])
        return answer

    def exchange(self, arrays: Sequence[np.ndarray]) -> None:
        """Fill arrays over (cell, run) with every process's share."""
        runs, most = arrays[0].shape[1], _MESSAGE_BYTES // self.count
        shares = [[x[:, self.share(runs, k)] for x in arrays] for k in range(self.count)]
        batches = [_batches(views, most) for views in shares if self.count > 1]
        for of_each in itertools.zip_longest(*batches, fillvalue=[]):
            longest = max(sum(view.nbytes for view in views) for views in of_each)
            with _connection():
                rows = multihost_utils.process_allgather(_message(of_each[self.index], longest))
            for views, row in zip(of_each, rows, strict=True):
                _unpack(row, views)

    def broadcast(self, arrays: Sequence[np.ndarray]) -> None:
        """Fill arrays with those of process 0."""
        for views in _batches(arrays if self.count > 1 else [], _MESSAGE_BYTES):
            message = _message(views, sum(view.nbytes for view in views))
            with _connection():
                _unpack(multihost_utils.broadcast_one_to_all(message.view(np.uint32)), views)


def _batches(arrays: Sequence[np.ndarray], most: int) -> Iterator[list[np.ndarray]]:
    """Views that cover the arrays, in lists of at most so many bytes."""

    def pieces(x: np.ndarray) -> Iterator[np.ndarray]:
        if x.nbytes <= most:
            yield x
        elif rows := most // x[0].nbytes:
            yield from (x[first : first + rows] for first in range(0, len(x), rows))
        else:
            yield from itertools.chain.from_iterable(map(pieces, x))

    batch, size = [], 0
    for piece in itertools.chain.from_iterable(map(pieces, arrays)):
        if size + piece.nbytes > most:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.nbytes
    if batch:
        yield batch


def _message(views: Sequence[np.ndarray], size: int) -> np.ndarray:
    """Their bytes, and zeros up to one of a few sizes, since each size is compiled."""
    padded = 4 ** math.ceil(math.log2(max(256, size)) / 2)
    content = b"".join(view.tobytes() for view in views)
    return np.frombuffer(content.ljust(padded, b"\0"), np.uint8)


def _unpack(message: np.ndarray, views: Sequence[np.ndarray]) -> None:
    start = 0
    for view in views:
        view[...] = np.frombuffer(message, view.dtype, view.size, start).reshape(view.shape)
        start += view.nbytes


@contextlib.contextmanager
def _connection() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, multihost_utils.ProcessFailureError) as error:
        raise ConnectionError(
            "Another process of this study has ended or cannot be reached. Start them all "
            f"again; with a snapshot they resume. JAX said: {error}"
        ) from None
