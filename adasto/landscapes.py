"""The public name of `adasto.problems.landscapes`."""

from adasto.problems.landscapes import *  # noqa: F403
from adasto.problems.landscapes import __all__ as __all__
