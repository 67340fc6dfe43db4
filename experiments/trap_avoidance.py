"""Theorem 3: leaving a saddle or a maximum, from a start that no gradient would leave."""

from typing import Any

import jax.numpy as jnp

import adasto
from adasto import landscapes, noise, stats, theory
from experiments.harness import Findings, Size, Table, panels

OPTIMIZER = theory.Regime(0.6, 0.5).optimizer()
ELLIPTIC, ON_Y = noise.gaussian(0.3), noise.gaussian([0, 0.3])
CASES = {
    "saddle": landscapes.well(noise=ELLIPTIC, init=[0, 1]),
    "maximum": landscapes.maximum(noise=ELLIPTIC),
    "saddle, no noise": landscapes.well(noise=None, init=[0, 1]),
    "saddle, noise along the stable axis": landscapes.well(noise=ON_Y, init=[0, 1]),
    "curved saddle, the same noise": landscapes.curved(noise=ON_Y),
    "degenerate saddle": landscapes.degenerate_saddle(noise=ELLIPTIC, init=[0, 1]),
}


def left_it(state: adasto.State) -> Any:
    return jnp.abs(state.params[0]) > 0.7


def left_every_hump(state: adasto.State) -> Any:
    """Around the maximum lie saddles, which a run must leave too."""
    return jnp.all(jnp.abs(state.params) > 0.7)


def run(size: Size) -> Findings:
    steps, runs = size.pick(10**5, 10**4), size.runs(10_000, 1000)
    figure, (plain, split) = panels(
        "Theorem 3: the probability of not yet having left (95% bands)", 2
    )
    rows, escaped, results = [], {}, {}
    for k, (name, problem) in enumerate(CASES.items()):
        stop = left_every_hump if name == "maximum" else left_it
        result = adasto.simulate(problem, OPTIMIZER, steps=steps, runs=runs, stop=stop, record=None)
        escaped[name] = stats.stopped(result)
        times = (stats.escape_time(result, q) for q in (0.5, 0.99))
        rows.append([name, "yes" if k < 2 else "no", escaped[name], *times])
        adasto.plot.survival(
            result, label=name, linestyle=("-", "-", "--", ":", "--", "--")[k], ax=plain
        )
        results[name] = result
    adasto.plot.survival(results["saddle"], label=f"{runs:,} plain runs", ax=split)
    near = stats.survival(results["saddle"], 100, confidence=0.999)

    at = [1, 3, 10, 30, 100, 200, 300, 500, 700, 1000, 1400, 2000, 2500]
    clones = size.runs(500_000, 40_000)
    tail = adasto.tail_probability(
        CASES["saddle"], OPTIMIZER, stop=left_it, steps=at[-1], runs=clones, at=at
    )
    adasto.plot.survival(tail, label=f"splitting, {clones:,} runs", marker=".", ax=split)
    plain.set(
        yscale="linear",
        ylim=(-0.02, 1.02),
        ylabel="probability",
        title="With controls (dashed, dotted)",
    )
    plain.legend(fontsize="x-small", loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2)
    split.set(xlim=(1, 4000), ylabel="probability", title="The saddle, followed further")
    header = ("Start", "Covered", "Left by the end", "Median step", "99% by step")
    deep: list[Any] = [[f"{n:,}", tail.curve.sel(step=n)] for n in (100, 500, 1000, 2000, 2500)]
    return Findings(
        figure,
        [
            Table(f"{runs:,} runs of {steps:,} steps; β = 0.6, r = 0.5, σ = 0.3.", header, rows),
            Table(f"The saddle by splitting, with {clones:,} runs.", ("Step", "Still there"), deep),
        ],
        {
            "covered runs all leave": [escaped[name].value == 1 for name in ("saddle", "maximum")],
            "without elliptic noise none leaves a straight saddle": [
                escaped[name].value == 0 for name in list(CASES)[2:4]
            ],
            "curvature turns that noise into escape": escaped["curved saddle, the same noise"].low
            > 0.99,
            "many runs are still at a degenerate saddle": escaped["degenerate saddle"].high < 0.95,
            "the probability falls below 1e-9": 0 < tail.low < tail.high < 1e-9,
            "splitting agrees with plain runs": near.low
            < tail.curve.sel(step=100).value
            < near.high,
        },
    )
