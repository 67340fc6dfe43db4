"""What the records of a diverged run stand for."""

import numpy as np

from adasto.results.status import Status

LOSSES = ("loss", "grad_norm_sq")
"""The metrics of which we know that higher is worse."""
ENDED_EARLY = "some_ended_early"
"""An attribute of the coordinate "run"."""


def diverged_by(status: np.ndarray, ended_at: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Over (*grid, run, step)."""
    return np.where(status == Status.DIVERGED, ended_at, np.inf)[..., None] <= steps


def worsen(
    metrics: dict[str, np.ndarray], status: np.ndarray, ended_at: np.ndarray, steps: np.ndarray
) -> None:
    """Set a loss to +inf, in place, from the step at which its run diverged.

    Comparisons and xarray's own reductions, which pass over NaN, then count the run as the worst.
    """
    failed = np.nonzero(status == Status.DIVERGED)
    for name in LOSSES:
        values = metrics.get(name)
        if values is not None and values.ndim == status.ndim + 1 and values.dtype.kind in "fV":
            later = diverged_by(status[failed], ended_at[failed], steps)
            values[failed] = np.where(later, np.inf, values[failed])
