"""Which losses get a key, and which may have their batches split."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adasto
from adasto import Problem, Record, power_law, simulate
from tests.cases import (
    assert_mean,
    params_at,
)

FIXED = jax.random.key(5)


def noisy(x, key=None):
    return -x * (1.0 if key is None else jax.random.normal(key))


def slopes(loss, **options):
    """The slopes that two runs see."""
    return simulate(
        Problem(loss, 0.0, **options), optax.sgd(1.0), steps=1, runs=2, record=None
    ).params


def behind_star(*args, key=None):
    return noisy(*args, key=key)


@functools.wraps(lambda x: x)
def adding_a_key(*args, key=None):
    return noisy(*args, key=key)


def passing_on(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def by_another_name(x, rng=None):
    return noisy(x, rng)


@pytest.mark.parametrize(
    ("loss", "takes_key"),
    [
        (behind_star, None),
        (adding_a_key, None),
        (jax.jit(noisy), None),
        (lambda x, key, /: noisy(x, key), None),
        (passing_on(noisy), True),
        (by_another_name, "rng"),
    ],
)
def test_a_loss_gets_its_key(loss, takes_key):
    np.testing.assert_array_equal(slopes(loss, takes_key=takes_key), slopes(noisy))
    assert np.ptp(slopes(noisy)) > 0


@pytest.mark.parametrize(
    "wrap", [lambda x: x, jax.jit, functools.partial, lambda x: eqx.Partial(x.func, **x.keywords)]
)
def test_a_key_that_the_user_has_fixed_stays(wrap):
    found = slopes(wrap(functools.partial(noisy, key=FIXED)))
    np.testing.assert_allclose(found, jax.random.normal(FIXED), rtol=1e-6)


@pytest.mark.parametrize(
    "loss", [passing_on(noisy), by_another_name, passing_on(functools.partial(noisy, key=FIXED))]
)
def test_where_the_signature_cannot_tell_the_user_is_asked(loss):
    with pytest.raises(TypeError, match="takes_key="):
        slopes(loss)
    assert np.ptp(slopes(loss, takes_key=False)) == 0


def test_a_wrapper_of_a_loss_without_a_key_needs_no_answer():
    assert slopes(passing_on(lambda x: -x)).tolist() == [1, 1]


def test_annotations_that_only_a_type_checker_can_resolve():
    def loss(x: Array) -> Array:  # noqa: F821
        return x * x / 2

    def init(key: Array) -> Array:  # noqa: F821
        return 1.0

    def update(grad: Array, state: Array, params: Array) -> Array:  # noqa: F821
        return -grad / 4, state

    optimizer = optax.GradientTransformation(lambda params: (), update)
    assert simulate(Problem(loss, init), optimizer, steps=1, runs=1).params == 0.75


ROWS = np.repeat([0.0, 1.0], 50)  # sorted, so that consecutive rows would have no variance


def first_loss(loss, batch_size, data=ROWS, start=1.0, runs=1):
    problem = Problem.from_data(loss, start, data, batch_size)
    result = simulate(problem, optax.sgd(0.0), steps=1, runs=runs, record=Record(at=[0]))
    return result.metrics["loss"].squeeze()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, np.repeat(ROWS, 60)], ids=["small", "large"])
def test_the_objective_of_a_loss_that_couples_examples_is_its_mean_over_training_batches(rows):
    # The variance within n independent rows is, on average, (n − 1)/n of the whole's.
    assert_mean(first_loss(lambda w, x: w * x.var(), 2, rows, runs=100), 0.25 / 2)
    assert first_loss(lambda w, x: w * x.sum(), 4, rows) == pytest.approx(2, rel=1e-5)


@pytest.mark.slow
def test_a_loss_that_needs_its_own_batch_size_and_one_whose_coupling_the_start_hides():
    assert first_loss(lambda w, x: w * x.reshape(2, 2).mean(), 4) == pytest.approx(0.5)
    problem = Problem.from_data(lambda w, x: w * x.var(), 0.0, ROWS, 2)
    assert problem.objective(1.0) == pytest.approx(0.25 / 2, abs=0.01)


@pytest.mark.slow
def test_a_scheduled_batch_of_such_a_loss_is_taken_whole():
    def run(batch_size, steps=6):
        problem = Problem.from_data(lambda w, x: -w * x.var(), 0.0, np.arange(9.0), batch_size)
        result = simulate(
            problem, optax.sgd(1.0), steps=steps, runs=3, record=params_at(range(steps + 1))
        )
        return np.diff(result.metrics["params"])

    found = run(lambda count: jnp.where(count < 3, 2, 5))
    np.testing.assert_allclose(found, np.hstack([run(2)[:, :3], run(5)[:, 3:]]), atol=1e-5)
    with pytest.raises(ValueError, match="not the mean of its examples"):
        run(power_law(2, -1), steps=100)


def with_dropout(w, x, key):
    kept = jax.random.bernoulli(key, 0.5, x.shape)
    return -jnp.mean(w * x * kept * 2)


def test_dropout_does_not_pass_for_coupling():
    problem = Problem.from_data(with_dropout, 0.0, ROWS, power_law(1, -1))
    assert_mean(simulate(problem, optax.sgd(1.0), steps=50, runs=200, record=None).params, 25)


@pytest.mark.slow
def test_each_run_evaluates_a_random_objective_for_itself():
    assert_mean(first_loss(with_dropout, 8, ROWS[45:55], runs=500), -0.5)

    def sample(key):
        return jnp.where(jax.random.uniform(key) < 0.01, 1010.0, -10.0)

    problem = Problem.from_sampler(lambda x, c: jnp.mean(c) * x, 1.0, sample)
    result = simulate(problem, optax.sgd(0.0), steps=1, runs=2000, record=Record(at=[1]))
    found = adasto.stats.mean(result, "loss", step=1)
    assert 0 < found.low < 0.2 < found.high


def against_shuffled_targets(w, batch, key):
    return jnp.mean((w - batch[0] * jax.random.permutation(key, batch[1])) ** 2)


def weighted(w, batch):
    return jnp.average((w - batch[0]) ** 2, weights=batch[2])


def normalised(w, batch):
    x = batch[0].astype(w.dtype)
    return jnp.mean((w * (x - x.mean()) / (x.std() + 0.1) - 9) ** 2)


@pytest.mark.parametrize(
    ("loss", "dtype"),
    [(against_shuffled_targets, float), (weighted, float), (normalised, jnp.bfloat16)],
)
def test_couplings_that_are_easy_to_miss(loss, dtype):
    x = np.random.default_rng(0).normal(size=3000)
    data, start = (x, x, np.where(np.arange(3000) == 1234, 100.0, 1.0)), jnp.zeros((), dtype)
    problem = Problem.from_data(loss, start, data, power_law(1, -1))
    with pytest.raises(ValueError, match="not the mean of its examples"):
        simulate(problem, optax.sgd(0.1), steps=99, runs=1)


def test_the_objective_gets_jax_arrays():
    assert first_loss(lambda w, x: jnp.mean(w * x.at[:, 0].set(3.0)), 4, np.ones((9, 2))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_objective_of_16_bits_neither_overflows_nor_loses_terms(dtype):
    def loss(w, x):
        return jnp.sum((x.astype(dtype) * w) ** 2) / len(x)

    problem = Problem.from_data(loss, jnp.asarray(8, dtype), np.ones(600_000), 16)
    metrics = simulate(problem, optax.sgd(0.0), steps=1, runs=1).metrics
    np.testing.assert_allclose([metrics["loss"], metrics["grad_norm_sq"]], [[[64]], [[256]]], 1e-3)
