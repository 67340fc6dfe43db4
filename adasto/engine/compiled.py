"""Kernels compiled ahead of time, so that worker threads only call them."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.core
import numpy as np

from adasto.engine.batching.traced import trace
from adasto.engine.kernel import Kernel, route

_LARGE_CONSTANT = 4096
_FIRST_CALL_WORK = 1e7


@dataclasses.dataclass
class Executable:
    """A function that is being compiled in the background, and the data it closes over."""

    compiled: Future[Any]
    constants: list[jax.Array]

    def __call__(self, *args: Any) -> Any:
        return self.compiled.result()(self.constants, *args)


class CompiledKernel:
    """A kernel on a device. Tracing happens here, under the caller's JAX configuration."""

    def __init__(self, kernel: Kernel, device: Any, background: Executor) -> None:
        self.plan, self.guarded = kernel.plan, kernel.guarded
        self.start, self.advance = (
            _compile(function, args, device, background) for function, args in signatures(kernel)
        )
        self.step_work = kernel.program.advance.cost.work + kernel.program.draw.cost.work // 2
        self.block_work = self.step_work * self.plan.cells * self.plan.layout.width
        self.stride = _FIRST_CALL_WORK / self.block_work
        """The effort to ask of one call, in steps. The driver adjusts it from the clock."""


def signatures(kernel: Kernel) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """The kernel's two functions, each with the types of its arguments."""
    plan, program = kernel.plan, kernel.program
    runs = (plan.cells, plan.layout.width)
    cells = jax.tree.map(lambda x: jax.ShapeDtypeStruct(runs[:1], x.dtype), program.cell_type)
    block = jax.tree.map(lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype), program.types)
    return [
        (kernel.start, (cells, np.zeros(2, np.uint32), np.zeros(runs[1], np.int32))),
        (kernel.advance, (cells, block, route(plan, 0, 0, 0, np.zeros(0)))),
    ]


def _compile(
    function: Callable[..., Any], args: tuple[Any, ...], device: Any, background: Executor
) -> Executable:
    traced = trace(function, *args)
    consts = traced.jaxpr.consts
    # As arguments, data sets are not copied into the program, where XLA would try to fold them.
    large = [k for k, const in enumerate(consts) if np.size(const) >= _LARGE_CONSTANT]

    def call(constants: list[jax.Array], *args: Any) -> Any:
        given = dict(zip(large, constants, strict=True))
        filled = [given.get(k, const) for k, const in enumerate(consts)]
        flat = jax.core.eval_jaxpr(traced.jaxpr.jaxpr, filled, *jax.tree.leaves(args))
        return jax.tree.structure(traced.output).unflatten(flat)

    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "run"), jax.P())
    constants = jax.device_put([consts[k] for k in large], sharding)
    jitted = jax.jit(call, in_shardings=sharding, compiler_options=_options(device.platform))
    return Executable(background.submit(jitted.lower(constants, *args).compile), constants)


def _options(platform: str) -> dict[str, Any]:
    if platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if jax.__version_info__ < (0, 11):  # its new emitters do not vectorise these loops
        options["xla_cpu_use_fusion_emitters"] = False
    return options
