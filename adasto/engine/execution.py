"""How to run a study. Nothing here changes what is computed."""

import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """How to run a study; never what is computed."""

    progress: bool | None = None
    """Whether to show a bar once the work has taken a second. None: in a terminal or notebook."""
    devices: Any = None
    """A platform's name, a device or a list of devices. None: JAX's default."""

    def local_devices(self) -> tuple[Any, ...]:
        chosen = jax.config.jax_default_device if self.devices is None else self.devices
        if chosen is None or isinstance(chosen, str):
            try:
                return tuple(jax.local_devices(backend=chosen))
            except RuntimeError as error:
                raise ValueError(f"JAX has no {chosen!r} device here: {error}") from None
        devices = tuple(chosen) if isinstance(chosen, list | tuple) else (chosen,)
        if not devices or not all(isinstance(device, jax.Device) for device in devices):
            raise TypeError(f"devices must be a platform's name or JAX devices, not {chosen!r}.")
        return devices
