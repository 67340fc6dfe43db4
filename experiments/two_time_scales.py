"""Classical Adagrad and RMSProp: how S_n grows, and what the lag changes under skewed noise."""

from typing import Any

import jax.numpy as jnp

import adasto
from adasto import stats, theory
from experiments.harness import Findings, Size, Table, panels, skewed

FAMILY = {
    "RMSProp, β₂ = 0.9": (0.1, 0.0),
    "β = 0.3": (0.5, 0.3),
    "β = 0.6": (0.5, 0.6),
    "β = 1": (0.5, 1.0),
    "Adagrad": (0.0, 1.0),
}
"""b and β of β₂(n) = 1 − b·n^−β."""
FADING = adasto.power_law(0.3, 0.5)
STEPPERS = {
    "RMSProp, lagged": adasto.classical(FADING, 0.9, v0=1),
    "RMSProp, unlagged": adasto.classical(FADING, 0.9, v0=1, lagged=False),
    "RMSProp, lagged and clipped": adasto.rmsprop(
        adasto.power_law(0.3 * 0.1**0.5, 0.5), initial_scale=0.1
    ),
    "Adagrad, lagged": adasto.classical(1.0, 1, v0=1),
    "Adagrad, unlagged": adasto.classical(1.0, 1, v0=1, lagged=False),
}


def on_a_flat_loss(b: Any, beta: Any) -> Any:
    """There g² has mean 1, so with v₀ = 1 the mean of v_n is S_n."""
    problem = adasto.Problem(lambda x: 0 * x, 0.0, adasto.noise.gaussian())
    return problem, adasto.classical(0.1, adasto.rising_beta2(b, beta), v0=1)


def run(size: Size) -> Findings:
    steps, runs = size.pick(10**5, 10**4), size.runs(4096, 1024)
    figure, (sums, drift) = panels(
        "Classical optimizers as two-time-scale algorithms (95% bands)", 2
    )
    record = adasto.Record({"S": lambda state: theory.second_moment(state.opt_state)})
    growth: list[Any] = []
    for name, (b, beta) in FAMILY.items():
        result = adasto.sweep(
            on_a_flat_loss, {"b": b, "beta": beta}, steps=steps, runs=runs, record=record
        ).cell(b=b, beta=beta)
        limit = steps**beta / b if beta < 1 else steps / (1 + b)
        growth.append(
            [
                name,
                stats.rate(result, "S"),
                f"{beta:g}",
                stats.mean(result.metrics["S"][:, -1] / limit),
            ]
        )
        adasto.plot.curves(result, "S", label=name, ax=sums)
    sums.set(ylabel="S_n, the mean of v_n", title="β₂(n) = 1 − b·n^−β")

    record, ends = adasto.Record({"θ": lambda state: state.params}), {}
    for name, optimizer in STEPPERS.items():
        for law, noise in (("skewed", skewed()), ("symmetric", adasto.noise.rademacher())):
            if law == "skewed" or name == "RMSProp, unlagged":
                problem = adasto.Problem(lambda x: jnp.square(x) / 2, 0.0, noise)
                result = adasto.simulate(problem, optimizer, steps=steps, runs=runs, record=record)
                ends[name, law] = stats.mean(result, "θ", step=steps)
                label = name if law == "skewed" else f"{name}, symmetric noise"
                adasto.plot.curves(result, "θ", label=label, ax=drift)
    drift.set(
        yscale="linear", ylabel="mean θ; the minimum is at 0", title="x²/2 under skewed noise"
    )
    drift.legend(fontsize="x-small", loc="center right", bbox_to_anchor=(1, 0.5))

    return Findings(
        figure,
        [
            Table(
                f"{runs:,} runs of {steps:,} steps.",
                ("β₂", "Exponent of S_n", "Derived", "S_n over its derived limit"),
                growth,
            ),
            Table(
                "The mean of the last iterate, whose target is 0.",
                ("Optimizer", "Noise", "Mean θ"),
                [[*key, x] for key, x in ends.items()],
            ),
        ],
        {
            "S_n grows as derived": [
                abs(row[1].value - float(row[2])) < 0.03 and abs(row[3].value - 1) < 0.05
                for row in growth
            ],
            "lagged steps end at the minimum": [
                abs(ends[f"{name}, lagged", "skewed"].value) < 0.01
                for name in ("RMSProp", "Adagrad")
            ],
            "unlagged RMSProp settles in the wrong place": ends["RMSProp, unlagged", "skewed"].low
            > 0.05,
            "the clip brings back part of that bias": 0
            < ends["RMSProp, lagged and clipped", "skewed"].low
            < ends["RMSProp, unlagged", "skewed"].low,
            "symmetric noise hides it": abs(ends["RMSProp, unlagged", "symmetric"].value) < 0.01,
        },
    )
