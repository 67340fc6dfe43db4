"""How fast may the batch grow before escape fails? Runs meet the saddle at index 1,000."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import adasto
from adasto import landscapes, noise, stats, theory
from experiments.harness import Findings, Size, Table, panels, skewed

FIRST = 1000
LINEAR = 0.05
"""Below this spread the well is its linear model to within a few parts in a thousand."""
X = adasto.Record({"x": lambda state: state.params[0]})


def regime(beta: Any = 0.7, r: Any = 0.5, s: Any = 0.0) -> theory.Regime:
    return theory.Regime(beta, r, s, first_index=FIRST)


def left_it(state: adasto.State) -> Any:
    return jnp.abs(state.params[0]) > 1


def linear_model(grid: dict[str, Any], checkpoints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spread of x, and the growth Π(1 + η), over (*grid, checkpoint), with no simulation."""
    r, beta, s = np.meshgrid(*grid.values(), indexing="ij")
    variance, growth, w, table, wanted = 0 * r, 1 + 0 * r, 1 + 0 * r, [], set(checkpoints)
    for step in range(1, checkpoints[-1] + 1):
        n = FIRST + step - 1.0
        gamma, noise_variance = 0.5 * n**-beta, n ** (-2 * s)
        eta = gamma / np.sqrt(w + 1)
        variance = np.minimum((1 + eta) ** 2 * variance + eta**2 * noise_variance, 1e9)
        growth, w = np.minimum(growth * (1 + eta), 1e30), w + gamma * (n**-r * noise_variance - w)
        if step in wanted:
            table.append((np.sqrt(variance), growth))
    spread, growth = np.moveaxis(np.array(table), 0, -1)
    return spread, growth


def on_the_well(r: Any, beta: Any, s: Any) -> Any:
    return landscapes.well(noise=regime(beta, r, s).noise()), regime(beta, r, s).optimizer()


def real_batches(setting: theory.Regime) -> adasto.Problem:
    """The well plus a linear term from skewed data, whose mean is 0 and variance 1."""
    well, values = landscapes.well(), np.array([3.0] + [-1 / 3] * 9)
    data = np.stack(np.meshgrid(values, values), axis=-1).reshape(-1, 2)
    return adasto.Problem.from_data(
        lambda x, rows: well.loss(x) + x @ rows.mean(axis=0), [0, 0], data, setting.batch_size()
    )


@functools.cache
def on_the_curved_manifold() -> list[float]:
    """The start at height 1 from which a run with no noise approaches the saddle, by shooting."""

    def build(x: Any) -> Any:
        return landscapes.curved(noise=None, init=[x, 1.0]), regime().optimizer()

    low, high = -0.5, 0.5
    for _ in range(4):
        starts = np.linspace(low, high, 32)
        ends = adasto.sweep(build, {"x": starts}, steps=20_000, runs=1, record=None).params[:, 0, 0]
        low, high = starts[np.argmax(ends > 0) - 1], starts[np.argmax(ends > 0)]
    return [(low + high) / 2, 1.0]


VARIANTS = {
    "Gaussian": lambda setting: landscapes.well(noise=setting.noise()),
    "Gaussian, float64": lambda setting: landscapes.well(noise=setting.noise()),
    "along a curved manifold": lambda setting: landscapes.curved(
        noise=setting.noise(), init=on_the_curved_manifold()
    ),
    "bounded (±σ)": lambda setting: landscapes.well(noise=setting.noise(noise.rademacher)),
    "skewed": lambda setting: landscapes.well(noise=setting.noise(skewed)),
    "real batches of n^2s": real_batches,
    "control: no noise along x": lambda setting: landscapes.well(
        noise=noise.gaussian(lambda n: setting.sigma(n) * jnp.array([0, 1]))
    ),
}


# Beyond these, the batches are too large, and the noise smaller than the error of the shooting.
SPEEDS_TRIED = {"real batches of n^2s": 3, "along a curved manifold": 4}


def variant(name: str, speeds: list[float], steps: int, runs: int) -> stats.Estimate:
    def build(s: Any) -> Any:
        return VARIANTS[name](regime(s=s)), regime(s=s).optimizer()

    with jax.enable_x64("float64" in name):
        result = adasto.sweep(
            build, {"s": speeds}, steps=steps, runs=runs, stop=left_it, record=None
        )
    return stats.escape_time(result)


