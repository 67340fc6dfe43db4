"""Kernels compiled ahead of time, so that worker threads only call them."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.core
import numpy as np

from adasto.engine.backends.tuned.kernel import Kernel, route
from adasto.jaxprs.traced import trace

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
    """A kernel on some devices. Tracing happens here, under the caller's JAX configuration."""

    def __init__(self, kernel: Kernel, devices: tuple[Any, ...], background: Executor) -> None:
        self.plan, self.guarded = kernel.plan, kernel.guarded
        mesh = jax.sharding.Mesh(list(devices), "run")
        self.start, self.advance = (
            Executable(background.submit(function.lower(*args).compile), args[0])
            for function, args in jitted(kernel, mesh, _options(devices[0].platform))
        )
        program = kernel.program
        self.step_work = program.advance.cost.work + program.draw.cost.work // 2
        self.stride = _FIRST_CALL_WORK / (self.step_work * self.plan.cells * self.plan.layout.width)
        """The effort to ask of one call, in steps of one tile. The driver sets it by the clock."""


def jitted(
    kernel: Kernel, mesh: Any, options: dict[str, Any]
) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The kernel's `start` and `advance` with runs sharded over the mesh, and their arguments."""
    plan, program = kernel.plan, kernel.program
    shape = (plan.cells, plan.layout.width * plan.tiles)
    cells = jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape[:1], x.dtype), program.cell_type)
    block = jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape + x.shape, x.dtype), program.types)
    seed, indices = np.zeros(2, np.uint32), np.zeros(shape[1], np.int32)
    orders = route(plan, 0, 0, 0, np.zeros(0))
    yield _sharded(kernel.start, (cells, seed, indices), (None, None, 0), mesh, options)
    yield _sharded(kernel.advance, (cells, block, orders), (None, 1, None), mesh, options)


def _sharded(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    run_axes: tuple[int | None, ...],
    mesh: Any,
    options: dict[str, Any],
) -> tuple[Any, tuple[Any, ...]]:
    """`function` takes one device's share. Its large constants become a first argument."""
    traced = trace(function, *args)
    consts = traced.jaxpr.consts
    # As arguments, data sets are not copied into the program, where XLA would try to fold them.
    large = [k for k, const in enumerate(consts) if np.size(const) >= _LARGE_CONSTANT]

    def call(constants: list[jax.Array], *args: Any) -> Any:
        given = dict(zip(large, constants, strict=True))
        filled = [given.get(k, const) for k, const in enumerate(consts)]
        flat = jax.core.eval_jaxpr(traced.jaxpr, filled, *jax.tree.leaves(args))
        return jax.tree.structure(traced.output).unflatten(flat)

    def whole(arg: Any, axis: int | None) -> Any:
        def widen(x: Any) -> jax.ShapeDtypeStruct:
            shape = [size * (mesh.size if k == axis else 1) for k, size in enumerate(x.shape)]
            return jax.ShapeDtypeStruct(shape, x.dtype)

        return jax.tree.map(widen, arg)

    specs = tuple(jax.P() if k is None else jax.P(*[None] * k, "run") for k in (None, *run_axes))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    spread = jax.shard_map(
        call, mesh=mesh, in_specs=specs, out_specs=jax.P(None, "run"), check_vma=False
    )
    constants = jax.device_put([consts[k] for k in large], shardings[0])
    return (
        jax.jit(
            spread if mesh.size > 1 else call,
            in_shardings=shardings,
            out_shardings=jax.NamedSharding(mesh, jax.P(None, "run")),
            compiler_options=options,
        ),
        (constants, *map(whole, args, run_axes, strict=True)),
    )


def _options(platform: str) -> dict[str, Any]:
    if platform != "cpu":
        return {}
    return {
        "xla_cpu_prefer_vector_width": 512,
        # At level 3 LLVM unrolls short loops, and then fails to vectorise them.
        "xla_backend_optimization_level": 2,
        # The library's sums cost more to call than short ones take.
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        ),
        # Approximate roots would make a run's last bits depend on its place in a tile.
        "xla_cpu_enable_platform_dependent_math": False,
    }
