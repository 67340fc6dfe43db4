"""The processes joined by `jax.distributed`. Each advances its own share of the runs."""

import builtins
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 2**25


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Every method but `share` must be called by all processes together."""

    index: int = 0
    count: int = 1

    def share(self, runs: int, index: int | None = None) -> slice:
        """The runs of a process."""
        index, size = self.index if index is None else index, math.ceil(runs / self.count)
        return slice(min(runs, index * size), min(runs, (index + 1) * size))

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, which JSON must be able to hold."""
        if self.count == 1:
            return [value]
        return [json.loads(bytes(each)) for each in self._gather_bytes(json.dumps(value).encode())]

    def on_first(self, action: Callable[[], Any]) -> None:
        """Do something in process 0. If it raises, they all do, and none is left waiting."""
        failure = None
        try:
            if self.index == 0:
                action()
        except (OSError, ValueError, MemoryError) as error:
            if self.count == 1:
                raise
            failure = type(error).__name__, str(error)
        if failure := self.gather(failure)[0]:
            raise getattr(builtins, failure[0], OSError)(failure[1])

    def exchange(self, arrays: Sequence[np.ndarray]) -> None:
        """Fill arrays over (cell, run) with every process's share."""
        runs = arrays[0].shape[1]
        self._spread([[x[:, self.share(runs, k)] for x in arrays] for k in range(self.count)])

    def broadcast(self, arrays: Sequence[np.ndarray]) -> None:
        """Fill arrays with those of process 0."""
        self._spread([list(arrays), *[[]] * (self.count - 1)])

    def _spread(self, owned: list[list[np.ndarray]]) -> None:
        if self.count == 1:
            return
        received = self._gather_bytes(b"".join(view.tobytes() for view in owned[self.index]))
        for views, content in zip(owned, received, strict=True):
            start = 0
            for view in views:
                view[...] = (
                    content[start : start + view.nbytes].view(view.dtype).reshape(view.shape)
                )
                start += view.nbytes

    def _gather_bytes(self, content: bytes) -> list[np.ndarray]:
        """Messages come in few sizes, since each size is compiled, and none fills a device."""
        sizes = self._allgather(np.array([len(content)], np.int64).view(np.uint8)).view(np.int64)[
            :, 0
        ]
        message = min(_MESSAGE_BYTES, 16 ** math.ceil(math.log(max(256, sizes.max()), 16)))
        padded = np.zeros(message * max(1, math.ceil(sizes.max() / message)), np.uint8)
        padded[: len(content)] = np.frombuffer(content, np.uint8)
        whole = np.hstack([self._allgather(piece) for piece in padded.reshape(-1, message)])
        return [row[:size] for row, size in zip(whole, sizes, strict=True)]

    def _allgather(self, message: np.ndarray) -> np.ndarray:
        try:
            return np.array(multihost_utils.process_allgather(message))
        except (RuntimeError, ValueError) as error:
            raise ConnectionError(
                "Another process of this study has ended or cannot be reached. Start them all "
                f"again; with a snapshot they resume. JAX said: {error}"
            ) from None
