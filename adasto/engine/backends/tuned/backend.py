"""The tuned kernels, behind the back ends' protocol."""

import dataclasses
import functools

import jax
import jax.extend.core.primitives
from jax.extend import core

from adasto.engine.backends.compiled import kernel_of
from adasto.engine.backends.protocol import Background, Hardware, Kernel, Request
from adasto.engine.backends.tuned import tuning
from adasto.engine.backends.tuned.kernel import TunedFunctions
from adasto.engine.backends.tuned.plan import bytes_per_run, plan_for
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

    def working_bytes(self, request: Request) -> int:
        plan = plan_for(self.program, self.hardware, request, self.for_cpu)
        return plan.shape.width * bytes_per_run(self.program, plan.shape.cells, plan.ahead)

    def kernel(self, request: Request, background: Background) -> Kernel:
        plan, devices = (
            plan_for(self.program, self.hardware, request, self.for_cpu),
            self.hardware.devices,
        )
        options = tuning.XLA_OPTIONS if devices[0].platform == "cpu" else {}
        return kernel_of(TunedFunctions(self.program, plan), plan, devices, options, background)


def can_run(program: Program) -> bool:
    """Whether all of a program's operations may be batched one at a time.

    Other libraries' primitives may look across the runs, as Equinox's do to end a loop or to raise
    an error, and a mutable array cannot pass from one equation's `vmap` to the next.
    """
    return program.primitives <= _ordinary_primitives()


@functools.cache
def _ordinary_primitives() -> frozenset[str]:
    modules = jax.extend.core.primitives, jax.lax, jax.lax.linalg
    known = {
        x.name for each in modules for x in vars(each).values() if isinstance(x, core.Primitive)
    }
    return (_UNEXPORTED | known) - {"get", "swap"}
