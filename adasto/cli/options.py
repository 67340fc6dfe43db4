"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

OPTIMIZER_HELP = (
    "adaptive (the paper's; settings learning_rate, beta, r, eps), annealed, adagrad, rmsprop, "
    "a name from optax or optax.contrib such as adam, sophia or optax.rmsprop, or your own as "
    "module:name. "
    "Settings follow commas: adam,learning_rate=0.1,b1=0.5. "
    "Where optax has no default learning_rate, it is 0.01."
)
DEFAULT_DROP = "a quarter of the way to the lowest known minimum, or 0.1 if none is known"

ProblemName = Annotated[
    str,
    typer.Option(
        "--problem",
        "-p",
        help="well, curved, maximum, ripple, quadratic, saddle, degenerate_saddle or rosenbrock "
        "(settings dim, noise, sigma, s); logistic_regression, robust_regression, low_rank or mlp "
        "(settings batch_size, s); or your own as module:name, a Problem or a function that makes "
        "one. Settings follow commas: well,dim=10,sigma=0.01",
    ),
]
OptimizerName = Annotated[str, typer.Option("--optimizer", "-o", help=OPTIMIZER_HELP)]
Runs = Annotated[float, typer.Option(metavar="N", help="Independent runs. 1e5 is accepted.")]
Steps = Annotated[float, typer.Option(metavar="N", help="Steps of each run.")]
Seed = Annotated[int, typer.Option(help="The one integer that fixes the study.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
Save = Annotated[Path | None, typer.Option(help="Write the result to this netCDF file.")]
Figure = Annotated[Path | None, typer.Option(help="Write a figure to this PNG, SVG or PDF file.")]
Snapshot = Annotated[
    Path | None, typer.Option(help="Keep progress in this file. The same command resumes from it.")
]
Drop = Annotated[
    float | None,
    typer.Option(
        help="A run has escaped once its loss is this far below the start's. "
        f"Default: {DEFAULT_DROP}."
    ),
]
