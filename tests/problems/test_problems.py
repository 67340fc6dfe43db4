"""Problems, their noise and their batches, seen through the engine."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

import adasto
from adasto import Problem, datasets, landscapes, noise, power_law
from tests.cases import assert_mean, assert_same_result, flat, kicks, params_at

SGD = optax.sgd(1.0)


def pull(params, batch):
    """Under SGD with step 1, each step adds the batch's mean to the parameters."""
    return -jnp.sum(params * batch.mean(axis=0))


def batch_means(problem, steps, runs=1):
    result = adasto.simulate(
        problem, SGD, steps=steps, runs=runs, record=params_at(range(steps + 1))
    )
    return np.diff(result.metrics["params"], axis=1), result


def test_noise_per_coordinate_and_on_a_schedule():
    unit = kicks(noise.gaussian(), dim=3, steps=4, runs=5)
    scaled = kicks(noise.gaussian([1, 0, 3]), dim=3, steps=4, runs=5)
    np.testing.assert_allclose(scaled, unit * [1, 0, 3], rtol=1e-6)
    falling = kicks(noise.gaussian(power_law(2, 0.5)), dim=3, steps=4, runs=5)
    np.testing.assert_allclose(falling, unit * 2 / np.sqrt([[1], [2], [3], [4]]), rtol=1e-6)


def test_noise_per_leaf():
    init = {"a": np.zeros((2, 2)), "b": 0.0}
    problem = Problem(flat, init, noise.gaussian({"a": 2.0, "b": 0.5}))
    params = adasto.simulate(problem, SGD, steps=1, runs=20_000).params
    assert_mean(params["a"] ** 2, 4)
    assert_mean(params["b"] ** 2, 0.25)


@pytest.mark.parametrize("covariance", [[[2, -1], [-1, 3]], [[1, 1], [1, 1]]])
def test_correlated_noise(covariance):
    draws = kicks(noise.gaussian(0.5, covariance=covariance), dim=2, runs=50_000)[:, 0]
    assert_mean(draws[:, :, None] * draws[:, None, :], np.array(covariance) / 4)


def test_rows_are_drawn_uniformly_with_replacement():
    counts, _ = batch_means(Problem.from_data(pull, np.zeros(9), np.eye(9) * 4, 4), 3, runs=20_000)
    assert (counts.sum(axis=-1) == 4).all()
    seen = np.bincount(counts.astype(int)[..., 8].ravel(), minlength=5)
    law = scipy.stats.binom(4, 1 / 9).pmf(range(5))
    assert scipy.stats.chisquare(seen, law * seen.sum()).pvalue > 1e-3
    assert_mean(counts[:, 0] * counts[:, 1], (4 / 9) ** 2)


def test_reshuffled_epochs_visit_each_row_once():
    problem = Problem.from_data(pull, np.zeros(10), np.eye(10) * 3, 3, reshuffle=True)
    epochs = batch_means(problem, 6, runs=50)[0].reshape(50, 2, 3, 10).sum(axis=2)
    np.testing.assert_allclose(
        np.sort(epochs), np.broadcast_to([0] + [1] * 9, epochs.shape), atol=1e-5
    )
    assert np.mean(epochs[:, 0].argmin(axis=-1) == epochs[:, 1].argmin(axis=-1)) < 0.3


def test_a_growing_batch_has_exactly_its_size():
    problem = Problem.from_data(pull, np.zeros(3), np.eye(3), power_law(1.3, -1))
    means, result = batch_means(problem, 30, runs=2000)
    sizes = np.round(np.float32(1.3) * np.arange(1, 31, dtype="f"))
    counts = means * sizes[:, None]
    np.testing.assert_allclose(counts, np.round(counts), atol=2e-3)
    assert_mean((means[..., 0] - 1 / 3) ** 2, 2 / 9 / sizes)
    np.testing.assert_array_equal(result.samples, np.cumsum([0, *sizes]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda size: Problem.from_data(pull, np.zeros(2), np.arange(20.0).reshape(10, 2), size),
        lambda size: Problem.from_sampler(
            pull, np.zeros(2), lambda k: jax.random.normal(k, 2), size
        ),
    ],
    ids=["data", "sampler"],
)
def test_a_constant_schedule_draws_the_examples_of_a_fixed_batch(make):
    fixed, scheduled = (batch_means(make(size), 5, runs=3)[0] for size in (11, lambda count: 11))
    np.testing.assert_allclose(fixed, scheduled, atol=2e-5)


