"""Every kind of interval against a known truth, and what becomes of runs that failed."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto import Problem, Record, Status, noise, stats
from tests.cases import assert_coverage, bowl, flat, linear_escape, linear_survival, noisy_bowl


def regroup(result, studies):
    """One large result as a grid of independent smaller ones."""

    def cut(array):
        return array.reshape(studies, -1, *array.shape[1:])

    return dataclasses.replace(
        result,
        **{name: cut(getattr(result, name)) for name in ("status", "ended_at", "stuck")},
        metrics={name: cut(values) for name, values in result.metrics.items()},
        trees={"params": cut(result.params)},
        samples=np.tile(result.samples, (studies, 1)),
        run_indices=np.arange(len(result.status) // studies),
        grid={"study": np.arange(studies)},
    )


@given(st.integers(1, 10**6), st.floats(0, 1), st.floats(0.5, 0.9999))
def test_probability_equals_scipy(runs, share, confidence):
    hits = round(share * runs)
    found = stats.probability(np.arange(runs) < hits, confidence)
    expected = scipy.stats.binomtest(hits, runs).proportion_ci(confidence)
    assert (found.low, found.high) == pytest.approx(expected, rel=1e-6, abs=1e-11)
    assert found.low <= found.value == hits / runs <= found.high
    assert found.low < found.high


def test_probability_covers_exactly():
    found = stats.probability(np.arange(30) < np.arange(31)[:, None])
    for p in np.linspace(0.001, 0.999, 200):
        assert (
            scipy.stats.binom(30, p).pmf(range(31)) @ ((found.low <= p) & (p <= found.high)) >= 0.95
        )


@pytest.mark.parametrize("values", [[], [0.5], ["yes"], True])
def test_probability_refuses_what_is_not_an_event(values):
    with pytest.raises((TypeError, ValueError)):
        stats.probability(values)


def test_means_and_quantiles_cover():
    values = np.random.default_rng(0).exponential(size=(3000, 800))
    assert_coverage(stats.mean(values), 1, most=0.98)
    assert_coverage(stats.mean(values, confidence=0.5), 1, 0.5, most=0.62)
    assert_coverage(stats.mean(values, method="student"), 1, most=0.95)
    for q in (0.1, 0.5, 0.9):
        assert_coverage(stats.quantile(values, q=q), -np.log(1 - q), most=0.97)
    assert stats.mean(np.zeros(20, bool)).high > 0.15
    few = stats.quantile([3.0, 1, 2])
    assert (few.value, few.low, few.high) == (2, -np.inf, np.inf)


def test_survival_and_escape_times_cover():
    result = adasto.simulate(**linear_escape(), steps=12, runs=200_000, record=None)
    studies, truth = regroup(result, 1000), linear_survival(12)
    for step in (1, 5, 12):
        assert_coverage(stats.survival(studies, step), truth[step], most=0.975)
    assert_coverage(stats.stopped(studies), 1 - truth[12], most=0.975)
    assert_coverage(stats.escape_time(studies), np.argmax(truth <= 0.5))
    assert stats.escape_time(result).value == np.argmax(truth <= 0.5)
    times = scipy.stats.CensoredData.right_censored(
        result.ended_at, result.status != Status.STOPPED
    )
    curve = stats.survival(result)
    np.testing.assert_allclose(
        curve.value, scipy.stats.ecdf(times).sf.evaluate(curve.coords["step"])
    )


def test_an_unreached_median_is_reported_as_unreached():
    result = adasto.simulate(
        noisy_bowl(), optax.sgd(0.1), steps=5, runs=50, stop=lambda s: s.loss > 99
    )
    median = stats.escape_time(result)
    assert (median.value, median.low, median.high) == (np.inf, 6, np.inf)
    assert "unreached" in str(median)
    assert json.loads(json.dumps(median.to_dict(), allow_nan=False))["value"] is None
    assert stats.survival(result, 5).low < 1


def test_destinations_cover():
    """One step of a unit random walk."""
    walk = adasto.simulate(
        Problem(flat, 0.0, noise.gaussian()), optax.sgd(1), steps=1, runs=100_000
    )
    found = stats.destinations(regroup(walk, 500), {"left": -1.0, "right": 0.5}, radius=1)
    cdf = scipy.stats.norm.cdf
    truth = {
        "left": cdf(-0.25) - cdf(-2),
        "right": cdf(1.5) - cdf(-0.25),
        "elsewhere": cdf(-2) + cdf(-1.5),
    }
    for name, chance in truth.items():
        assert_coverage(found.sel(destination=name), chance, most=0.975)


def test_symmetric_critical_points_are_recognised():
    for problem, name in (
        (adasto.landscapes.ripple(6), "minima"),
        (adasto.datasets.low_rank(), "minimum {1, 2}"),
    ):
        result = adasto.simulate(
            problem, optax.sgd(adasto.power_law(0.03, 0.8, offset=200)), steps=20_000, runs=16
        )
        assert set(stats.reached(result, problem, radius=0.5)) == {name}


def test_staying_covers_and_watches_every_step():
    """With step 1 on the bowl, each iterate is a fresh normal."""
    record = Record(
        {"out": adasto.last_step(lambda s: jnp.abs(s.params[0]) > 2.5)}, at=[1, 10, 25, 30]
    )
    result = adasto.simulate(noisy_bowl(1), optax.sgd(1), steps=30, runs=100_000, record=record)
    found, inside = stats.staying(regroup(result, 500), "out"), 1 - 2 * scipy.stats.norm.sf(2.5)
    for step in (1, 10, 25):
        assert_coverage(found.sel(step=step), inside ** (31 - step), most=0.975)


@pytest.mark.slow
def test_rates_cover():
    """With step 1/n on the bowl, an iterate is the mean of its noise, of variance 1/n."""
    result = adasto.simulate(
        noisy_bowl(1), optax.sgd(adasto.power_law(1, 1)), steps=100, runs=300_000
    )
    assert_coverage(stats.rate(regroup(result, 300)), -1, most=0.98)
    whole = stats.rate(result, "loss", between=(3, 100))
    assert whole.low < -1 < whole.high < whole.low + 0.02


def test_a_rate_per_sample():
    """With step 1, an iterate is the last batch's mean: n samples of a total near n²/2."""
    problem = Problem.from_data(
        lambda x, b: jnp.mean((x - b) ** 2) / 2, 0.0, [-1, 1], lambda n: n + 1
    )
    result = adasto.simulate(problem, optax.sgd(1), steps=300, runs=4000)
    assert stats.rate(result).value == pytest.approx(-1, abs=0.03)
    assert stats.rate(result, per="sample").value == pytest.approx(-0.5, abs=0.015)


