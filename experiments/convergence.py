"""Theorem 1: (θ, w) → (θ_∞, 0), inside its region and outside."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import adasto
from adasto import noise, stats, theory
from experiments.harness import Findings, Size, Table, panels

DELTA = 0.25
COVERED = theory.Regime(0.7, 0.5)
SETTINGS: dict[str, tuple[theory.Regime, dict[str, Any]]] = {
    "β=0.7, r=0.5": (COVERED, {}),
    "β=0.6, r=0.2, s=0.15": (theory.Regime(0.6, 0.2, 0.15), {}),
    "β=0.7, r=0.5, Student-t(5)": (COVERED, {"law": noise.student_t, "df": 5}),
    "β=0.7, r=0.5, Student-t(1.5)": (COVERED, {"law": noise.student_t, "df": 1.5}),
    "β=0.7, r=0": (theory.Regime(0.7, 0), {}),
    "β=0.4, r=0.5": (theory.Regime(0.4, 0.5), {}),
    "β=0, r=0.5": (theory.Regime(0, 0.5), {}),
    "β=1.5, r=0.5": (theory.Regime(1.5, 0.5), {}),
}


def distance(state: adasto.State) -> Any:
    """From (θ, w) to the nearer of the two points (minimum, 0)."""
    gap = jnp.abs(state.params) - jnp.array([3**0.5, 0])
    return jnp.sqrt(jnp.sum(gap**2) + jnp.sum(theory.second_moment(state.opt_state) ** 2))


def study(regime: theory.Regime, law: dict[str, Any], steps: int, runs: int) -> adasto.Result:
    metrics = {
        "outside": adasto.last_step(lambda state: distance(state) > DELTA),
        "w": lambda state: jnp.mean(theory.second_moment(state.opt_state)),
        "V": theory.lyapunov(),
        "series": theory.gradient_series(regime.gamma),
        "w series": theory.w_series(regime.gamma),
    }
    problem = adasto.landscapes.well(noise=regime.noise(**law), init=[1, 1])
    return adasto.simulate(
        problem, regime.optimizer(), steps=steps, runs=runs, record=adasto.Record(metrics)
    )


def run(size: Size) -> Findings:
    steps, runs = size.pick(10**6, 10**5), size.runs(1024, 128)
    figure, (left, middle, right) = panels(
        "Theorem 1 on the well: solid lines are covered, dashed are not", 3
    )
    rows, stays, growth, last_w = [], {}, {}, {}
    for name, (regime, law) in SETTINGS.items():
        result = study(regime, law, steps, runs)
        covered = regime.guarantees.converges and law.get("df", np.inf) > 4
        staying = stats.staying(result, "outside")

        def decades(metric: str, result: adasto.Result = result) -> stats.Estimate:
            """The median of the last decade's sum over that of the decade before."""
            sums = np.diff(result.data[metric].sel(step=[steps // 100, steps // 10, steps]))
            return stats.quantile(sums[:, 1] / sums[:, 0])

        stays[name], growth[name] = staying.sel(step=steps // 10), decades("series")
        last_w[name] = stats.quantile(result, "w", step=steps)
        row = [
            stays[name],
            last_w[name],
            stats.quantile(result, "V", step=steps),
            growth[name],
            decades("w series"),
        ]
        rows.append([name, "yes" if covered else "no", *row])
        look: Any = {"linestyle": "-" if covered else "--"}
        adasto.plot.curves(staying, ax=left, **look)
        adasto.plot.curves(stats.quantile(result, "V"), ax=middle, label=name, **look)
        adasto.plot.curves(stats.quantile(result, "series"), ax=right, **look)
    left.set(
        yscale="linear", xlabel="step n", ylabel=f"P(within {DELTA} of (minimum, 0) from n on)"
    )
    middle.set(yscale="linear", ylim=(5, 22), ylabel="median Lyapunov function V")
    right.set(ylim=(0.1, 100), ylabel="median of Σ γ‖∇f‖₁²")
    header = (
        "Setting",
        "Covered",
        "Stays through the last decade",
        "Last w",
        "Last V",
        "Σγ‖∇f‖₁², decade ratio",
        "Σγq‖w‖₁, decade ratio",
    )
    caption = f"{runs:,} runs of {steps:,} steps, δ = {DELTA}. All but the probability are medians."
    inside = [row[0] for row in rows if row[1] == "yes"]
    return Findings(
        figure,
        [Table(caption, header, rows)],
        {
            "covered settings stay": [stays[name].low > 0.9 for name in inside],
            "their series converge": [
                row[k].high < 1 for row in rows if row[0] in inside for k in (5, 6)
            ],
            "with r = s = 0, w tends to 1": 0.95 < last_w["β=0.7, r=0"].value < 1.05,
            "a constant or a summable step does not stay": [
                stays[f"β={beta}, r=0.5"].high < 0.1 for beta in (0, 1.5)
            ],
            "infinite variance does not stay": stays["β=0.7, r=0.5, Student-t(1.5)"].high < 0.1,
            "at β = 0.4 the series grows": growth["β=0.4, r=0.5"].low > 1,
        },
    )