def test_a_growing_batch_evaluates_only_what_it_draws_and_compiles_once(compilations):
    evaluated = []

    def loss(params, batch):
        jax.debug.callback(lambda rows: evaluated.append(np.size(rows)), batch)
        return pull(params, batch)

    problem = Problem.from_data(loss, 0.0, np.ones(3), lambda count: jnp.where(count == 49, 800, 1))
    stepper = adasto.Stepper(problem, SGD)
    run, step = stepper.init(), jax.jit(stepper.step)
    step.trace(run)  # which probes the loss
    jax.effects_barrier()
    evaluated.clear()
    for _ in range(50):
        run = step(run)
    jax.effects_barrier()
    assert 849 <= sum(evaluated) <= 49 * 8 + 800

    problem = Problem.from_data(pull, 0.0, np.ones(3), power_law(1, -1))
    adasto.simulate(problem, SGD, steps=2, runs=1)
    compilations.clear()
    assert adasto.simulate(problem, SGD, steps=3000, runs=1).params == pytest.approx(3000)
    assert not compilations


def test_sample_counts_pass_two_to_the_31():
    problem = Problem.from_data(pull, 0.0, np.ones(3), power_law(1, -1))
    result = adasto.simulate(problem, SGD, steps=100_000, runs=1, stop=lambda state: state.step > 2)
    assert result.samples[-1] == 100_000 * 100_001 // 2 > 2**31


def test_a_sampler_and_its_fixed_objective():
    problem = Problem.from_sampler(pull, 0.0, lambda key: jax.random.exponential(key), 5)
    means, _ = batch_means(problem, 2, runs=20_000)
    assert scipy.stats.kstest(means.ravel(), scipy.stats.gamma(5, scale=0.2).cdf).pvalue > 1e-3
    assert problem.objective(1.0) == problem.objective(1.0) == pytest.approx(-1, abs=0.1)


def test_the_objective_reads_all_of_a_large_data_set():
    data = np.random.default_rng(0).normal(size=(5000, 2)) + np.linspace(0, 9, 5000)[:, None]
    problem = Problem.from_data(lambda x, rows: jnp.mean((rows - x[None]) ** 2), [1, 2], data)
    record = adasto.Record({"loss": lambda s: s.loss, "grad": lambda s: s.grad}, at=[0])
    metrics = adasto.simulate(problem, SGD, steps=1, runs=2, record=record).metrics
    np.testing.assert_allclose(metrics["loss"], np.mean((data - [1, 2]) ** 2), rtol=1e-5)
    np.testing.assert_allclose(metrics["grad"][0, 0], [1, 2] - data.mean(axis=0), rtol=1e-5)


def test_a_loss_with_a_key_gets_a_fresh_one_each_step():
    problem = Problem.from_data(lambda x, batch, key: -x * jax.random.normal(key), 0.0, [1.0])
    draws, _ = batch_means(problem, 2, runs=10_000)
    assert_mean(draws**2, 1)
    assert_mean(draws[:, 0] * draws[:, 1], 0)


def test_a_random_start():
    problem = Problem(flat, lambda key: {"x": jax.random.normal(key, (2,))})
    starts = adasto.simulate(problem, SGD, steps=1, runs=5000).params["x"]
    assert scipy.stats.kstest(starts.ravel(), "norm").pvalue > 1e-3


