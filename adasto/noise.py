"""The public name of `adasto.problems.noise`."""

from adasto.problems.noise import *  # noqa: F403
from adasto.problems.noise import __all__ as __all__
