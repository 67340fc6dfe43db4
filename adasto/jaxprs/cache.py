"""What has been traced or compiled, by the key of its code. It holds none of the users' data."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax.extend.backend
from jax.extend import core

from adasto.jaxprs.lifting import Key
from adasto.jaxprs.traced import equations

_MOST_BYTES = 2**29
_BYTES_EACH, _BYTES_PER_EQUATION = 2**21, 2**13
"""What compiled code keeps resident on the CPU, where XLA reports no size for it."""


class _Cache:
    """The least recently used entries go first."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[tuple[Key, Hashable], tuple[Any, int]]
        self.entries, self.lock = collections.OrderedDict(), threading.Lock()

    def get(self, key: tuple[Key, Hashable]) -> Any:
        with self.lock:
            if key not in self.entries:
                return None
            self.entries.move_to_end(key)
            return self.entries[key][0]

    def put(self, key: tuple[Key, Hashable], value: Any, size: int) -> None:
        with self.lock:
            # A callback's function can hold data, so only the latest such code is kept.
            for other in list(self.entries) if key[0].opaque else ():
                if other[0].opaque and other[0] != key[0]:
                    del self.entries[other]
            self.entries[key] = value, size
            total = sum(size for _, size in self.entries.values())
            while total > _MOST_BYTES and len(self.entries) > 1:
                total -= self.entries.popitem(last=False)[1][1]

    def cache_clear(self) -> None:
        with self.lock:
            self.entries.clear()


@functools.cache
def _cache() -> _Cache:
    cache = _Cache()
    jax.extend.backend.register_backend_cache(cache, "adasto")  # for `jax.clear_caches`
    return cache


def cached[T](code: Key, purpose: Hashable, make: Callable[[], tuple[T, int]]) -> T:
    """What `make` gives, with its size in bytes, for this code and purpose."""
    if (value := _cache().get((code, purpose))) is None:
        value, size = make()
        _cache().put((code, purpose), value, size)
    return value


def compiled_bytes(jaxpr: core.Jaxpr) -> int:
    """About what a jaxpr takes in memory once it is compiled."""
    return _BYTES_EACH + _BYTES_PER_EQUATION * sum(1 for _ in equations(jaxpr))
