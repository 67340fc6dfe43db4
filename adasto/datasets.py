"""The public name of `adasto.problems.datasets`."""

from adasto.problems.datasets import *  # noqa: F403
from adasto.problems.datasets import __all__ as __all__
