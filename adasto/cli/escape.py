"""`adasto escape`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options
from adasto.cli.figures import draw_escape


def escape(
    problem: options.ProblemName = "well",
    optimizer: options.OptimizerName = "adaptive",
    runs: options.Runs = 10_000,
    steps: options.Steps = 10_000,
    seed: options.Seed = 0,
    drop: options.Drop = None,
    radius: Annotated[
        float | None,
        typer.Option(
            help="A run ended at a known point if it is this close to it. By default, a third of "
            "the way to the next one."
        ),
    ] = None,
    figure: options.Figure = Path("escape.png"),
    save: options.Save = None,
    json: options.Json = False,
) -> None:
    """Start many runs on a saddle: how many escape, how soon, and where do they end?"""
    from adasto.arguments import positive_number
    from adasto.cli import catalogue, leaving
    from adasto.cli.report import Report

    report = Report(json, figure, save)
    chosen = catalogue.optimizer(optimizer)
    task, method = catalogue.problem(problem)(), chosen()
    radius = None if radius is None else positive_number("--radius", radius)
    level = float(leaving.escape_level(task, drop))
    size: dict[str, Any] = {"runs": runs, "seed": seed, "record": None}
    timed = adasto.simulate(
        task, method, steps=steps, stop=leaving.has_escaped(task, level), **size
    )
    # The same runs again, left to go on to the last step. One step first, to compile.
    adasto.simulate(task, method, steps=1, **size)
    began = time.perf_counter()
    whole = adasto.simulate(task, method, steps=steps, **size)
    speed = runs * steps / (time.perf_counter() - began)

    title = f"{chosen.text} on {problem}: {runs:,.0f} runs of {steps:,.0f} steps, seed {seed}"
    report.study(timed, title, problem=problem, optimizer=optimizer)
    escaped = adasto.stats.stopped(timed)
    report.add("Intervals are 95%.\n")
    report.add(
        f"Share that escaped (loss below {level:.4g}): {escaped.text()}",
        escaped=escaped,
        level=level,
    )
    quartiles = {f"{q:.0%}": adasto.stats.escape_time(timed, q) for q in (0.25, 0.5, 0.75)}
    lines = [f"  {name}: {estimate.text()}" for name, estimate in quartiles.items()]
    report.add("\n".join(["Escape step", *lines]), escape_time=quartiles)
    ends = adasto.stats.destinations(
        whole, task.critical_points or {"start": task.init}, radius=radius
    )
    report.destinations(ends, radius)
    report.add(f"Throughput: {speed / 1e6:,.1f} million steps a second", steps_per_second=speed)
    report.finish(timed, lambda canvas: draw_escape(canvas, title, task, method, timed, ends))
