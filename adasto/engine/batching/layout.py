"""Arrays that hold one value per run of a block."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerRun:
    """A value that differs between runs. A bare array beside it is shared by all of them."""

    array: jax.Array


def is_per_run(value: Any) -> bool:
    return isinstance(value, PerRun)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a block holds its runs."""

    width: int
    runs_last: bool
    """Runs on the last axis fill vector registers even when a run has two coordinates."""
    on_cpu: bool

    @property
    def axis(self) -> int:
        return -1 if self.runs_last else 0

    def pack(self, runs_first: jax.Array) -> PerRun:
        return PerRun(jnp.moveaxis(runs_first, 0, self.axis))

    def unpack(self, value: Any) -> jax.Array:
        return jnp.moveaxis(self.spread(value), self.axis, 0)

    def spread(self, value: Any) -> jax.Array:
        """The array with an axis of runs, which a shared value gains by repetition."""
        if is_per_run(value):
            return value.array
        rank = jnp.ndim(value)
        if self.runs_last:
            return lax.broadcast_in_dim(value, (*jnp.shape(value), self.width), range(rank))
        return lax.broadcast(value, (self.width,))

    def single(self, value: Any) -> jax.ShapeDtypeStruct:
        """The type that one run sees."""
        if not is_per_run(value):
            return jax.ShapeDtypeStruct(jnp.shape(value), jax.typeof(value).dtype)
        shape = value.array.shape
        return jax.ShapeDtypeStruct(shape[:-1] if self.runs_last else shape[1:], value.array.dtype)
