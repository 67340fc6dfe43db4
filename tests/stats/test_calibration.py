"""A small, seeded version of `make calibration`."""

import functools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from adasto import stats
from experiments.calibration import checks, laws, table


@functools.cache
def populations():
    return {law.name: law for law in (*laws.synthetic(), *laws.real(0.1))}


def faults(statistic, law, repeats=150, sizes=(8, 200, 1000)):
    check = functools.partial(statistic, populations()[law])
    return list(table.faults(table.measure(law, check, repeats, sizes)))


@pytest.mark.slow
@pytest.mark.parametrize("name", checks.CHECKS)
def test_promises_hold(name):
    for law in ("lognormal", "two modes", "10% diverged", "well", "low_rank, SGD"):
        assert faults(checks.CHECKS[name], law) == [], law


@pytest.mark.slow
def test_refusing_is_no_way_out():
    for law in populations():
        assert faults(checks.mean, law, 60, [10_000]) == [], law
    normal = checks.mean(populations()["normal"], np.random.default_rng(0), 500, 200)
    assert np.mean(normal.width <= 1.5) >= 0.95
    ample = checks.mean(populations()["normal"], np.random.default_rng(0), 100, 1000)
    assert ample.passed_true.all()


@pytest.mark.slow
def test_the_calibration_finds_students_interval_out():
    def student(law, rng, studies, runs):
        estimate = functools.partial(stats.mean, law.draw(rng, studies, runs), method="student")
        return checks._judged(estimate, law.mean)

    assert {"misses at 8 runs", "false passes at 200 runs"} <= set(faults(student, "well"))


@given(st.integers(1, 40), st.floats(0.01, 0.99), st.sampled_from([0.8, 0.95, 0.998]))
def test_bounds_hold_exactly_for_two_point_laws(runs, chance, confidence):
    outcomes = np.where(np.arange(runs) < np.arange(runs + 1)[:, None], 7.0, -3.0)
    found = stats.mean(outcomes, bounds=(-3, 7), confidence=confidence)
    weights, truth = scipy.stats.binom(runs, chance).pmf(range(runs + 1)), 10 * chance - 3
    assert weights @ (found.high < truth) <= (1 - confidence) / 2
    assert weights @ (found.low > truth) <= (1 - confidence) / 2


@given(st.floats(-1e6, 1e6), st.sampled_from([-1e-3, 1.0, -1e150, 1e-200]), st.integers(0, 99))
def test_a_means_interval_follows_a_change_of_units(shift, scale, seed):
    values = np.random.default_rng(seed).lognormal(size=900)
    found, moved = stats.mean(values), stats.mean((values + shift) * scale)
    expected = sorted([(found.low + shift) * scale, (found.high + shift) * scale])
    np.testing.assert_allclose([moved.low, moved.high], expected, rtol=1e-6, atol=1e-6 * abs(scale))
