"""How a run ended."""

import enum


class Status(enum.IntEnum):
    """How a run ended. Compare it with `result.status`, an array of these values."""

    COMPLETED = 0
    """It reached the last step."""
    STOPPED = 1
    """`stop` fired, first at step `ended_at`."""
    DIVERGED = 2
    """Its parameters, an optimizer's accumulator or, at a checkpoint, its loss was not finite."""
    UNRESOLVED = 3
    """Rounding or underflow may have decided whether `stop` fired. Try float64."""
