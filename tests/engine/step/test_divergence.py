"""A run has diverged when the user's own loop would be lost, and not before."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from adasto import Problem, Record, Status, noise, simulate
from tests.cases import (
    PLANS,
    bowl,
    own_loop,
    params_at,
)


@pytest.mark.parametrize("stop", [None, lambda state: jnp.abs(state.params) > 1e30])
@pytest.mark.parametrize(
    "cliff",
    [lambda x: 0.1 * jnp.sqrt(1 - x), lambda x: jnp.where(x > 1, 1e21 * x, 0)],
    ids=["NaN", "huge"],
)
def test_a_bad_gradient_ends_its_run_alone_at_the_exact_step(cliff, stop):
    def run(loss):
        problem = Problem(loss, 0.0, noise.gaussian())
        record = Record({"x": lambda state: state.params}, at=range(61))
        # Nearly SGD, with an accumulator that a huge gradient overflows.
        optimizer = optax.rmsprop(1e3, eps=1e8)
        return simulate(problem, optimizer, steps=60, runs=500, record=record, stop=stop)

    safe = run(lambda x: cliff(jnp.minimum(x, 1 - 1e-6)))
    result = run(cliff)
    beyond = safe.metrics["x"] > 1
    crossed = beyond[:, :-1].any(axis=1)
    assert 20 < crossed.sum() < 480
    assert (result.status[crossed] == Status.DIVERGED).all()
    # A NaN loss shows at the checkpoint of the crossing, and a huge gradient at the next step.
    delay = int(np.isfinite(cliff(2.0)))
    np.testing.assert_array_equal(result.ended_at[crossed], beyond.argmax(axis=1)[crossed] + delay)
    clear = ~beyond.any(axis=1)
    assert (result.status[clear] == Status.COMPLETED).all()
    np.testing.assert_allclose(result.params[clear], safe.params[clear], atol=1e-5)
    assert f"{np.sum(result.status == Status.DIVERGED)} (" in repr(result).split("diverged")[1]


@pytest.mark.slow
def test_divergence_between_checkpoints_and_of_the_loss_alone():
    doubling = simulate(Problem(bowl, 1.0), optax.sgd(3.0), steps=1000, runs=2, record=None)
    assert (doubling.status == Status.DIVERGED).all()
    assert (doubling.ended_at == 128).all()  # 2¹²⁸ is no float32
    # log x has a finite gradient below 0, so only the loss can tell.
    falling = Problem(lambda x: x + 0 * jnp.log(x), 4.5)
    for record, step in ((params_at([2, 7, 9]), 7), (None, 10)):
        result = simulate(falling, optax.sgd(1.0), steps=10, runs=2, record=record)
        assert (result.status[0], result.ended_at[0]) == (Status.DIVERGED, step)
        assert result.params[0] == 4.5 - step


@pytest.mark.slow
def test_an_unread_loss_is_checked_on_all_of_large_data_by_the_last_step():
    def status(bad_row, record):
        data = np.where(np.arange(6000) == bad_row, -1.0, 1.0)
        problem = Problem.from_data(lambda x, batch: x + jnp.mean(jnp.log(batch)), 0.0, data)
        return simulate(problem, optax.sgd(0.1), steps=2, runs=1, record=record).status[0]

    assert status(5998, Record()) == status(5997, None) == Status.DIVERGED
    assert status(5998, None) == Status.DIVERGED
    assert status(-1, None) == Status.COMPLETED
    # Before that a sample is tried. It holds only zeros, and its 0/0 must not end the run.
    data = np.arange(4000) % 2.0
    problem = Problem.from_data(lambda x, batch: x + batch.sum() / batch.sum(), 0.0, data, 64)
    result = simulate(problem, optax.sgd(0.1), steps=2, runs=1, record=params_at([1]))
    assert result.status[0] == Status.COMPLETED


ROWS = np.arange(50.0)


def one_bad_row(x, row):
    """Finite everywhere. The gradient is NaN on row 0, as that of a norm is at 0."""
    return jnp.mean((x - 2) ** 2 + 1e-6 * jnp.sqrt(row * (1 + x * x)))


@pytest.mark.parametrize("stop", [None, lambda state: state.params > 99], ids=["free", "stop"])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(optax.adam(0.05), 5),
        optax.chain(optax.zero_nans(), optax.adam(0.05)),
        optax.MultiSteps(
            optax.adam(0.05),
            1,
            should_skip_update_fn=functools.partial(optax.skip_large_updates, max_squared_norm=1e9),
        ),
    ],
    ids=["apply_if_finite", "zero_nans", "skipping"],
)
def test_a_nan_gradient_that_the_optimizer_skips(optimizer, stop):
    problem = Problem.from_data(one_bad_row, 0.0, ROWS, batch_size=1)
    result = simulate(problem, optimizer, steps=400, runs=32, stop=stop, record=None)
    assert (result.status == Status.COMPLETED).all()
    np.testing.assert_allclose(result.params, 2, atol=0.01)


def test_the_same_gradient_ends_an_optimizer_that_takes_it():
    problem = Problem.from_data(one_bad_row, 0.0, ROWS, batch_size=1)
    result = simulate(problem, optax.adam(0.05), steps=600, runs=32, record=None)
    assert (result.status == Status.DIVERGED).all()


FROZEN = {"w": False, "scale": True}


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.partition({False: optax.adam(0.1), True: optax.set_to_zero()}, FROZEN),
        optax.chain(optax.adam(0.1), optax.masked(optax.set_to_zero(), FROZEN)),
    ],
    ids=["before Adam", "after Adam, whose moments are then NaN"],
)
def test_a_frozen_leaf_with_a_nan_gradient(optimizer):
    def loss(params):
        return (params["w"] - 2) ** 2 + jnp.sqrt(params["scale"] ** 2)

    init = {"w": 0.0, "scale": 0.0}
    result = simulate(Problem(loss, init), optimizer, steps=30, runs=2, record=None)
    assert (result.status == Status.COMPLETED).all()
    np.testing.assert_allclose(
        result.params["w"], own_loop(loss, init, optimizer, 30)[-1]["w"], 1e-5
    )


def test_a_huge_gradient_that_is_clipped():
    optimizer = optax.chain(optax.clip(1.0), optax.adam(0.1))
    result = simulate(Problem(lambda x: 5e21 * x, 0.0), optimizer, steps=10, runs=2, record=None)
    assert (result.status == Status.COMPLETED).all()
    np.testing.assert_allclose(result.params, -1, rtol=1e-4)


def stateful(first, rule, step):
    def update(grad, state, params):
        count, value = state
        return step(grad, value), (count + 1, rule(count, value))

    return optax.GradientTransformation(lambda params: (0, first), update)


@pytest.mark.parametrize("execution", PLANS, ids=["tuned", "plain"])
def test_an_accumulator_is_ruined_even_if_it_is_later_reset(execution):
    def rule(count, total):
        return jnp.where(count == 8, 1.0, total + jnp.where(count == 5, jnp.inf, 1))

    optimizer = stateful(1.0, rule, lambda grad, total: -0.1 * grad / total)
    result = simulate(
        Problem(bowl, 1.0), optimizer, steps=20, runs=2, record=None, execution=execution
    )
    assert (result.status[0], result.ended_at[0]) == (Status.DIVERGED, 6)


@pytest.mark.parametrize("execution", PLANS, ids=["tuned", "plain"])
def test_a_sentinel_that_starts_at_infinity_is_no_ruin(execution):
    def rule(count, best):
        return jnp.where(count < 5, best, jnp.minimum(1.01 * best, 3))

    optimizer = stateful(jnp.inf, rule, lambda grad, best: -0.1 * grad * jnp.minimum(best, 1))
    result = simulate(
        Problem(bowl, 1.0), optimizer, steps=20, runs=2, record=None, execution=execution
    )
    assert (result.status == Status.COMPLETED).all()
    np.testing.assert_allclose(result.params, 0.9**20, rtol=1e-5)


def test_an_average_that_is_only_compared_and_then_reset_is_no_ruin():
    def loss(w, key):
        return (w - 2) ** 2 / jnp.where(jax.random.uniform(key) < 0.05, 0, 1)

    plateau = optax.contrib.reduce_on_plateau(patience=10, accumulation_size=5)
    optimizer = optax.chain(optax.zero_nans(), optax.clip(1.0), optax.sgd(0.05), plateau)
    result = simulate(Problem(loss, 0.0), optimizer, steps=200, runs=8, record=None)
    assert (result.status == Status.COMPLETED).all()