def test_paired_comparisons_cover_and_gain_from_the_pairing():
    problem = Problem(bowl, 0.0, noise.gaussian())
    a, b = (
        regroup(adasto.simulate(problem, optax.sgd(x), steps=1, runs=400_000), 500)
        for x in (1, 1.1)
    )
    found = stats.compare(a, b)
    assert_coverage(found.difference, (1 - 1.21) / 2, most=0.99)
    assert (found.first_lower.value == 1).all()
    alone = stats.mean(a, step=1)
    assert np.all(found.difference.high - found.difference.low < (alone.high - alone.low) / 3)
    with pytest.raises(ValueError, match="same seed"):
        stats.compare(a, dataclasses.replace(b, seed=1))


def test_failed_runs_are_counted_and_shown():
    size = {"steps": 20, "runs": 200, "record": Record(at=[1, 5, 20])}
    problem = Problem(lambda x: x**2 + 0 * jnp.sqrt(1 - x), 0.0, noise.gaussian())
    result = adasto.simulate(problem, optax.sgd(0.4), **size)
    failed = np.sum(result.status == Status.DIVERGED)
    assert 10 < failed < 100
    safe = adasto.simulate(problem, optax.sgd(0.01), **size)
    paired = stats.compare(result, safe)
    for found in (
        stats.mean(result, step=20),
        stats.quantile(result, q=0.95, step=20),
        stats.rate(result),
        paired.difference,
    ):
        assert not np.isfinite(found.value)
        assert found.high == np.inf
        assert f"{failed} diverged" in str(found)
    assert stats.mean(result).diverged.tolist() == [
        np.sum(np.isposinf(x)) for x in result.metrics["loss"].T
    ]
    assert paired.second_lower.value >= failed / 200
    assert stats.destinations(result, {"zero": 0}).sel(destination="diverged").value == failed / 200


def test_unknown_runs_are_neither_escaped_nor_trapped():
    result = adasto.simulate(**linear_escape(), steps=10, runs=100, record=None)
    status = np.repeat(
        [Status.STOPPED, Status.COMPLETED, Status.DIVERGED, Status.UNRESOLVED], [40, 20, 10, 30]
    )
    result = dataclasses.replace(result, status=status, ended_at=np.where(status % 3, 4, 10))
    escaped, trapped = stats.stopped(result), stats.survival(result, 10)
    for found, least, most in ((escaped, 40, 80), (trapped, 20, 60)):
        assert found.low == stats.probability(np.arange(100) < least).low
        assert found.high == stats.probability(np.arange(100) < most).high
        assert "10 diverged, 30 unresolved" in str(found)
    median = stats.escape_time(result)
    assert (median.low, median.high) == (4, np.inf)


@pytest.mark.slow
def test_running_until_an_interval_is_narrow_covers():
    options = {"steps": 10, "record": None, "width": 0.04, "max_runs": 8192, "confidence": 0.8}
    found = [
        adasto.simulate_until(**linear_escape(), statistic=stats.stopped, **options, seed=k)
        for k in range(150)
    ]
    assert all(each.reached and each.estimate.high - each.estimate.low <= 0.04 for each in found)
    assert_coverage([each.estimate for each in found], 1 - linear_survival(10)[10], 0.8)
    plain = adasto.simulate(**linear_escape(), steps=10, runs=found[0].estimate.runs, record=None)
    np.testing.assert_array_equal(found[0].result.ended_at, plain.ended_at)
    assert found[0].estimate.low == stats.stopped(plain, confidence=0.95).low  # four possible looks
    assert not adasto.simulate_until(
        **linear_escape(), statistic=stats.stopped, **options | {"width": 1e-3}
    ).reached
