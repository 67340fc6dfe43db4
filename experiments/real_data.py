"""`annealed` against optax's optimizers, with equal tuning and equal samples."""

import dataclasses
import functools
from typing import Any

import numpy as np
import optax

import adasto
from adasto import datasets, stats
from experiments.harness import Findings, Size, Table, panels

PROBLEMS = {
    "logistic regression": (datasets.logistic_regression, 8),
    "low rank, from a saddle": (datasets.low_rank, 8),
    "digits MLP": (datasets.mlp, 16),
}
OPTIMIZERS = {
    "annealed": adasto.annealed,
    "annealed, growing batch": adasto.annealed,
    "SGD": optax.sgd,
    "Adagrad": optax.adagrad,
    "RMSProp": optax.rmsprop,
    "Adam": optax.adam,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One optimizer on one problem, with a budget of gradient samples."""

    make: Any
    batch: int
    optimizer: str
    samples: int

    @functools.cached_property
    def study(self) -> dict[str, Any]:
        batch, steps = self.batch, self.samples // self.batch
        if "growing" in self.optimizer:  # from half the fixed batch, at 2s = 0.35 = 1 − β
            batch = adasto.power_law(self.batch / 2, -0.35, offset=100)
            drawn = np.cumsum(np.round(batch(np.arange(2 * steps))))
            steps = int(np.searchsorted(drawn, self.samples, side="right"))
        parts = {part: self.make(batch, part=part) for part in ("train", "validation", "test")}
        metrics = {part: lambda state, x=x: x.objective(state.params) for part, x in parts.items()}
        optimizer = OPTIMIZERS[self.optimizer]
        return {
            "build": lambda rate: (parts["train"], optimizer(rate)),
            "steps": steps,
            "record": adasto.Record(metrics, at=[steps]),
        }

    def losses(self, rate: float, runs: int, seed: int) -> dict[str, np.ndarray]:
        """Each run's last loss on each part of the data. A diverged run has NaN."""
        result = adasto.sweep(grid={"rate": rate}, runs=runs, seed=seed, **self.study)
        return {part: values.ravel() for part, values in result.metrics.items()}


def run(size: Size) -> Findings:
    rates, steps = np.logspace(-4, 1, size.pick(11, 6)), size.pick(3000, 400)
    tuning_runs, runs = size.runs(64, 16), size.runs(1024, 16)
    figure, axes = panels(
        "Test loss after equal tuning and equal samples (95% intervals; lower is better)", 3
    )
    tables, conclusions = [], {}
    for ax, (title, (make, batch)) in zip(axes, PROBLEMS.items(), strict=True):
        found, rows = {}, []
        entries = {name: Entry(make, batch, name, steps * batch) for name in OPTIMIZERS}
        for name in size.pick(list(OPTIMIZERS), [*list(OPTIMIZERS)[:2], "Adam"]):
            entry = entries[name]
            scores = [
                entry.losses(rate, tuning_runs, seed=0)["validation"].mean() for rate in rates
            ]
            best = rates[np.nanargmin(scores)]
            found[name] = entry.losses(best, runs, seed=1)
            rows.append(_row(name, f"{best:.2g}", found[name], found["annealed"]))
        untuned = entries["annealed"].losses(rates[0], runs, seed=1)
        rows.append(
            _row("control: annealed, mistuned", f"{rates[0]:.2g}", untuned, found["annealed"])
        )
        means = [row[3] for row in rows[:-1]]
        errors = np.transpose([(x.value - x.low, x.high - x.value) for x in means])
        ax.errorbar([x.value for x in means], list(found), xerr=errors, fmt="o", capsize=4)
        ax.axvline(means[0].value, color="0.7", linewidth=0.8)
        ax.set(title=title, xlabel="mean test loss", ylim=(len(found) - 0.5, -0.5))
        ax.locator_params(axis="x", nbins=5)
        header = (
            "Optimizer",
            "Rate",
            "Training loss",
            "Test loss",
            "Test loss − annealed's",
            "annealed",
        )
        tables.append(
            Table(f"**{title}**: {steps * batch:,} samples, {runs} paired runs.", header, rows)
        )
        spread = np.ptp([x.value for x in means])
        conclusions[f"{title}: tuning matters more than the optimizer"] = rows[-1][4].low > spread
        conclusions[f"{title}: the comparison sees a mistuned optimizer lose"] = (
            rows[-1][-1] == "wins"
        )
    return Findings(figure, tables, conclusions)


def _row(
    name: str, rate: str, losses: dict[str, np.ndarray], ours: dict[str, np.ndarray]
) -> list[Any]:
    # The quick check of this experiment has too few runs for the default interval.
    mean = functools.partial(
        stats.mean, method="student" if len(ours["test"]) < 100 else "skew-aware"
    )
    gap = mean(losses["test"] - ours["test"])
    verdict = "wins" if gap.low > 0 else "**loses**" if gap.high < 0 else "ties"
    versus = ["", ""] if losses is ours else [gap, verdict]
    return [name, rate, mean(losses["train"]), mean(losses["test"]), *versus]
