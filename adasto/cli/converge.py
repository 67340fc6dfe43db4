"""`adasto converge`."""

import dataclasses
from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options


def converge(
    problem: options.ProblemName = "well",
    optimizer: options.OptimizerName = "adaptive",
    runs: options.Runs = 2_000,
    steps: options.Steps = 10_000,
    seed: options.Seed = 0,
    delta: Annotated[
        float | None,
        typer.Option(
            help="Also give the probability that the gradient's norm stays below this at every "
            "step. On a data set that reads all the data at every step."
        ),
    ] = None,
    figure: options.Figure = None,
    save: options.Save = None,
    snapshot: options.Snapshot = None,
    json: options.Json = False,
) -> None:
    """Does the optimizer converge, how fast, and to where?"""
    from adasto.arguments import positive_number
    from adasto.cli import catalogue
    from adasto.cli.report import Report

    report, stats = Report(json, figure, save), adasto.stats
    chosen = catalogue.optimizer(optimizer)
    task, method = catalogue.problem(problem)(), chosen()
    metrics = dict(adasto.Record().metrics)
    if delta is not None:
        limit, squared_norm = positive_number("--delta", delta) ** 2, metrics["grad_norm_sq"]
        metrics["last_outside"] = adasto.last_step(lambda state: squared_norm(state) > limit)  # pyright: ignore
    how: Any = {"record": adasto.Record(metrics), "execution": adasto.Execution(snapshot=snapshot)}
    result = adasto.simulate(task, method, steps=steps, runs=runs, seed=seed, **how)

    shown = dataclasses.replace(
        result, metrics={k: result.metrics[k] for k in adasto.Record().metrics}
    )
    report.study(
        shown, f"{chosen.text} on {problem}\n{shown}", problem=problem, optimizer=optimizer
    )
    report.add(
        **{name: stats.mean(result, name, step=result.steps) for name in ("loss", "grad_norm_sq")}
    )
    if result.steps > 1:
        report.add(rate=stats.rate(result))
    if delta is not None:
        stay = stats.staying(result, "last_outside")
        decades = [n for n in stay.coords["step"] if str(n).rstrip("0") == "1" and n < result.steps]
        lines = [f"  from step {n:,}: {stay.sel(step=n).text()}" for n in decades[-4:]]
        report.add(
            "\n".join([f"probability that ‖∇f‖ stays within {delta:g}", *lines]), staying=stay
        )
    if task.critical_points:
        report.destinations(stats.destinations(result, task), None)
    report.finish(
        result, lambda canvas: adasto.plot.curves(result, "grad_norm_sq", ax=canvas.subplots())
    )
