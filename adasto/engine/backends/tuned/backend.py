"""The tuned kernels, behind the back ends' protocol."""

import dataclasses
import functools

import jax
import jax.extend.core.primitives
from jax.extend import core

from adasto.engine.backends.compiled import fitting_kernel
from adasto.engine.backends.protocol import Background, Hardware, Horizon, Kernel, Request
from adasto.engine.backends.tuned import tuning
from adasto.engine.backends.tuned.accelerator.plan import accelerator_plan, fusion
from adasto.engine.backends.tuned.kernel import TunedFunctions
from adasto.engine.backends.tuned.plan import Plan, bytes_per_run, cpu_plan
from adasto.engine.tracing.program import Program

_UNEXPORTED = frozenset(
    """debug_callback debug_print empty geqp3 geqrf layout_constraint platform_index pure_callback
    ragged_dot_general random_clone random_gamma_grad random_poisson random_unwrap random_wrap
    remat_opt""".split()  # noqa: SIM905
)
"""JAX's own primitives that its public modules do not list, and that act on one run at a time."""


@dataclasses.dataclass(frozen=True)
class TunedBackend:
    program: Program
    hardware: Hardware
    for_cpu: bool
    """Which kind of device the blocks are shaped for. Either plan runs on any."""
    horizon: Horizon

    def working_bytes(self, request: Request) -> int:
        plan = self._plan(request, self.hardware.room)
        return plan.shape.width * bytes_per_run(self.program, plan.shape.cells, plan.ahead)

    def kernel(self, request: Request, background: Background) -> Kernel:
        options = tuning.XLA_OPTIONS if self.hardware.devices[0].platform == "cpu" else {}

        def functions(room: int) -> tuple[TunedFunctions, Plan]:
            plan = self._plan(request, room)
            return TunedFunctions(self.program, plan), plan

        return fitting_kernel(functions, self.hardware, options, background)

    def obstacle(self, request: Request) -> str | None:
        if self.for_cpu:
            return None
        step = fusion(self.program, self.hardware, request.guarded, self.horizon)
        return f"steps cannot share a kernel, since {step}" if isinstance(step, str) else None

    def _plan(self, request: Request, room: int) -> Plan:
        if self.for_cpu:
            return cpu_plan(self.program, self.hardware, request)
        return accelerator_plan(self.program, self.hardware, request, room, self.horizon)


def foreign_primitives(program: Program) -> list[str]:
    """Those of a program's operations that may not be batched one at a time.

    Other libraries' primitives may look across the runs, as Equinox's do to end a loop or to raise
    an error, and a mutable array cannot pass from one equation's `vmap` to the next.
    """
    return sorted(program.primitives - _ordinary_primitives())


@functools.cache
def _ordinary_primitives() -> frozenset[str]:
    modules = jax.extend.core.primitives, jax.lax, jax.lax.linalg
    known = {
        x.name for each in modules for x in vars(each).values() if isinstance(x, core.Primitive)
    }
    return (_UNEXPORTED | known) - {"get", "swap"}
