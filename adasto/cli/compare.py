"""`adasto compare`."""

from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options


def compare(
    first: Annotated[str, typer.Argument(help=options.OPTIMIZER_HELP)],
    second: Annotated[str, typer.Argument(help="The optimizer to compare it with.")],
    problem: options.ProblemName = "logistic_regression",
    metric: Annotated[str, typer.Option(help="loss or grad_norm_sq.")] = "loss",
    runs: options.Runs = 1_000,
    steps: options.Steps = 2_000,
    seed: options.Seed = 0,
    figure: options.Figure = None,
    json: options.Json = False,
) -> None:
    """Run two optimizers on the same noise, and compare them run by run at the last step."""
    from adasto.cli import catalogue
    from adasto.cli.report import Report

    report, known = Report(json, figure), adasto.Record().metrics
    if metric not in known:
        raise ValueError(f"--metric must be {' or '.join(known)}, not {metric!r}.")
    task = catalogue.problem(problem)()
    methods = [catalogue.optimizer(x) for x in (first, second)]
    size: Any = {
        "steps": steps,
        "runs": runs,
        "seed": seed,
        "record": adasto.Record({metric: known[metric]}),
    }
    a, b = (adasto.simulate(task, method(), **size) for method in methods)
    paired = adasto.stats.compare(a, b, metric)

    title = f"{problem}: {runs:,.0f} paired runs of {steps:,.0f} steps, seed {seed}"
    report.add(title, problem=problem, runs=int(runs), steps=a.steps, seed=seed)
    for place, name, method, result in zip(
        ("first", "second"), (first, second), methods, (a, b), strict=True
    ):
        mean = adasto.stats.mean(result, metric, step=result.steps)
        report.add(
            f"{place}, {method.text}: mean {metric} {mean.text()}",
            **{place: {"optimizer": name, "mean": mean}},
        )
    samples = [int(x) for x in paired.basis.samples]
    report.add(paired, samples=samples, **{k: x for k, x in vars(paired).items() if k != "basis"})

    def draw(canvas: Any) -> None:
        ax = adasto.plot.curves(a, metric, label=first, ax=canvas.subplots())
        adasto.plot.curves(b, metric, label=second, ax=ax)

    report.finish(draw=draw)
