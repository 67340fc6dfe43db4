"""The pytest plugin. Unless its options or its fixture are used, it imports and changes nothing."""

import math
from collections.abc import Callable

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("adasto")
    group.addoption("--adasto-platform", help="run JAX on this platform: cpu, gpu or tpu")
    group.addoption("--adasto-scale", type=float, default=1.0, help="multiply adasto_runs by this")


def pytest_configure(config: pytest.Config) -> None:
    if not 0 < config.option.adasto_scale < math.inf:
        raise pytest.UsageError("--adasto-scale must be a positive number.")
    if platform := config.option.adasto_platform:
        import jax

        try:
            jax.devices(platform)
            jax.config.update("jax_default_device", platform)
        except (RuntimeError, ValueError) as error:
            raise pytest.UsageError(f"--adasto-platform: no {platform} device. {error}") from None


@pytest.fixture(scope="session")
def adasto_runs(pytestconfig: pytest.Config) -> Callable[..., int]:
    """`adasto_runs(2_000, accelerator=1e6)`: the runs for this platform, times --adasto-scale.

    `accelerator` defaults to a hundred times the first number.
    """
    import jax

    def runs(cpu: float, accelerator: float | None = None) -> int:
        (device,) = jax.numpy.zeros(()).devices()
        base = cpu if device.platform == "cpu" else accelerator or 100 * cpu
        return math.ceil(base * pytestconfig.option.adasto_scale)

    return runs
