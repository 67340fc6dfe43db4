"""Which back end runs a program."""

import dataclasses
import math
import warnings
from typing import Literal

from adasto.engine.backends.plain import PlainBackend
from adasto.engine.backends.protocol import Backend, Background, Hardware, Horizon, Kernel, Request
from adasto.engine.backends.tuned.backend import TunedBackend, foreign_primitives
from adasto.engine.tracing.program import Program

_CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print"})


def backend_for(
    program: Program,
    hardware: Hardware,
    plan: Literal["cpu", "accelerator", "plain"] | None,
    horizon: Horizon,
) -> Backend:
    if plan == "plain":
        return PlainBackend(program, hardware, 'plan="plain" was asked for')
    if foreign := foreign_primitives(program):
        reason = f"the code uses {', '.join(foreign)}, which only jax.vmap can batch"
        return PlainBackend(program, hardware, reason)
    for_cpu = plan == "cpu" if plan else hardware.devices[0].platform == "cpu"
    if not for_cpu and program.primitives & _CALLBACKS:
        reason = "the code calls back into Python, which must see no step beyond a run's last"
        return PlainBackend(program, hardware, reason)
    if plan:  # asked for by name, it is used however short the study is
        return TunedBackend(program, hardware, for_cpu, horizon._replace(steps=math.inf))
    return _TunedOrPlain(TunedBackend(program, hardware, for_cpu, horizon))


@dataclasses.dataclass
class _TunedOrPlain:
    """The tuned back end rewrites the user's code, and may meet some that only `vmap` can take."""

    tuned: TunedBackend
    failure: str | None = None

    def obstacle(self, request: Request) -> str | None:
        return self.failure or self.tuned.obstacle(request)

    def working_bytes(self, request: Request) -> int:
        return self.tuned.working_bytes(request)

    def kernel(self, request: Request, background: Background) -> Kernel:
        try:
            return self.tuned.kernel(request, background)
        except MemoryError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
        self.failure = f"the tuned back end raised {reason}"
        plain = PlainBackend(self.tuned.program, self.tuned.hardware, self.failure)
        kernel = plain.kernel(request, background)  # the user's own mistake raises here too
        warnings.warn(
            "The tuned back end cannot compile this study, so it runs more slowly as plain "
            f'jax.vmap. Execution(plan="plain") skips the attempt. {reason}',
            stacklevel=1,
        )
        return kernel
