"""The engine and the paper's recursion together, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import adasto
from adasto import power_law
from tests.cases import assert_mean, bowl, flat, params_at

pytestmark = pytest.mark.slow


def step_sizes(gamma, eps):
    """η_n and the last w when p = 0 and q = w_0 = 1."""
    w = np.cumprod(np.append(1.0, 1 - gamma))
    return gamma / np.sqrt(w[:-1] + eps), w[-1]


def test_mean_and_variance_on_a_quadratic():
    n = np.arange(1.0, 201)
    etas, w = step_sizes(0.1 * n**-0.6, 0.25)
    mean, variance = 1.0, 0.0
    for eta, sigma in zip(etas, n**-0.1, strict=True):
        mean, variance = (1 - eta) * mean, (1 - eta) ** 2 * variance + (eta * sigma) ** 2
    np.testing.assert_allclose([mean, variance], [0.092674, 0.0018255], rtol=3e-5)

    problem = adasto.Problem(bowl, 1.0, adasto.noise.gaussian(power_law(1, 0.1)))
    optimizer = adasto.adaptive(power_law(0.1, 0.6), 0, 1, eps=0.25, w0=1)
    result = adasto.simulate(problem, optimizer, steps=200, runs=400_000, record=None)
    assert_mean(result.params, mean)
    assert_mean((result.params - mean) ** 2, variance)
    np.testing.assert_allclose(result.opt_state.w, w, rtol=1e-6)


def test_mean_of_w_on_a_flat_loss():
    expected = 2.0
    for n in range(1, 101):
        gamma, p, sigma = 0.4 * n**-0.6, 3 * n**-0.3, 2 * n**-0.2
        expected = (1 - gamma * 1.5) * expected + gamma * p * sigma**2
    problem = adasto.Problem(flat, 0.0, adasto.noise.gaussian(power_law(2, 0.2)))
    optimizer = adasto.adaptive(power_law(0.4, 0.6), power_law(3, 0.3), 1.5, eps=0.1, w0=2)
    result = adasto.simulate(problem, optimizer, steps=100, runs=200_000, record=None)
    assert_mean(result.opt_state.w, expected)


SKEWED = adasto.noise.custom(lambda key, x: jnp.where(jax.random.uniform(key) < 0.1, 3, -1 / 3))


def test_the_lag_leaves_skewed_noise_without_drift():
    optimizer = adasto.adaptive(power_law(0.5, 0.6), 1, 1, eps=0.1, w0=1)
    result = adasto.simulate(adasto.Problem(flat, 0.0, SKEWED), optimizer, steps=100, runs=50_000)
    assert_mean(result.params, 0)


def test_the_stationary_variance_and_w_at_a_minimum():
    gamma, p, q, eps, sigma, steps = power_law(0.5, 0.6), 2.0, 0.5, 0.3, 0.8, 50_000
    problem = adasto.Problem(bowl, 0.0, adasto.noise.gaussian(sigma))
    optimizer = adasto.adaptive(gamma, p, q, eps=eps, w0=1)
    result = adasto.simulate(problem, optimizer, steps=steps, runs=8192, record=None)
    limit = 1 / (2 * np.sqrt(p * sigma**2 / q + eps))
    assert_mean(result.params**2 / (gamma(steps) * sigma**2), limit)
    np.testing.assert_allclose(result.opt_state.w.mean() * q / (p * sigma**2), 1, atol=2e-3)


def test_escape_times_from_a_linear_maximum():
    n, sigma, radius = np.arange(1.0, 401), 1e-3, 1.0
    etas, _ = step_sizes(0.5 * n**-0.6, 1.0)
    growth = np.cumprod(1 + etas)
    spread = np.sqrt(np.sum((etas * sigma / growth) ** 2))
    expected = 2 * scipy.stats.norm.cdf(-radius / (spread * growth))

    result = adasto.simulate(
        adasto.landscapes.saddle(1, noise=adasto.noise.gaussian(sigma)),
        adasto.adaptive(power_law(0.5, 0.6), 0, 1, eps=1, w0=1),
        steps=400,
        runs=100_000,
        record=params_at([400]),
        stop=lambda state: jnp.abs(state.params[0]) >= radius,
    )
    for step in (150, 200, 300, 400):
        assert 0.01 < expected[step - 1] < 0.999
        assert_mean(
            (result.status == adasto.Status.STOPPED) & (result.ended_at <= step), expected[step - 1]
        )
