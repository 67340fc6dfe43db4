"""Tiny probabilities, against quadrature and closed forms."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adasto
from adasto import Problem, noise, tail_probability
from tests.cases import assert_coverage, assert_mean, bowl, flat, linear_escape, linear_survival

pytestmark = pytest.mark.slow

STEPS = [10, 100, 400, 1000]


def test_one_in_ten_billion():
    truth = linear_survival(1000)
    np.testing.assert_allclose(truth[STEPS], [0.23510, 1.0363e-3, 5.560e-7, 1.326e-10], rtol=5e-4)
    found = tail_probability(**linear_escape(), steps=1000, runs=200_000, confidence=0.99)
    assert 0.8 * found.value < found.low < truth[1000] < found.high < 1.2 * found.value
    np.testing.assert_allclose(found.curve.value, truth[found.curve.coords["step"]], rtol=0.1)


def test_the_interval_covers_and_the_estimate_is_unbiased():
    found = [tail_probability(**linear_escape(), steps=200, runs=2000, seed=k) for k in range(300)]
    truth = linear_survival(1000)
    assert_coverage(found, truth[200], most=0.97)
    assert_coverage([each.curve.sel(step=1) for each in found], truth[1], most=0.97)
    assert_mean([each.value for each in found], truth[200], sigmas=3)


def test_clones_get_fresh_optimizer_noise():
    optimizer = optax.chain(
        optax.add_noise(1.0, 0.0, key=0), optax.sgd(adasto.power_law(0.5, 0.55))
    )
    study = linear_escape() | {
        "problem": Problem(lambda x: -(x**2) / 2, 0.0),
        "optimizer": optimizer,
    }
    found = tail_probability(**study, steps=400, runs=40_000)
    assert found.low < linear_survival(1000)[400] < found.high < 1.5 * found.low


def test_a_sudden_hazard_after_a_long_calm():
    def stop(state):
        return (state.step > 3000) & (state.params > 0)

    found = tail_probability(
        Problem(bowl, 0.0, noise.gaussian()), optax.sgd(1), stop=stop, steps=3040, runs=40_000
    )
    assert found.low < 2.0**-40 < found.high < 1.5 * found.low


def test_extinction_gives_a_bound_and_says_so():
    study = linear_escape()
    stop = study.pop("stop")
    found = tail_probability(
        **study, stop=lambda s: stop(s) | (s.step == 100), steps=1e6, runs=4000
    )
    assert (found.value, found.low, found.extinct) == (0, 0, found.replicas)
    assert 0 < found.high < linear_survival(1000)[99] / 10
    assert "below" in str(found)
    assert "No run was left" in str(found)


def test_with_nothing_to_clone_the_interval_is_binomial():
    found = tail_probability(
        Problem(flat, 0.0), optax.sgd(1), stop=lambda s: s.params > 1, steps=50, runs=1001
    )
    assert (found.value, found.high) == (1, 1)
    assert found.low == pytest.approx(0.025 ** (1 / 1001))


def test_diverged_and_stuck_runs_widen_the_interval():
    problem = Problem(lambda x: bowl(x) + 0 * jnp.sqrt(x + 2), 0.0, noise.gaussian())
    found = tail_probability(
        problem, optax.sgd(1), stop=lambda s: s.params > 0, steps=20, runs=4000
    )
    assert found.diverged > 0
    assert found.low < 2.0**-20 < 0.02 < found.high
    held = Problem(lambda x: -((x - 100) ** 2) / 2, 100.0, noise.gaussian(1e-9))
    found = tail_probability(
        held, optax.sgd(0.01), stop=lambda s: s.params > 101, steps=50, runs=100
    )
    assert (found.unresolved, found.low, found.high) == (100, 0, 1)


def test_bad_requests():
    with pytest.raises(ValueError, match="for 10 replicas"):
        tail_probability(**linear_escape(), steps=5, runs=10)
    epochs = Problem.from_data(lambda x, rows: x * rows.mean(), 0.0, [1, 2], 1, reshuffle=True)
    with pytest.raises(ValueError, match="reshuffle"):
        tail_probability(**linear_escape() | {"problem": epochs}, steps=5, runs=100)
