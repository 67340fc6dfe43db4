"""Optimizers that bend optax's usual calling convention, against loops written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import adasto
from adasto import Problem
from tests.cases import assert_mean, bowl, flat, own_loop, params_at

START = np.array([1.0, -2.0, 0.5], np.float32)


def loss(x):
    return jnp.sum(jnp.array([1, 3, 0.5]) * x**2 + 0.1 * x**4)


def by_hand(optimizer, steps, extras=(), params=START, at=lambda params: params):
    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(at(params))
        known = {"value": value, "grad": grad, "value_fn": loss}
        updates, state = optimizer.update(grad, state, params, **{k: known[k] for k in extras})
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def assert_reaches(optimizer, steps, expected):
    result = adasto.simulate(Problem(loss, START), optimizer, steps=steps, runs=2)
    np.testing.assert_allclose(result.params[1], expected, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(result.metrics["loss"][1, -1], loss(expected), rtol=2e-3)


SEARCH = ("value", "grad", "value_fn")


@pytest.mark.parametrize(
    ("optimizer", "steps", "extras"),
    [
        pytest.param(optax.lbfgs(), 3, SEARCH, id="lbfgs"),
        pytest.param(
            optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
            3,
            SEARCH,
            id="backtracking",
        ),
        pytest.param(optax.polyak_sgd(), 5, ["value"], id="polyak"),
        pytest.param(contrib.momo(0.1), 9, ["value"], id="momo"),
        pytest.param(
            optax.chain(optax.sgd(0.3), contrib.reduce_on_plateau(patience=1, rtol=0.9)),
            9,
            ["value"],
            id="plateau",
        ),
        pytest.param(optax.MultiSteps(optax.adam(0.1), 3), 10, (), id="MultiSteps"),
        pytest.param(
            optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 20)),
            9,
            (),
            id="injected",
        ),
        pytest.param(optax.apply_if_finite(optax.lamb(0.1), 2), 9, (), id="apply_if_finite"),
        pytest.param(
            optax.chain(optax.clip_by_global_norm(1), optax.adafactor(0.1)), 9, (), id="clipped"
        ),
    ],
)
def test_equals_a_loop_by_hand(optimizer, steps, extras):
    assert_reaches(optimizer, steps, by_hand(optimizer, steps, extras)[0])


def test_lookahead_is_measured_at_its_slow_parameters():
    optimizer = optax.lookahead(optax.sgd(0.05), 3, 0.5)
    pair, _ = by_hand(optimizer, 8, (), optax.LookaheadParams(START, START), lambda pair: pair.fast)
    assert not np.allclose(pair.slow, pair.fast, rtol=0.01)
    assert_reaches(optimizer, 8, pair.slow)


def test_schedule_free_is_measured_at_its_average():
    optimizer = contrib.schedule_free_adamw(0.1)
    params, state = by_hand(optimizer, 12)
    average = contrib.schedule_free_eval_params(state, params)
    assert not np.allclose(average, params, rtol=0.01)
    assert_reaches(optax.chain(optax.identity(), optimizer), 12, average)


def test_each_run_has_its_own_optimizer_noise():
    def run(key, seed=0):
        optimizer = optax.noisy_sgd(1.0, eta=1.0, key=key)
        return adasto.simulate(Problem(flat, 0.0), optimizer, steps=1, runs=5000, seed=seed).params

    first = run(0)
    assert_mean(first, 0)
    assert_mean(first**2, 1)
    assert_mean(first * run(0, seed=1), 0)
    assert_mean(first * run(1), 0)


def test_sophia_gets_its_objective_and_its_own_raw_key():
    problem = Problem(lambda x: loss(x) + x[0] * x[1], START)
    result = adasto.simulate(problem, contrib.sophia(0.02), steps=30, runs=64)
    assert len(np.unique(result.opt_state[0].hessian_fn_state.key, axis=0)) == 64
    assert len(np.unique(result.opt_state[0].nu[:, 0])) > 1
    assert (result.metrics["loss"][:, -1] < result.metrics["loss"][:, 0]).all()


def test_a_pair_of_counters_is_not_taken_for_a_key():
    counting = optax.GradientTransformation(
        lambda params: jnp.zeros(2, jnp.uint32), lambda grad, state, params=None: (grad, state + 1)
    )
    assert (adasto.simulate(Problem(flat, 0.0), counting, steps=4, runs=3).opt_state == 4).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        Problem(loss, START, adasto.noise.gaussian()),
        Problem.from_data(lambda x, rows: loss(x - rows[0]), START, np.eye(3), 1),
        Problem.from_data(lambda x, rows: loss(x - rows[0]), START, np.eye(3), lambda n: n + 9),
    ],
    ids=["additive", "batch", "growing batch"],
)
def test_value_fn_is_the_function_whose_gradient_was_given(problem):
    def update(updates, state, params, *, value, grad, value_fn):
        again, slope = jax.value_and_grad(value_fn)(params)
        return -0.1 * updates, jnp.abs(again - value) + jnp.abs(slope - grad).sum()

    checker = optax.GradientTransformationExtraArgs(lambda params: 1.0, update)
    assert adasto.simulate(problem, checker, steps=3, runs=4).opt_state.max() < 1e-5


def test_a_state_whose_type_settles_after_one_update():
    def update(grad, state, params=None):
        return -0.1 * (state + grad), state + grad

    momentum = optax.GradientTransformation(lambda params: 0, update)
    assert_reaches(momentum, 5, by_hand(momentum, 5)[0])


def test_schedule_free_inside_wrappers():
    problem, inner = Problem(bowl, {"a": 1.0, "b": 1.0}), contrib.schedule_free_sgd(0.2)
    parts = optax.partition({0: inner, 1: optax.set_to_zero()}, {"a": 0, "b": 1})
    alone, *wrapped = (
        adasto.simulate(problem, optimizer, steps=5, runs=1).params["a"]
        for optimizer in (inner, parts, optax.flatten(inner))
    )
    np.testing.assert_allclose(wrapped, [alone, alone], rtol=1e-6)


def test_another_kind_of_key_still_gives_run_i():
    job = Problem(flat, 0.0), optax.noisy_sgd(0.1, key=jax.random.key(0, impl="rbg"))
    few, many = (adasto.simulate(*job, steps=3, runs=n).params for n in (64, 2000))
    np.testing.assert_allclose(few, many[:64], rtol=1e-5)


def sam(**options):
    adversary = optax.chain(contrib.normalize(), optax.sgd(0.3))
    return contrib.sam(optax.sgd(0.1), adversary, **options)


def sam_by_hand(steps):
    x, path = START, [START]
    for _ in range(steps):
        grad = jax.grad(loss)(x)
        path.append(x := x - 0.1 * jax.grad(loss)(x + 0.3 * grad / jnp.linalg.norm(grad)))
    return np.array(path)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: optax.chain(optax.identity(), x)], ids=["alone", "chained"]
)
@pytest.mark.parametrize("opaque", [False, True])
def test_sam_is_measured_at_its_true_parameters(opaque, wrap):
    job = Problem(loss, START), wrap(sam(opaque_mode=opaque))
    result = adasto.simulate(*job, steps=7, runs=1, record=params_at(range(8)))
    expected = sam_by_hand(7) if opaque else np.repeat(sam_by_hand(3), 2, axis=0)
    np.testing.assert_allclose(result.metrics["params"][0], expected, atol=1e-5)
    np.testing.assert_allclose(result.params[0], expected[-1], atol=1e-5)


def noise_from_the_count(seed=lambda: jax.random.key(0)):
    def update(grad, count, params=None):
        return jax.random.normal(jax.random.fold_in(seed(), count)), count + 1

    return optax.GradientTransformation(lambda params: jnp.int32(0), update)


@pytest.mark.parametrize(
    "optimizer",
    [
        noise_from_the_count(),
        noise_from_the_count(lambda: jax.random.PRNGKey(0)),
        optax.apply_if_finite(optax.chain(noise_from_the_count(), optax.noisy_sgd(1.0, key=0)), 3),
        optax.sgd(lambda count: jax.random.uniform(jax.random.key(count))),
    ],
)
def test_noise_that_all_runs_would_share_is_refused(optimizer):
    with pytest.raises(ValueError, match=r"Keep the key in its state.*adasto.shared_noise"):
        adasto.simulate(Problem(flat, 0.0), optimizer, steps=2, runs=2)


@pytest.mark.parametrize("inner", [noise_from_the_count(), optax.noisy_sgd(1.0, key=0)])
def test_sharing_can_be_meant(inner):
    result = adasto.simulate(Problem(flat, 0.0), adasto.shared_noise(inner), steps=3, runs=2)
    np.testing.assert_allclose(result.params, own_loop(flat, 0.0, inner, 3)[-1], rtol=1e-5)


def test_one_fixed_random_matrix_is_not_noise():
    def update(grad, state, params=None):
        return -0.1 * jax.random.uniform(jax.random.key(0), grad.shape) * grad, state

    optimizer = optax.GradientTransformation(lambda params: (), update)
    assert_reaches(optimizer, 4, by_hand(optimizer, 4)[0])
