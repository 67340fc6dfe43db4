"""A result in a few lines of text."""

from typing import Any

import numpy as np

from adasto.results.labels import cell_label, counted
from adasto.results.status import Status

_CELLS_SHOWN = 12
_ADVICE = {
    Status.DIVERGED: "not finite; try a smaller step",
    Status.UNRESOLVED: "rounding or underflow may have decided; try float64",
}


def describe(result: Any) -> str:
    shape = result.status.shape
    cells = f"{int(np.prod(shape[:-1])):,} cells of " if result.grid else ""
    size = f"{counted(shape[-1], 'run')}, {counted(result.steps, 'step')}"
    lines = [f"Result: {cells}{size}, seed {result.seed}"]
    for status in Status:
        chosen = result.status == status
        if chosen.any():
            lines.append(f"  {status.name.lower():<11}{_count(status, chosen, result.ended_at)}")
    scalars = {
        name: values[..., -1]
        for name, values in result.metrics.items()
        if values.ndim == len(shape) + 1
    }
    if scalars:
        lines.append(
            f"At step {result.checkpoints[-1]:,}, median [quartiles] without diverged runs:"
        )
    sound = result.status != Status.DIVERGED
    if not result.grid:
        lines += [f"  {name}: {_quartiles(values[sound])}" for name, values in scalars.items()]
        return "\n".join(lines)
    indices = list(np.ndindex(shape[:-1]))
    for index in indices[:_CELLS_SHOWN]:
        parts = [f"{name} {_quartiles(x[index][sound[index]])}" for name, x in scalars.items()][:2]
        counts = np.bincount(result.status[index], minlength=len(Status))
        parts += [f"{counts[s]:,} {s.name.lower()}" for s in list(Status)[1:] if counts[s]]
        lines.append(f"  {cell_label(result.grid, index)}: {'; '.join(parts) or 'all completed'}")
    if len(indices) > _CELLS_SHOWN:
        lines.append(f"  and {len(indices) - _CELLS_SHOWN:,} more cells")
    return "\n".join(lines)


def _count(status: Status, chosen: np.ndarray, ended_at: np.ndarray) -> str:
    count = int(chosen.sum())
    share = f"{100 * count / chosen.size:.4g}%"
    if count < chosen.size and share == "100%":
        share = ">99.99%"
    text = f"{count:>11,} ({share})"
    if status in (Status.STOPPED, Status.DIVERGED):
        first, last = ended_at[chosen].min(), ended_at[chosen].max()
        text += f" at step {first:,}" if first == last else f" at steps {first:,} to {last:,}"
    return f"{text}: {_ADVICE[status]}" if status in _ADVICE else text


def _quartiles(values: np.ndarray) -> str:
    if not values.size:
        return "no runs"
    low, median, high = np.quantile(values.astype(float), [0.25, 0.5, 0.75], method="inverted_cdf")
    return f"{median:.4g} [{low:.4g}, {high:.4g}]"