def run(size: Size) -> Findings:
    steps, runs, points = size.pick(300_000, 30_000), size.runs(1024, 256), size.pick(11, 3)
    grid = {
        "r": size.pick([0.25, 0.5, 0.75, 1.0], [0.25, 0.5]),
        "beta": np.linspace(0.5, 1, points),
        "s": np.linspace(0, 1, points),
    }
    result = adasto.sweep(
        on_the_well, grid, steps=steps, runs=runs, stop=left_it, record=X, keep_state=False
    )
    times = stats.escape_time(result)
    spread, growth = linear_model(grid, result.checkpoints)
    # Each cell is read at its last checkpoint in the linear range.
    last = np.sum(spread <= LINEAR, axis=-1, keepdims=True) - 1
    x = np.take_along_axis(result.metrics["x"], last[..., None], axis=-1)[..., 0]
    predicted, grown = (np.take_along_axis(table, last, axis=-1) for table in (spread, growth))
    ratios = stats.mean((x / predicted) ** 2, confidence=0.99, simultaneous=True, method="student")
    unreached = np.isinf(times.value)

    on_the_curved_manifold()  # now, since a sweep cannot run inside another's `build`
    speeds = [0.0, 0.25, 0.5, 1.0, 2.0, 4.0]
    medians = {
        name: variant(
            name,
            speeds[: SPEEDS_TRIED.get(name)],
            10**5,
            size.runs(*((128, 16) if "real" in name else (1024, 256))),
        )
        for name in VARIANTS
    }
    figure, (first, second, third) = panels(
        "The open question: a faster-growing batch delays escape, and no threshold appears", 3
    )
    figure.set_size_inches(15.5, 5.2)
    draw = functools.partial(adasto.plot.heatmap, log=True, cmap="viridis", vmin=100, vmax=steps)
    draw(times.sel(r=0.5), "beta", "s", regions=theory.regions(r=0.5), ax=first).set_title(
        "r = 0.5"
    )
    draw(times.sel(beta=0.75), "r", "s", regions=theory.regions(beta=0.75), ax=second).set_title(
        "β = 0.75"
    )
    for bar in figure.axes[3:]:
        bar.set_ylabel("median step of escape")
    for ax in (first, second):
        ax.set_ylabel("s (batch ∝ n^2s)")
    first.set_xlabel("β (step ∝ n^−β)")
    second.set_xlabel("r (p ∝ n^−r)")
    for cells, label, marker in (
        (~unreached, "median run escaped", "o"),
        (unreached, "not by the last step", "x"),
    ):
        third.loglog(
            predicted[cells],
            np.sqrt(np.mean(x[cells] ** 2, axis=-1)),
            marker,
            markersize=4,
            label=label,
        )
    third.axline((0.01, 0.01), (0.05, 0.05), color="black", linewidth=0.8, label="equal")
    third.set(
        xlabel="spread of x that linear growth predicts",
        ylabel="measured spread of x",
        title="Slow, not trapped: every cell",
    )
    third.legend(fontsize="small")

    corners = [(0, 0), (points // 2, 0), (points // 2, -1), (-1, 0), (-1, points // 2), (-1, -1)]
    cells: list[Any] = [
        [
            f"{grid['beta'][b]:g}",
            f"{grid['s'][s]:g}",
            times.text((1, b, s)),
            f"{grown[1, b, s, 0]:.3g}",
            ratios.text((1, b, s)),
        ]
        for b, s in corners
    ]
    by_variant: list[Any] = [
        [name, *(x.text((k,)) if k < len(x.value) else "" for k in range(len(speeds)))]
        for name, x in medians.items()
    ]
    tables = [
        Table(
            f"Of {last.size} cells with {runs:,} runs of {steps:,} steps, {unreached.sum()} have "
            f"an unreached median, and {result.stuck.sum()} runs are stuck. The last column lies "
            f"between {ratios.value.min():.2f} and {ratios.value.max():.2f} over all cells, and "
            "its intervals hold jointly at 99%. Some cells at r = 0.5:",
            ("β", "s", "Median step of escape", "Growth Π", "Mean x² over its prediction"),
            cells,
        ),
        Table(
            "Median step of escape at β = 0.7 and r = 0.5, where Theorem 3 needs s < 0.15.",
            ("Noise", *(f"s = {s:g}" for s in speeds)),
            by_variant,
        ),
    ]
    control = medians.pop("control: no noise along x")
    return Findings(
        figure,
        tables,
        {
            "some cells are too slow for the horizon": unreached.any(),
            "every cell grows as the linear model says": (ratios.low < 1.02) & (ratios.high > 0.98),
            "every variant escapes at every speed": [
                np.isfinite(x.high).all() for x in medians.values()
            ],
            "rounding plays no part": not result.stuck.any()
            and np.allclose(
                medians["Gaussian"].value, medians["Gaussian, float64"].value, rtol=0.005
            ),
            "the control is trapped": np.isinf(control.value),
        },
    )