def test_input_as_users_type_it_gives_the_result_of_clean_input():
    def loss(w, batch):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2)

    def run(init, x, y, batch_size=2, steps=100, runs=3, seed=1):
        problem = Problem.from_data(loss, init, (x, y), batch_size)
        return adasto.simulate(problem, optax.sgd(0.01), steps=steps, runs=runs, seed=seed)

    x, y = [[0.1, 2], [3, 4.7], [5, 6]], [1.5, 2, 3]
    clean = run(jnp.array([1.0, 0]), jnp.array(x), jnp.array(y))
    frame = pd.DataFrame(x, index=[7, 3, 5])
    assert_same_result(clean, run([1, 0], x, y, 2.0, steps=1e2, runs=np.int64(3), seed=1.0))
    assert_same_result(clean, run(np.array([1, 0]), np.array(x), np.array(y)))
    assert_same_result(clean, run(pd.Series([1, 0]), frame.convert_dtypes(), pd.Series(y)))


def test_a_problem_keeps_its_own_copy_of_the_data():
    data = np.ones(4)
    problem = Problem.from_data(pull, 0.0, data)
    data[:] = 5
    assert adasto.simulate(problem, SGD, steps=1, runs=1).params == 1


LANDSCAPES = [
    (name, dim)
    for name in landscapes.__all__
    for dim in (1, 2, 5)
    if dim > 1 or name not in ("curved", "rosenbrock")
]


def assert_critical_points(problem):
    def loss(x):
        return problem.objective(x.reshape(problem.init.shape))

    with jax.enable_x64(True):
        derivatives = jax.jit(lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x)))
        for point in problem.critical_points:
            gradient, hessian = derivatives(point.params.ravel())
            assert np.abs(gradient).max() < 1e-12
            curvatures = np.linalg.eigvalsh(hessian)
            down, up = curvatures.min() < -1e-9, curvatures.max() > 1e-9
            level = np.abs(curvatures).min() < 1e-9 and point.invariant is None
            kind = "strict saddle" if down and up else "maximum" if down else "minimum"
            assert point.kind == ("degenerate" if level else kind)


@pytest.mark.parametrize(("name", "dim"), LANDSCAPES)
def test_critical_points_of_the_landscapes(name, dim):
    problem = getattr(landscapes, name)(dim)
    assert problem.critical_points
    assert_critical_points(problem)


def test_critical_points_of_the_factorisation():
    problem = datasets.low_rank()
    assert len(problem.critical_points) == 1 + 13 + 78
    assert_critical_points(problem)
    x, u = datasets.load("wine")[0], np.random.default_rng(0).normal(size=(13, 2))
    expected = np.sum((x.T @ x / len(x) - u @ u.T) ** 2) / 4
    assert problem.objective(u) == pytest.approx(expected, rel=1e-5)


def test_logistic_regression_reaches_the_optimum_that_scipy_finds():
    x, y = datasets.load("breast_cancer")

    def loss(w):
        return np.logaddexp(0, (1 - 2 * y) * (x @ w[1:] + w[0])).mean() + 0.05 * w[1:] @ w[1:]

    best = scipy.optimize.minimize(loss, np.zeros(31)).x[1:]
    optimizer = optax.sgd(power_law(0.5, 0.8, offset=10))
    result = adasto.simulate(datasets.logistic_regression(l2=0.1), optimizer, steps=5000, runs=64)
    np.testing.assert_allclose(result.params["w"].mean(axis=0), best, atol=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("make", [datasets.robust_regression, datasets.mlp])
def test_real_problems_train_and_generalise(make):
    held_out = make(part="test")
    record = adasto.Record({"test": lambda state: held_out.objective(state.params)}, at=[0, 400])
    result = adasto.simulate(make(part="train"), optax.adam(0.01), steps=400, runs=4, record=record)
    before, after = result.metrics["test"].T
    assert (after < 0.75 * before).all()


def test_the_parts_of_a_data_set_do_not_overlap():
    parts = [datasets.load("diabetes", part)[0] for part in ("train", "validation", "test")]
    assert len(np.unique(np.vstack(parts), axis=0)) == 442
