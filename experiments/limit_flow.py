"""Runs shadow the limit flow, ever more closely as the step falls."""

from typing import Any

import numpy as np

import adasto
from adasto import stats, theory
from experiments.harness import Findings, Size, Table, along, in_groups, log_slope, panels

BETA, WINDOW, START = 0.7, 3.0, [0.4, 1.5]
FLOW = theory.LimitFlow(adasto.landscapes.curved(), p_limit=1)
WRONG_FLOW = theory.LimitFlow(adasto.landscapes.curved(), p_limit=0)


def regime_from(index: Any) -> theory.Regime:
    """p tends to 1, so w feeds back on θ, and the noise fades fast enough for Theorem 1."""
    return theory.Regime(BETA, 1, 0.2, p_limit=1, first_index=index)


def build(index: Any) -> Any:
    regime = regime_from(index)
    return adasto.landscapes.curved(noise=regime.noise(), init=START), regime.optimizer()


def window_from(index: float, runs: int) -> adasto.Result:
    """Runs that pass at step `index` through one point, far from rest."""
    times = np.cumsum(np.asarray(regime_from(index).gamma(np.arange(10**6)), float))
    at = np.append(0, np.searchsorted(times, np.linspace(0, WINDOW, 60)) + 1)
    record = adasto.Record({"point": FLOW.metric}, at=at)
    return adasto.sweep(build, {"index": [index]}, steps=at[-1], runs=runs, record=record).cell(
        index=index
    )


def run(size: Size) -> Findings:
    indices, runs = np.logspace(1, size.pick(6, 4), size.pick(6, 4)), size.runs(1024, 128)
    results = [window_from(float(index), runs) for index in indices]
    right, wrong = (
        np.array(
            [
                flow.distance(x, regime_from(n).gamma, start=0, window=WINDOW)
                for n, x in zip(indices, results, strict=True)
            ]
        )
        for flow in (FLOW, WRONG_FLOW)
    )
    slopes = [
        in_groups(lambda x: log_slope(indices[-3:], x[-3:].mean(axis=1)), d) for d in (right, wrong)
    ]

    figure, (paths, decay) = panels("Runs follow the limit flow over a window of 3 time units", 2)
    for k, colour in ((0, "tab:orange"), (2, "tab:blue")):
        lines = paths.plot(*results[k].metrics["point"][:8, :, :2].T, color=colour, linewidth=0.7)
        lines[0].set_label(f"8 runs from step {indices[k]:,.0f}")
    paths.plot(
        *FLOW.solve([*START, 1, 1], np.linspace(0, WINDOW, 99))[:, :2].T, "k--", label="the flow"
    )
    paths.set(xlabel="θ₀", ylabel="θ₁")
    paths.legend()
    means = [[stats.mean(row) for row in distances] for distances in (right, wrong)]
    for label, estimates in zip(("to the flow", "to a wrong flow (p = 0)"), means, strict=True):
        adasto.plot.curves(
            along("first step of the window", indices, estimates), label=label, marker="o", ax=decay
        )
    decay.set(yscale="log", ylabel="mean largest distance in (θ, w)")
    rows: list[Any] = [[f"{n:,.0f}", *pair] for n, *pair in zip(indices, *means, strict=True)]
    rows.append(["exponent over the last three", *slopes])
    caption = f"{runs:,} runs on the curved landscape, with β = {BETA}, s = 0.2 and p → 1."
    return Findings(
        figure,
        [Table(caption, ("Window from step", "Distance to the flow", "To a wrong flow"), rows)],
        {
            "the distance shrinks": np.diff(right.mean(axis=1)) < 0,
            "it falls as σ², the noise's push on w": abs(slopes[0].value + 2 * 0.2) < 0.03,
            "the distance to a wrong flow does not": slopes[1].low > -0.1,
        },
    )
