"""A cell of a sweep is what `build` makes of plain numbers, however the grid is traced."""

import functools
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from adasto import Execution, Problem, landscapes, noise, power_law, simulate, sweep
from tests.cases import (
    assert_same_result,
    bowl,
)

SMALL_AND_LARGE = pytest.mark.parametrize("count", [2, 14], ids=["cell by cell", "traced"])


def assert_cells_are_own_studies(build, grid, steps=20, **options):
    options |= {"steps": steps, "runs": 3}
    result = sweep(build, grid, **options)
    for values in itertools.product(*grid.values()):
        cell = dict(zip(grid, map(float, values), strict=True))
        ours, alone = result.cell(**cell), simulate(*build(**cell), **options)
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6),
            *((each.params, each.metrics, each.samples) for each in (ours, alone)),
        )
    return result


@pytest.mark.slow
def test_batch_sizes_as_floats_with_a_loss_that_normalises_over_the_batch():
    x = np.random.default_rng(0).normal(3, 2, 200)

    def loss(w, batch):
        return jnp.mean((w * (batch - batch.mean()) / (batch.std() + 1e-3) - (batch - 3) / 2) ** 2)

    def build(batch_size):
        return Problem.from_data(loss, 0.0, x, batch_size), optax.sgd(0.1)

    result = assert_cells_are_own_studies(build, {"batch_size": np.geomspace(8, 32, 3)}, steps=60)
    assert result.metrics["loss"][..., -1].max() < 0.3


class Tempered(eqx.Module):
    w: jax.Array
    temp: float


@SMALL_AND_LARGE
def test_a_float_field_of_a_module_is_not_trained(count):
    def build(temp):
        weights, rest = eqx.partition(Tempered(jnp.array(4.0), temp), eqx.is_inexact_array)

        def loss(weights):
            model = eqx.combine(weights, rest)
            return (model.w / model.temp - 1) ** 2 / 2

        return Problem(loss, weights), optax.sgd(0.1)

    temps = np.linspace(2, 3, count)
    result = sweep(build, {"temp": temps}, steps=50, runs=1, record=None)
    expected = temps + (4 - temps) * (1 - 0.1 / temps**2) ** 50
    np.testing.assert_allclose(result.params.w[:, 0], expected, rtol=1e-5)


@SMALL_AND_LARGE
def test_one_minus_a_decay_is_taken_in_double_precision(count):
    def build(decay):
        return Problem(bowl, 1.0), optax.rmsprop(1e-4, decay=decay, eps=1e-12)

    rests = np.geomspace(1e-7, 1e-8, count)
    result = sweep(build, {"decay": 1 - rests}, steps=1, runs=1, record=None)
    np.testing.assert_allclose(result.params[:, 0], 1 - 1e-4 / np.sqrt(rests + 1e-12), atol=3e-7)


def test_one_minus_a_jax_array_is_taken_in_its_own_precision():
    def build(decay):
        return Problem(bowl, 1.0), optax.rmsprop(1e-4, decay=jnp.asarray(decay), eps=1e-12)

    decays = np.r_[0.5, 1 - np.geomspace(0.1, 1e-7, 13), 1.0]
    result = sweep(build, {"decay": decays}, steps=1, runs=1, record=None)
    rests = 1 - decays.astype(np.float32)
    np.testing.assert_allclose(result.params[:, 0], 1 - 1e-4 / np.sqrt(rests + 1e-12), rtol=1e-5)


def swallowing(x):
    try:
        return math.sqrt(x)
    except TypeError:
        return x


RATES = {
    "arithmetic": lambda x: 10**-x / (1 + x**2),
    "math": lambda x: math.exp(-x) / 4,
    "if": lambda x: 0.3 if x > 1 else 0.1,
    "a swallowed error": lambda x: swallowing(x) / 4,
    "one inner cell": lambda x: 0.01 if isinstance(x, float) and x == 0.5 else x / 4,
    "an inner band": lambda x: 0.01 if isinstance(x, float) and abs(x - 0.5) < 0.2 else x / 4,
    "one end": lambda x: 0.2 if isinstance(x, float) and not x else x / 4,
    "jax.numpy": lambda x: jnp.exp(-x) * jnp.tanh(x) / 4,
}


@pytest.mark.parametrize("name", RATES)
def test_whatever_build_does_with_a_float(name):
    def build(x):
        return Problem(bowl, 1.0), optax.sgd(RATES[name](x))

    values = np.arange(15)[::-1] / 8
    result = sweep(build, {"x": values}, steps=1, runs=1, record=None)
    expected = [1 - RATES[name](float(x)) for x in values]
    np.testing.assert_allclose(result.params[:, 0], expected, rtol=1e-6)


def counted(build):
    def counting(**cell):
        counting.calls += 1
        return build(**cell)

    counting.calls = 0
    return counting


def test_thousands_of_cells_take_a_few_traces():
    @counted
    def build(rate, sigma, start, condition):
        law = noise.gaussian(power_law(sigma, rate))
        problem = landscapes.quadratic(condition=condition, noise=law, init=[start, 1])
        return problem, optax.inject_hyperparams(optax.adamw)(rate, b2=1 - rate / 10)

    axis = np.linspace(0.1, 0.9, 9)
    grid = {"rate": axis, "sigma": axis, "start": axis, "condition": 10 * axis}
    result = sweep(build, grid, steps=5, runs=2)
    assert build.calls < 25
    cell = {"rate": 0.3, "sigma": 0.8, "start": 0.5, "condition": 2.0}
    alone = simulate(*build(**cell), steps=5, runs=2)
    np.testing.assert_allclose(result.cell(**cell).params, alone.params, rtol=1e-4)


def test_one_axis_that_python_needs_leaves_the_others_traced(tmp_path):
    @counted
    def build(rate, dim):
        return Problem(bowl, np.ones(int(dim))), optax.sgd(rate)

    def run(steps, **execution):
        grid = {"rate": np.linspace(0.01, 0.5, 50), "dim": [1.0, 2.0]}
        return sweep(
            build, grid, steps=steps, runs=1, record=None, execution=Execution(**execution)
        )

    result = run(2, snapshot=tmp_path / "progress")
    assert build.calls < 35
    np.testing.assert_allclose(
        result.cell(dim=2).params[:, 0, 1], (1 - result.grid["rate"]) ** 2, 1e-6
    )
    assert_same_result(run(4, snapshot=tmp_path / "progress").cell(dim=1), run(4).cell(dim=1))


def test_cells_with_their_own_data_and_a_build_that_changes_an_array_in_place():
    hessian, rows = np.eye(40), np.linspace(0, 1, 2000)

    def build(curvature, shift):
        hessian[0, 0] = curvature
        problem = Problem.from_data(
            lambda x, y: x @ hessian @ x / 2 + x[1] * y.mean(), np.ones(40), rows + shift
        )
        return problem, optax.sgd(0.1)

    assert_cells_are_own_studies(
        build, {"curvature": [1.0, 5.0], "shift": [0.0, 1.0]}, steps=3, record=None
    )


def test_a_grid_that_would_take_hours_to_trace_is_refused():
    def build(x):
        return Problem(bowl, 1.0), optax.sgd(math.exp(-x))

    with pytest.raises(ValueError, match="traced one by one"):
        sweep(build, {"x": np.linspace(1, 2, 10**5)}, steps=1, runs=1)
