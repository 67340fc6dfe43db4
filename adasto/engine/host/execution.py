"""How to run a study. Nothing here changes what is computed."""

import dataclasses
import os
from typing import Any, Literal

import jax

from adasto.engine.host.cluster import Cluster


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of this process that a study uses, and how it feeds them."""

    devices: tuple[Any, ...]
    cpu_plan: bool
    cluster: Cluster

    @property
    def threads(self) -> int:
        """Blocks in flight at once. An accelerator takes one, and the CPU one per core."""
        return max(1, cores() // len(self.devices)) if self.cpu_plan else 1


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
    plan: Literal["cpu", "accelerator"] | None = None
    """How blocks are shaped. None: to suit the devices. Either plan runs on any device."""

    def __post_init__(self) -> None:
        if self.plan not in (None, "cpu", "accelerator"):
            raise ValueError(f'plan must be "cpu", "accelerator" or None, not {self.plan!r}.')
        if not isinstance(self.snapshot, str | os.PathLike | None):
            raise TypeError(f"snapshot must be a path, not {self.snapshot!r}.")

    def placement(self) -> Placement:
        devices = _devices(self.devices)
        local = tuple(x for x in devices if x.process_index == jax.process_index())
        processes = len({device.process_index for device in devices})
        if len({x.platform for x in local}) != 1 or processes not in (1, jax.process_count()):
            raise ValueError(
                "devices must be of one kind, and belong to this process alone or to all "
                f"processes: {list(devices)}."
            )
        cpu_plan = local[0].platform == "cpu" if self.plan is None else self.plan == "cpu"
        return Placement(local, cpu_plan, Cluster(jax.process_index() % processes, processes))


def cores() -> int:
    """The cores that this process may use."""
    return os.process_cpu_count() or 1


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
