"""Which back end runs a program."""

import dataclasses
import warnings
from typing import Literal

from adasto.engine.backends.plain import PlainBackend
from adasto.engine.backends.protocol import Backend, Background, Hardware, Kernel, Request
from adasto.engine.backends.tuned.backend import TunedBackend, can_run
from adasto.engine.tracing.program import Program


def backend_for(
    program: Program, hardware: Hardware, plan: Literal["cpu", "accelerator", "plain"] | None
) -> Backend:
    plain = PlainBackend(program, hardware)
    if plan == "plain" or not can_run(program):
        return plain
    if plan:
        return TunedBackend(program, hardware, for_cpu=plan == "cpu")
    on_cpu = hardware.devices[0].platform == "cpu"
    return _OrElse(TunedBackend(program, hardware, for_cpu=on_cpu), plain)


@dataclasses.dataclass(frozen=True)
class _OrElse:
    """The tuned back end rewrites the user's code, and may meet some that only `vmap` can take."""

    tuned: Backend
    plain: Backend

    def working_bytes(self, request: Request) -> int:
        return self.tuned.working_bytes(request)

    def kernel(self, request: Request, background: Background) -> Kernel:
        try:
            return self.tuned.kernel(request, background)
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
        kernel = self.plain.kernel(request, background)  # the user's own mistake raises here too
        warnings.warn(
            "The tuned back end cannot compile this study, so it runs more slowly as plain "
            f'jax.vmap. Execution(plan="plain") skips the attempt. {reason}',
            stacklevel=1,
        )
        return kernel
