"""`adasto sweep`."""

from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options
from adasto.cli.figures import draw_grid

_MEASURES = ("loss", "grad_norm_sq", "escaped", "escape_time")


def sweep(
    grid: Annotated[
        list[str],
        typer.Option(
            "--grid",
            "-g",
            help="One axis: any setting of the problem or the optimizer, or the word optimizer or "
            "problem. As a list, beta=0.6,0.8; evenly spaced, s=0:1:5; log-spaced, "
            "learning_rate=1e-3:1:7:log. Repeat for more axes.",
        ),
    ],
    problem: options.ProblemName = "well",
    optimizer: options.OptimizerName = "adaptive",
    measure: Annotated[
        str,
        typer.Option(
            help="loss or grad_norm_sq (the mean at the last step), escaped (the probability) or "
            "escape_time (the median)."
        ),
    ] = "loss",
    drop: options.Drop = None,
    runs: options.Runs = 1_000,
    steps: options.Steps = 2_000,
    seed: options.Seed = 0,
    figure: options.Figure = None,
    save: options.Save = None,
    snapshot: options.Snapshot = None,
    json: options.Json = False,
) -> None:
    """Measure one quantity in every cell of a grid of settings."""
    from adasto.cli import catalogue, leaving, settings
    from adasto.cli.report import Report

    report = Report(json, figure, save)
    measure = measure.replace("-", "_")
    axes = settings.axes(grid)
    if measure not in _MEASURES:
        raise ValueError(f"--measure must be one of {', '.join(_MEASURES)}, not {measure!r}.")
    if figure and len(axes) > 2:
        raise ValueError("--figure can draw a grid of one or two axes.")
    tasks = {name: catalogue.problem(name) for name in axes.get("problem", [problem])}
    methods = {name: catalogue.optimizer(name) for name in axes.get("optimizer", [optimizer])}
    known = {x for choice in (*tasks.values(), *methods.values()) for x in choice.accepted}
    for name in axes.keys() - known - {"problem", "optimizer"}:
        raise ValueError(f"Nothing has a setting {name}. There are: {', '.join(sorted(known))}.")

    def task(cell: dict[str, Any]) -> Any:
        return tasks[cell.get("problem", problem)](**cell)

    def build(**cell: Any) -> Any:
        return task(cell), methods[cell.get("optimizer", optimizer)](**cell)

    how: Any = {"execution": adasto.Execution(snapshot=snapshot), "keep_state": save is not None}
    if measure.startswith("escape"):

        def stop(state: Any) -> Any:
            own = task(state.cell)
            return leaving.has_escaped(own, leaving.escape_level(own, drop))(state)

        how |= {"stop": stop, "record": None}
    result = adasto.sweep(build, axes, steps=steps, runs=runs, seed=seed, **how)
    if result.has_stop:
        estimate = (adasto.stats.stopped if measure == "escaped" else adasto.stats.escape_time)(
            result
        )
    else:
        estimate = adasto.stats.mean(result, measure, step=result.steps)

    shown = [name if "learning_rate" in axes else each.text for name, each in methods.items()]
    subject = f"{'; '.join(shown)} on {'; '.join(tasks)}"
    size = f"{estimate.value.size:,} cells of {runs:,.0f} runs and {steps:,.0f} steps"
    report.study(
        result,
        f"{subject}: {size}, seed {seed}",
        problem="; ".join(tasks),
        optimizer="; ".join(methods),
    )
    if result.has_stop:
        fall = options.DEFAULT_DROP if drop is None else f"{drop:g}"
        report.add(f"A run has escaped once its loss has fallen by {fall}.")
    report.add(estimate.table(), estimate=estimate)
    if not result.has_stop and (result.status != adasto.Status.DIVERGED).any():
        best = adasto.stats.best(result, measure)
        report.add(best, best=best.cell, candidates=best.candidates)
    report.finish(result, lambda canvas: draw_grid(estimate, canvas.subplots()))
