"""The Threefry-2x32 generator with 20 rounds (Salmon, Moraes, Dror and Shaw, SC 2011)."""

from collections.abc import Callable
from typing import Any

import numpy as np

type Words = tuple[Any, Any]
"""Two uint32 arrays, of NumPy or of JAX."""

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 20
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: Words, counter: Words, pause: Callable[[Words], Words] = tuple) -> Words:
    """Encrypt a counter. The rounds are written out because XLA vectorises no rolled loop.

    The words go through `pause` after each third of the rounds.
    """
    keys = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for turn in range(_ROUNDS):
        rotation = _ROTATIONS[turn % 8]
        a = a + b
        b = ((b << np.uint32(rotation)) | (b >> np.uint32(32 - rotation))) ^ a
        if turn % 4 == 3:
            injection = turn // 4 + 1
            a = a + keys[injection % 3]
            b = b + (keys[(injection + 1) % 3] + np.uint32(injection))
        if turn % 7 == 6:
            a, b = pause((a, b))
    return a, b
