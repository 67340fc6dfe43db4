"""The cells of a grid that share a program."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adasto.engine.backends.tuned.plan import even_share
from adasto.engine.host.ensemble import bytes_per_run
from adasto.engine.tracing.program import Program

_PIECE_BYTES = 2**28


class Part(NamedTuple):
    program: Program
    digests: Callable[[], dict[str, str]]
    cells: dict[str, np.ndarray]
    places: np.ndarray
    """Their positions in the flattened grid."""

    def pieces(self, runs: int) -> list[Part]:
        """The part cut so that the states of one piece fit in memory."""
        most = max(1, _PIECE_BYTES // (runs * bytes_per_run(self.program, 0)[0]))
        size = even_share(len(self.places), most)
        rows = [slice(start, start + size) for start in range(0, len(self.places), size)]
        return [
            self._replace(cells={k: x[row] for k, x in self.cells.items()}, places=self.places[row])
            for row in rows
        ]
