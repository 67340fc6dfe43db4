"""Theorem 2: how E‖∇f(θ_τ)‖² and the sample cost scale, for all four tunings."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import adasto
from adasto import stats, theory
from experiments.harness import Findings, Size, Table, along, in_groups, log_slope, panels

EXPECTED = {
    "i": (-0.5, 1, -2, 2),
    "ii": (-0.5, 0, -3, 1),
    "iii": (-0.5, 0.5, -2, 1),
    "iv": (-0.5, 0, -2, 1),
}
"""Exponents of the mean in N and in d, and of the samples in δ and in d."""
# The mean over the steps is the expectation over τ, with none of τ's own noise.
METRICS = {"mean": adasto.running_mean(lambda state: jnp.sum(state.grad**2))}


def build(dim: int, gamma: Any, p: Any, sigma: Any, start: Any) -> Any:
    problem = adasto.landscapes.quadratic(
        dim, noise=adasto.noise.gaussian(sigma), init=[start] * dim
    )
    return problem, adasto.adaptive(gamma, p, p, eps=1, w0=1)


def measure(name: str, dim: int, steps: Any, runs: int, growing_gap: bool = False) -> np.ndarray:
    tuning = theory.tunings(dim, steps)[name]
    start = 1.0 if growing_gap else dim**-0.5
    cell = {
        "dim": dim,
        "gamma": tuning.gamma,
        "p": tuning.p,
        "sigma": tuning.variance**0.5,
        "start": start,
    }
    record = adasto.Record(METRICS, at=[steps])
    return adasto.sweep(build, cell, steps=steps, runs=runs, record=record).metrics["mean"].ravel()


def exponents(name: str, dims: Any, horizons: Any, values: np.ndarray) -> list[stats.Estimate]:
    """`values` is over (dimension, horizon, run)."""
    means = values.mean(axis=-1)
    # Targets that every dimension crosses between the shortest horizon and the longest.
    targets = np.geomspace(1.1 * means[:, -1].max(), means[:, 0].min() / 1.1, 5)[:3]
    samples = np.log([[theory.tunings(d, n)[name].samples for n in horizons] for d in dims])

    def cost(x: np.ndarray) -> np.ndarray:
        """Samples over (dimension, target), read off the measured curves."""
        curves = zip(-np.log(x.mean(axis=-1)), samples, strict=True)
        return np.exp([np.interp(-np.log(targets), *curve) for curve in curves])

    fits = (
        lambda x: log_slope(horizons[-3:], x[1, -3:].mean(axis=-1)),
        lambda x: log_slope(dims, x[:, -1].mean(axis=-1)),
        lambda x: log_slope(targets, cost(x)[1]),
        lambda x: log_slope(dims, cost(x)[:, 0]),
    )
    return [in_groups(fit, values) for fit in fits]


def run(size: Size) -> Findings:
    dims, runs = size.pick([2, 4, 8, 16, 32], [2, 4, 8]), size.runs(128, 32)
    horizons = 4 ** np.arange(3, size.pick(11, 9))
    figure, (by_steps, by_dim) = panels(
        "Theorem 2 on a quadratic; dotted lines have the derived slopes", 2
    )
    rows, close = [], {}
    for name, expected in EXPECTED.items():
        values = np.array([[measure(name, d, n, runs) for n in horizons] for d in dims])
        found = exponents(name, dims, horizons, values)
        rows.append(
            [name, *(f"{x.text()} ({want:g})" for x, want in zip(found, expected, strict=True))]
        )
        close[name] = np.abs([x.value for x in found] - np.array(expected)) < [
            0.03,
            0.15,
            0.2,
            0.35,
        ]
        for ax, x, lines, slope in (
            (by_steps, horizons, values[1], expected[0]),
            (by_dim, dims, values[:, -1], expected[1]),
        ):
            curve = along("x", x, [in_groups(np.mean, line) for line in lines])
            adasto.plot.curves(curve, label=f"tuning {name}", marker="o", markersize=4, ax=ax)
            ax.plot(x, curve.value[-1] * (np.array(x) / x[-1]) ** slope, "k:", linewidth=1)
    control = np.array([measure("iv", d, horizons[-1], runs, growing_gap=True) for d in dims])
    slope = in_groups(functools.partial(_slope_of_means, dims), control)
    rows.append(["iv, start gap ∝ d", "", f"{slope.text()} (0)", "", ""])
    logs: Any = {"xscale": "log", "yscale": "log", "ylabel": "E‖∇f(θ_τ)‖²"}
    by_steps.set(xlabel=f"steps N, at d = {dims[1]}", **logs)
    by_dim.set(xlabel=f"dimension d, at N = {horizons[-1]:,}", **logs)
    by_dim.set_xticks(dims, map(str, dims))
    by_dim.set_xticks([], minor=True)
    header = ("Tuning", "Mean, in N", "Mean, in d", "Samples, in δ", "Samples, in d")
    caption = f"Fitted exponents (and the theorem's), from {runs} runs at d = {dims}."
    conclusions: dict[str, Any] = {
        f"tuning {name} scales as the theorem says": x for name, x in close.items()
    }
    conclusions["a start whose gap grows with d adds to the exponent"] = slope.low > 0.5
    return Findings(figure, [Table(caption, header, rows)], conclusions)


def _slope_of_means(x: Any, values: np.ndarray) -> float:
    return log_slope(x, values.mean(axis=-1))
