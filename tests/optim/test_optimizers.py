"""What each optimizer computes, against NumPy and optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto import power_law, theory
from tests.cases import assert_mean, flat, train

GRADS = np.random.default_rng(0).normal(size=(300, 3)).astype("f") * np.float32([1, 1e-3, 30])
N = np.arange(1.0, len(GRADS) + 1)


def transcription(grads, step, gain, decay, eps, w, clip=False):
    updates = []
    for g, *rates in zip(
        grads.astype(float), *np.broadcast_arrays(step, gain, decay, N)[:3], strict=False
    ):
        size, fresh, fade = rates
        bound = 1 / np.sqrt(fresh) if clip else np.inf
        updates.append(-size * np.clip(g / np.sqrt(w + eps), -bound, bound))
        w = w + fresh * g**2 - fade * w
    return np.array(updates)


def assert_updates(optimizer, expected, grads=GRADS):
    np.testing.assert_allclose(train(optimizer, grads)[0], expected, rtol=2e-5)


def test_eps_is_inside_the_root_w_lags_and_schedules_start_at_zero():
    optimizer = adasto.adaptive(power_law(0.5, 1), 2, 1, eps=0.01, w0=0.03)
    w1 = 0.03 + 0.5 * (2e-6 - 0.03)
    w2 = w1 + 0.25 * (2e-6 - w1)
    expected = -1e-3 * np.array(
        [0.5 / 0.2, 0.25 / (w1 + 0.01) ** 0.5, 0.5 / 3 / (w2 + 0.01) ** 0.5]
    )
    assert_updates(optimizer, expected, np.full(3, 1e-3, "f"))


@given(*(st.floats(low, high) for low, high in [(0.01, 0.9), (0, 1), (0, 1), (1e-4, 1), (0, 2)]))
def test_adaptive_equals_its_transcription(scale, beta, r, eps, w0):
    gamma = scale * N**-beta
    optimizer = adasto.adaptive(power_law(scale, beta), power_law(3, r), 1.1, eps=eps, w0=w0)
    assert_updates(optimizer, transcription(GRADS, gamma, gamma * 3 * N**-r, gamma * 1.1, eps, w0))


def test_the_two_time_scale_and_bare_forms():
    slow, fast = power_law(0.1, 0.9), power_law(0.5, 0.6)
    expected = transcription(GRADS, 0.1 * N**-0.9, N**-0.6, 0.5 * N**-0.6, 0.1, 1)
    assert_updates(adasto.two_time_scale(slow, fast, 2, 1, eps=0.1), expected)
    bare = adasto.scale_by_adaptive(fast, 2, 1, eps=0.1)
    assert_updates(optax.chain(bare, optax.scale_by_learning_rate(slow)), expected)


def test_the_classical_family_equals_its_transcription():
    expected = transcription(GRADS, 0.2, 1, 0.5 * N**-0.7, 1e-3, 2)
    assert_updates(adasto.classical(0.2, adasto.rising_beta2(0.5, 0.7), eps=1e-3, v0=2), expected)
    assert_updates(adasto.adagrad(0.2), transcription(GRADS, 0.2, 1, 0, 1e-7, 0.1, clip=True))
    assert_updates(adasto.rmsprop(0.2), transcription(GRADS, 0.2, 0.1, 0.1, 1e-8, 0, clip=True))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (adasto.adagrad(0.3, lagged=False), optax.adagrad(0.3)),
        (adasto.classical(0.3, 1, lagged=False), optax.adagrad(0.3)),
        (adasto.rmsprop(0.3, lagged=False), optax.rmsprop(0.3)),
        (adasto.rmsprop(0.3, 0.999, 1e-3, 2, lagged=False), optax.rmsprop(0.3, 0.999, 1e-3, 2)),
        (adasto.rmsprop(0.3, 0, lagged=False), optax.rmsprop(0.3, 0)),
        (adasto.classical(0.3 / 0.1**0.5, 0.9, eps=1e-7, v0=0, lagged=False), optax.rmsprop(0.3)),
    ],
)
def test_without_the_lag_they_are_optax(ours, theirs):
    assert_updates(ours, train(theirs, GRADS)[0])


def test_annealed_is_its_recipe_at_any_scale():
    k, m = 1 + (N - 1) / 100, np.mean(GRADS[0].astype(float) ** 2)
    gamma, q = 0.01 * k**-0.65, 0.1 / 0.01
    expected = transcription(GRADS, gamma, gamma * q * k**-0.4, gamma * q, 0.01 * m, m, clip=True)
    assert theory.guarantees(beta=0.65, r=0.4).avoids_traps
    for scale in (1e-12, 1e-4, 1, 1e4, 1e12):
        assert_updates(adasto.annealed(), expected, GRADS * np.float32(scale))


def test_annealed_waits_for_a_gradient_and_survives_a_warm_up_from_zero():
    updates, state = train(
        adasto.annealed(optax.linear_schedule(0, 0.01, 2)), np.float32([0, 0, 7e5])
    )
    np.testing.assert_allclose(updates, [0, 0, -0.01], rtol=0.02)
    assert state.scale == pytest.approx(49e10)


def repeated(optimizer, grad, steps):
    def step(_, state):
        return optimizer.update(jnp.float32(grad), state)[1]

    return jax.lax.fori_loop(0, steps, step, optimizer.init(jnp.float32(0))).w


def test_w_keeps_increments_below_its_last_bit():
    w = repeated(adasto.adaptive(2e-8, 0.5, 1), 1, 5_000_000)
    assert w == pytest.approx(0.5 + 0.5 * np.exp(-0.1), abs=2e-5)
    assert repeated(adasto.adagrad(1, 2**24), 1, 10_000) == 2**24 + 10_000
    # 1 − 1e-8 is 1 in float32.
    w = repeated(adasto.classical(1, adasto.rising_beta2(1e-8, 0), v0=1), 0, 1_000_000)
    assert w == pytest.approx(np.exp(-0.01), abs=2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adasto.adaptive(1.5, 1, 1), r"gamma \* q must stay below 1"),
        (lambda: adasto.adaptive(power_law(0.5, 0.6), 1, 2), r"gamma \* q"),
        (lambda: adasto.adaptive(optax.constant_schedule(2), 1, jnp.array(1)), r"gamma \* q"),
        (lambda: adasto.two_time_scale(0.1, 1), r"gamma_w \* q"),
        (lambda: adasto.adaptive(0.1, -1, 1), "p must not be negative"),
        (lambda: adasto.adaptive(0.1, 1, 1, eps=-1), "eps must not be negative"),
        (lambda: adasto.adaptive(0.1, 1, 1, w0=np.float32(-1)), "w0 must not be negative"),
        (lambda: adasto.adaptive(0.1, 1, 1, eps=0, w0=0), "cannot both be 0"),
        (lambda: adasto.adaptive(np.nan, 1, 1), "gamma must be finite"),
        (lambda: adasto.classical(0.1, 1.1), "beta2 must not exceed 1"),
        (lambda: adasto.rmsprop(0.1, 1), "decay must be below 1"),
        (lambda: adasto.rising_beta2(2, 1), "b must lie"),
        (lambda: power_law(1, 1, offset=0), "offset must be positive"),
        (lambda: adasto.random_iterate_params(()), "exactly one"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("calls", [lambda count: count + 1, power_law(1.0, -1)])
def test_a_growing_batch_equals_the_optimizer_fed_batch_means(calls):
    with jax.enable_x64(True):
        grads = np.random.default_rng(0).normal(size=(10, 2))
        updates, _ = train(adasto.growing_batch(adasto.annealed(), calls), grads)
        means = np.array([part.mean(axis=0) for part in np.split(grads, [1, 3, 6])])
        assert list(np.flatnonzero(updates[:, 0]) + 1) == [1, 3, 6, 10]
        np.testing.assert_allclose(updates[[0, 2, 5, 9]], train(adasto.annealed(), means)[0], 1e-13)


def test_a_batch_of_zero_calls_still_updates():
    assert train(adasto.growing_batch(optax.sgd(1), lambda count: count), GRADS[:2])[0].all()


def test_the_random_iterate_is_uniform_and_is_that_iterate():
    problem = adasto.Problem(lambda x: flat(x) - x, 0.0)
    optimizer = optax.chain(optax.sgd(1.0), adasto.random_iterate(jax.random.key(3)))
    state = adasto.simulate(problem, optimizer, steps=12, runs=30_000, record=None).opt_state
    np.testing.assert_array_equal(adasto.random_iterate_params(state), state[1].tau)
    counts = np.bincount(state[1].tau)
    assert (counts[0], len(counts)) == (0, 13)
    assert scipy.stats.chisquare(counts[1:]).pvalue > 1e-3


def test_conversions_give_the_same_steps():
    settings = {
        "alpha": power_law(0.3, 0.2),
        "beta2": adasto.rising_beta2(0.4, 0.6),
        "eps": 0.01,
        "v0": 0.5,
    }
    converted = adasto.two_time_scale(**theory.from_classical(**settings, steps=len(GRADS)))
    assert_updates(converted, train(adasto.classical(**settings), GRADS)[0])
    assert theory.from_classical(1, 1, steps=9)["gamma_w"](4) == pytest.approx(1 / 6)
    assert theory.from_classical(1, 0.9, steps=300)["gamma_theta"](299) == pytest.approx(0.1**0.5)

    settings = {
        "gamma": power_law(0.3, 0.6),
        "p": power_law(2, 0.3),
        "q": 1.5,
        "eps": 0.01,
        "w0": 0.5,
    }
    converted = adasto.classical(**theory.to_classical(**settings))
    assert_updates(converted, train(adasto.adaptive(**settings), GRADS)[0])


def test_an_unlagged_update_drifts_under_skewed_noise_and_a_lagged_one_does_not():
    skewed = adasto.noise.custom(lambda key, x: jnp.where(jax.random.uniform(key) < 0.1, 3, -1 / 3))

    def ends(lagged):
        optimizer = adasto.classical(0.1, 0.9, eps=1, v0=1, lagged=lagged)
        return adasto.simulate(
            adasto.Problem(flat, 0.0, skewed), optimizer, steps=50, runs=20_000
        ).params

    assert_mean(ends(True), 0)
    assert adasto.stats.mean(ends(False)).low > 0.05


@pytest.mark.slow
def test_annealed_matches_tuned_adam_on_digits_at_any_gradient_scale():
    problem, (x, y) = adasto.datasets.mlp(32, part="train"), adasto.datasets.load("digits", "test")

    def accuracy(optimizer):
        p = adasto.simulate(problem, optimizer, steps=2000, runs=8, record=None).params
        logits = np.tanh(x @ p["w1"] + p["b1"][:, None]) @ p["w2"] + p["b2"][:, None]
        return np.mean(logits.argmax(axis=-1) == y)

    tuned = max(accuracy(optax.adam(rate)) for rate in (1e-3, 3e-3, 1e-2, 3e-2))
    for scale in (1e-4, 1, 1e4):
        assert accuracy(optax.chain(optax.scale(scale), adasto.annealed())) > tuned - 0.01 > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic_regression", "robust_regression", "low_rank"])
def test_the_recipe_carries_over(name):
    problem, rates = getattr(adasto.datasets, name)(), [1e-3, 3e-3, 1e-2, 3e-2]
    size = {"steps": 3000, "runs": 64, "record": adasto.Record(at=[3000])}
    adam = adasto.sweep(lambda rate: (problem, optax.adam(rate)), {"rate": rates}, **size)
    ours = adasto.simulate(problem, adasto.annealed(), **size)
    assert ours.metrics["loss"].mean() < 1.04 * adam.metrics["loss"].mean(axis=1).min()
