"""How to run a study. Nothing here changes what is computed."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Literal

import jax

from adasto.engine.backends.protocol import Hardware
from adasto.engine.host.cluster import Cluster
from adasto.engine.host.limits import cores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """How to run a study; never what is computed."""

    progress: bool | None = None
    """Whether to show a bar once the work has taken a second. None: in a terminal or notebook."""
    devices: Any = None
    """A platform's name, a device or a list of devices. None: all that JAX uses by default."""
    snapshot: str | os.PathLike[str] | None = None
    """A file that keeps the progress. The same call resumes it, and a larger one extends it."""
    check_snapshot: bool = True
    """Whether a snapshot must match the traced code, which an upgrade of a library can change."""
    plan: Literal["cpu", "accelerator", "plain"] | None = None
    """How runs are batched. None: tuned to the devices. "plain" is `jax.vmap` of the step and
    nothing clever, which is several times slower. Every plan runs on any device. "accelerator"
    is what a GPU gets for a long study."""

    def __post_init__(self) -> None:
        if self.plan not in (None, "cpu", "accelerator", "plain"):
            raise ValueError(
                f'plan must be "cpu", "accelerator", "plain" or None, not {self.plan!r}.'
            )
        if not isinstance(self.snapshot, str | os.PathLike | None):
            raise TypeError(f"snapshot must be a path, not {self.snapshot!r}.")

    def placement(self) -> tuple[Hardware, Cluster]:
        """The devices of this process, and its place among the others."""
        devices = _devices(self.devices)
        local = tuple(x for x in devices if x.process_index == jax.process_index())
        processes = len({device.process_index for device in devices})
        if len({x.platform for x in local}) != 1 or processes not in (1, jax.process_count()):
            raise ValueError(
                "devices must be of one kind, and belong to this process alone or to all "
                f"processes: {list(devices)}."
            )
        counts = collections.Counter(device.process_index for device in jax.devices())
        if processes > 1 and len(set(counts.values())) > 1:
            raise ValueError(
                "Every process needs the same number of devices for JAX to pass results between "
                f"them, and by process they have {dict(sorted(counts.items()))}."
            )
        # An accelerator takes one block at a time, and the CPU one per core.
        per_core = local[0].platform == "cpu" and self.plan != "accelerator"
        threads = max(1, cores() // len(local)) if per_core else 1
        return Hardware(local, threads, processes), Cluster(
            jax.process_index() % processes, processes
        )


@contextlib.contextmanager
def usual_jax() -> Iterator[None]:
    """Set aside, in this thread, the JAX options under which a study cannot run.

    A study compiles, shards over its own mesh, moves arrays freely, and takes NaN as an outcome.
    """
    try:
        no_mesh = jax.set_mesh(None)
    except ValueError:  # JAX allows it only outside its transformations
        raise TypeError(
            "A study runs on the host, so it cannot be called under jit, vmap or grad. "
            "Use adasto.Stepper there."
        ) from None
    with (
        no_mesh,
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


def _devices(wanted: Any) -> tuple[Any, ...]:
    chosen = jax.default_device.value if wanted is None else wanted
    if chosen is None or isinstance(chosen, str):
        try:
            return tuple(jax.devices(chosen))
        except RuntimeError as error:
            raise ValueError(f"JAX has no {chosen!r} device here: {error}") from None
    devices = chosen if isinstance(chosen, list | tuple) else (chosen,)
    if not all(isinstance(device, jax.Device) for device in devices):  # pyright: ignore
        raise TypeError(f"devices must be a platform's name or JAX devices, not {chosen!r}.")
    return tuple(dict.fromkeys(devices))
