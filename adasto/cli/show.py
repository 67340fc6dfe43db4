"""`adasto show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options
from adasto.cli.figures import draw_grid


def show(
    file: Annotated[Path, typer.Argument(help="A file written by --save or by Result.save.")],
    figure: options.Figure = None,
    json: options.Json = False,
) -> None:
    """Summarise a saved result."""
    from adasto.cli.report import Report

    report, result, stats = Report(json, figure), adasto.load(file), adasto.stats
    scalars = [
        name for name, values in result.metrics.items() if values.ndim == result.status.ndim + 1
    ]
    if figure and (len(result.grid) > 2 or not (scalars or result.has_stop)):
        raise ValueError("--figure needs a scalar metric or a stop, and at most two axes.")
    means = {
        name: stats.mean(result, name, step=result.checkpoints[-1], frozen=True) for name in scalars
    }
    stopping = (
        {"stopped": stats.stopped(result), "median_step": stats.escape_time(result)}
        if result.has_stop
        else {}
    )
    report.study(result)
    report.add(**stopping)
    report.add("\n".join(map(str, means.values())), means=means)
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    report.add(f"Computed with {versions}", versions=result.versions)

    def draw(canvas: Any) -> None:
        if result.grid:
            draw_grid(stopping.get("stopped") or means[scalars[0]], canvas.subplots())
        elif result.has_stop:
            adasto.plot.survival(result, ax=canvas.subplots())
        else:
            adasto.plot.curves(result, scalars[0], ax=canvas.subplots())

    report.finish(draw=draw)
