"""`adasto escape`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options


def escape(
    problem: options.ProblemName = "well",
    optimizer: options.OptimizerName = "adaptive",
    runs: options.Runs = 10_000,
    steps: options.Steps = 10_000,
    seed: options.Seed = 0,
    drop: options.Drop = None,
    radius: Annotated[
        float, typer.Option(help="A run ended at a known point if it is this close to it.")
    ] = 0.25,
    figure: options.Figure = Path("escape.png"),
    save: options.Save = None,
    json: options.Json = False,
) -> None:
    """Start many runs on a saddle: how many escape, how soon, and where do they end?"""
    from adasto.arguments import positive_number
    from adasto.cli import catalogue
    from adasto.cli.report import Report

    report = Report(json, figure, save)
    task, method = catalogue.problem(problem)(), catalogue.optimizer(optimizer)()
    radius = positive_number("--radius", radius)
    level = float(escape_level(task, drop))
    size: dict[str, Any] = {"runs": runs, "seed": seed, "record": None}
    timed = adasto.simulate(task, method, steps=steps, stop=lambda s: s.loss < level, **size)
    # The same runs again, left to go on to the last step. One step first, to compile.
    adasto.simulate(task, method, steps=1, **size)
    began = time.perf_counter()
    whole = adasto.simulate(task, method, steps=steps, **size)
    speed = runs * steps / (time.perf_counter() - began)

    title = f"{optimizer} on {problem}: {runs:,.0f} runs of {steps:,.0f} steps, seed {seed}"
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
    report.finish(timed, lambda canvas: _draw(canvas, title, task, method, timed, ends))


def escape_level(problem: Any, drop: float | None) -> Any:
    """The loss below which a run has escaped. In a sweep the problem's settings may be traced."""
    import jax.numpy as jnp

    from adasto.arguments import positive_number

    if not isinstance(problem, adasto.Problem):
        raise TypeError(f"--problem must give an adasto.Problem, not a {type(problem).__name__}.")
    if problem.has_random_start:
        raise ValueError("Escape needs a problem with a fixed start, and this one draws its own.")
    start = problem.objective(problem.init)
    if drop is not None:
        return start - positive_number("--drop", drop)
    minima = [problem.objective(p.params) for p in problem.critical_points if p.kind == "minimum"]
    depth = start - jnp.min(jnp.array([start, *minima]))
    return start - jnp.where(depth > 0, depth / 4, 0.1)


def _draw(figure: Any, title: str, problem: Any, optimizer: Any, result: Any, ends: Any) -> None:
    from adasto.plot.canvas import literal

    figure.set_size_inches(11, 4.2)
    figure.suptitle(literal(title))
    left, right = figure.subplots(1, 2)
    adasto.plot.survival(result, ax=left).set(ylabel="share not yet escaped (95% band)")
    if getattr(problem.init, "shape", None) == (2,):
        steps = min(result.steps, 2000)
        record = adasto.Record({"params": lambda state: state.params}, at=range(steps + 1))
        some = adasto.simulate(
            problem, optimizer, steps=steps, runs=12, seed=result.seed, record=record
        )
        adasto.plot.trajectories(some, problem, ax=right).set_title(
            f"Runs 0 to 11, {steps:,} steps"
        )
        return
    seen = ends.value > 0
    errors = [(ends.value - ends.low)[seen], (ends.high - ends.value)[seen]]
    right.barh(
        [literal(name) for name in ends.coords["destination"][seen]], ends.value[seen], xerr=errors
    )
    right.set(xlabel="share of runs at the last step (95% interval)")
