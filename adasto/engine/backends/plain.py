"""`jax.vmap` of the step, and nothing clever. It is the reference, and runs what others cannot."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from adasto.engine.backends.compiled import Form, as_they_are, fitting_kernel
from adasto.engine.backends.protocol import (
    HEADER,
    IDLE,
    Background,
    BlockShape,
    Hardware,
    Kernel,
    Loop,
    Request,
)
from adasto.engine.step.tracked import RUNNING, Tracked, end_if
from adasto.engine.tracing.program import Program
from adasto.problems.oracle import of_step
from adasto.pytrees import tree_bytes

_CPU_BYTES, _ACCELERATOR_BYTES = 2**22, 2**30
"""What the arrays of one block may take."""


@dataclasses.dataclass(frozen=True)
class PlainBackend:
    program: Program
    hardware: Hardware
    reason: str
    """Why the tuned back end is not used."""

    def obstacle(self, request: Request) -> str:
        return self.reason

    def working_bytes(self, request: Request) -> int:
        return self._shape(request, self.hardware.room).width * self.program.working_bytes

    def kernel(self, request: Request, background: Background) -> Kernel:
        def functions(room: int) -> tuple[PlainFunctions, BlockShape]:
            shape = self._shape(request, room)
            return PlainFunctions(self.program, shape), shape

        return fitting_kernel(functions, self.hardware, {}, background)

    def _shape(self, request: Request, room: int) -> BlockShape:
        devices, threads, processes = self.hardware
        budget = _CPU_BYTES if devices[0].platform == "cpu" else min(room, _ACCELERATOR_BYTES)
        most = max(1, budget // self.program.working_bytes)
        runs = math.ceil(request.runs / (len(devices) * threads * processes))
        width = min(2 ** math.ceil(math.log2(runs)), 2 ** int(math.log2(most)))
        slots = _CPU_BYTES // (width * max(1, tree_bytes(self.program.columns)))
        return BlockShape(1, width, 1, len(devices), min(64, max(1, slots)))


@dataclasses.dataclass(frozen=True)
class PlainFunctions:
    """Blocks of one cell, in which every run is watched at every step."""

    program: Program
    shape: BlockShape
    guarded = True
    loop = Loop("plain jax.vmap", 1, 1)

    @property
    def forms(self) -> list[Form]:
        return as_they_are(self.program)

    def start(self, forms: list[Any], settings: Any, seed: Any, indices: Any) -> Tracked:
        constants = self.program.signature.unpack(settings[0], forms)

        def one(index: jax.Array) -> Tracked:
            run = self.program.start(constants, seed, jnp.maximum(index, ~index))
            return run._replace(status=jnp.where(index < 0, IDLE, run.status))

        return jax.tree.map(lambda x: x[None], jax.vmap(one)(indices))

    def advance(self, forms: list[Any], settings: Any, block: Tracked, route: Any) -> Any:
        program, (start, horizon, marks, recorded) = self.program, route[:HEADER]
        constants = program.signature.unpack(settings[0], forms)

        def step(before: Tracked) -> Tracked:
            run = before.run
            drawn = of_step(program.draw(run.key, run.step // 2), run.step)
            after = program.advance(constants, before, drawn, horizon // 2)
            return optax.tree.where(before.status == RUNNING, after, before)

        def record(runs: Tracked, slots: list[jax.Array], mark: jax.Array) -> Any:
            columns, is_finite = jax.vmap(program.measure, (None, 0, None))(
                constants, runs, horizon
            )
            slots = [x.at[:, mark].set(column) for x, column in zip(slots, columns, strict=True)]
            return runs._replace(status=end_if(is_finite, runs.status)), slots

        def to_mark(mark: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            reached, runs, slots = carry
            reached, runs = lax.while_loop(
                lambda x: (x[0] < route[HEADER + mark]) & jnp.any(x[1].status == RUNNING),
                lambda x: (x[0] + 1, jax.vmap(step)(x[1])),
                (reached, runs),
            )
            return reached, *lax.cond(mark < recorded, record, lambda *x: x[:2], runs, slots, mark)

        leading = self.shape.width, self.shape.slots
        slots = [jnp.zeros(leading + x.shape, x.dtype) for x in program.columns]
        runs = jax.tree.map(lambda x: x[0], block)
        _, runs, slots = lax.fori_loop(np.int32(0), marks, to_mark, (start, runs, slots))
        return jax.tree.map(lambda x: x[None], (runs, slots))
