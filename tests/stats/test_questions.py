"""Inputs as users bring them, and the statistics that ask several things at once."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import adasto
from adasto import Problem, Record, landscapes, noise, simulate, stats, testing
from tests.cases import bowl, linear_escape, noisy_bowl

RNG = functools.partial(np.random.default_rng, 0)


@functools.cache
def walk():
    """One step of a random walk with covariance [[1, 0.5], [0.5, 2]]."""
    law = noise.gaussian(covariance=np.array([[1, 0.5], [0.5, 2]]))
    problem = Problem(lambda x: 0 * x.sum(), np.zeros(2), law)
    return simulate(
        problem, optax.sgd(1.0), steps=1, runs=4000, record=Record({"x": lambda s: s.params})
    )


def test_a_results_arrays_are_averaged_over_runs():
    params = walk().params
    for array in (params, params.T, pickle.loads(pickle.dumps(params)), walk().metrics["x"][:, 0]):
        found = stats.mean(array)
        assert found.runs == 4000
        np.testing.assert_allclose(found.value, np.asarray(params).mean(axis=0), atol=1e-6)
    assert stats.probability(params**2 > 1).value.shape == (2,)
    assert stats.mean({"w": params})["w"].runs == stats.mean([params, params])[1].runs == 4000
    assert stats.mean(params[:, 0].reshape(40, 100)).runs == 100
    assert stats.mean(params[:500, :1]).runs == 500
    assert stats.mean(params[params[:, 0] > 0]).value.shape == (2,)
    with pytest.raises(ValueError, match="axis="):
        stats.mean(params[:500].T)
    with pytest.raises(ValueError, match="single run"):
        stats.mean(walk().data["x"].isel(run=0))
    assert type(params.sum()) is np.float32
    assert repr(params[:2]).startswith("array(")


def test_masked_values_are_refused():
    with pytest.raises(ValueError, match="masked"):
        stats.mean(np.ma.masked_greater([1, 2, 3, 1000], 9))
    assert stats.mean(np.ma.array([1, 2, 3])).value == 2


def test_a_refusal_says_what_would_do():
    assert "72 would do" in stats.mean(RNG().normal(size=30)).note
    skewed = stats.mean(RNG().exponential(size=300))
    assert -np.inf < skewed.low < skewed.high == np.inf
    assert "800 would do" in skewed.note
    carried = np.append(RNG().normal(size=10_000), [1e5, 2e5])
    assert stats.mean(carried).high == np.inf
    with pytest.raises(AssertionError, match=r"few runs carry.* 0\.99 quantile"):
        testing.assert_mean(carried, at_most=1e9)
    testing.assert_mean([0.1] * 40, bounds=(0, 1), at_most=0.5)
    with pytest.raises(ValueError, match="outside bounds"):
        stats.mean([2.0], bounds=(0, 1))


def test_against_scipy():
    values = RNG().lognormal(size=1000)
    found = stats.quantile(values, q=[0.5, 0.99])
    for q in (0.5, 0.99):
        expected = scipy.stats.quantile_test(values, p=q).confidence_interval()
        assert (found.sel(q=q).low, found.sel(q=q).high) == expected
    student = stats.mean(values, method="student")
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (student.low, student.high) == pytest.approx(expected)
    assert stats.interquartile_mean(values).value == pytest.approx(np.sort(values)[250:750].mean())
    for law, index in ((scipy.stats.pareto(1.5), 1.5), (scipy.stats.t(3), 3)):
        found = stats.tail_index(law.rvs((300, 10_000), random_state=0))
        assert np.mean((found.low < index) & (index < found.high)) > 0.93
        assert np.median(found.high / found.low) < 1.9


def test_covariance():
    found = stats.covariance(walk())
    np.testing.assert_allclose(found.value, np.cov(walk().params.T), rtol=1e-5)
    truth = np.array([[1, 0.5], [0.5, 2]])
    assert np.all((found.low < truth) & (truth < found.high) & (found.high - found.low < 0.3))
    np.testing.assert_allclose(stats.covariance(walk().data["x"].sel(step=1)).value, found.value)


def test_tables():
    def build(rate):
        return noisy_bowl(), optax.sgd(rate)

    record = Record({"loss": lambda s: s.loss, "x": lambda s: s.params}, at=[1, 5, 9])
    result = adasto.sweep(build, {"rate": [0.1, 1e9]}, steps=9, runs=4, record=record)
    frame = result.to_pandas().set_index(["rate", "run", "step"])
    assert len(frame) == 24
    assert frame.loc[(0.1, 3, 5), "x[1]"] == result.metrics["x"][0, 3, 1, 1]
    assert frame.loc[(1e9, 0, 9), ["status", "loss"]].tolist() == ["DIVERGED", np.inf]
    found = stats.mean(result)
    assert found.to_pandas().query("rate == 0.1 and step == 5")["value"].item() == found.value[0, 1]
    assert len(found.sel(rate=0.1, step=5).to_pandas()) == 1


def test_best_uses_the_pairing_and_keeps_ties():
    def build(rate, idle):
        return Problem(bowl, 0.0, noise.gaussian()), optax.sgd(rate)

    result = adasto.sweep(build, {"rate": [1.01, 1.0, 2.0], "idle": [0.0, 1.0]}, steps=1, runs=1000)
    means = stats.mean(result, step=1).sel(idle=0)
    assert means.low[0] < means.high[1]
    assert stats.best(result).candidates == [{"rate": 1, "idle": 0}, {"rate": 1, "idle": 1}]
    ranking = stats.compare_all({str(x): result.cell(rate=x, idle=0) for x in (1.01, 1.0, 2.0)})
    assert set(ranking.better) == {("1.0", "1.01"), ("1.0", "2.0"), ("1.01", "2.0")}


def test_holm_finds_what_bonferroni_cannot():
    """The third difference has p = 0.03, and is tested alone once the clear ones are settled."""
    from experiments.calibration.laws import as_result

    normal = scipy.stats.norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    values = {"a": 0 * normal, "b": normal + 0.0217, "c": 9 - normal}
    ranking = stats.compare_all({k: as_result(x[:, None]) for k, x in values.items()})
    assert ("a", "b") in ranking.better
    assert ranking.differences.sel(pair="a − b").high > 0


@pytest.mark.slow
def test_compare_says_what_it_compares(tmp_path):
    data = RNG().normal(size=(50, 2))

    def study(batch=8, steps=10, data=data, centre=0.0, dtype=np.float32):
        problem = Problem.from_data(
            lambda w, x: jnp.mean((x @ w - centre) ** 2), np.ones(2, dtype), data, batch
        )
        return simulate(problem, optax.sgd(0.1), steps=steps, runs=5)

    usual = study()
    text = repr(stats.compare(study(batch=64, steps=100), usual))
    assert (
        "step 10: the first had drawn 640 samples and ran on to step 100; the second had drawn 80"
        in text
    )
    with jax.enable_x64(True):
        stats.compare(usual, study(dtype=np.float64))
    usual.save(tmp_path / "usual.nc")
    for other in (study(data=data[::-1] + 1), study(centre=1.0), study(data=data * [1, 2])):
        with pytest.raises(ValueError, match="different problems"):
            stats.compare(adasto.load(tmp_path / "usual.nc"), other)
        stats.compare(usual, other, unlike_problems=True)


def test_an_estimate_is_judged_at_the_error_rate_asked_for():
    result = simulate(**linear_escape(), steps=500, runs=400, record=None)
    escaped = stats.stopped(result)
    testing.assert_probability(escaped, at_least=0.98)
    with pytest.raises(AssertionError, match="error rate 1e-09"):
        testing.assert_probability(escaped, at_least=0.98, error_rate=1e-9)
    with pytest.raises(ValueError, match=r"has error rate 0\.025"):
        testing.assert_probability(stats.Estimate(0.5, 0.4, 0.6, 0.95, 100), at_least=0.1)


@pytest.mark.slow
def test_a_transient_and_a_floor_are_no_power_law():
    result = simulate(landscapes.quadratic(), optax.adam(0.001), steps=10_000, runs=1000)
    assert np.isnan(stats.rate(result).value)
    with pytest.raises(AssertionError, match="no power law"):
        testing.assert_rate(result, at_most=-0.5)


@pytest.mark.slow
def test_a_samplers_rate_is_found_or_said_to_be_hidden():
    def study(steps, size):
        problem = Problem.from_sampler(
            lambda w, x: jnp.mean((w * x[:, 0] - x[:, 1]) ** 2) / 2,
            0.0,
            lambda key: jax.random.normal(key, (2,)),
            evaluation_size=size,
        )
        optimizer = optax.sgd(lambda count: 1 / (count + 3))
        return simulate(
            problem,
            optimizer,
            steps=steps,
            runs=2000,
            record=Record(at=steps // np.array([10, 5, 2, 1])),
        )

    found = stats.rate(result := study(1000, 1024), confidence=0.999)
    assert found.low < -1 < found.high < found.low + 0.3
    assert "as estimated from 1,024 examples" in stats.quantile(result).name
    assert "hides it" in stats.rate(study(20_000, 16)).note


def test_destinations_allow_for_unresolved_runs():
    problem = Problem(lambda x: -((x - 100) ** 2) / 2, 100.0, noise.gaussian(1e-9))
    result = simulate(problem, optax.sgd(1e-3), steps=20, runs=100, record=None)
    found = stats.destinations(result, {"saddle": 100.0})
    assert (found.sel(destination="unresolved").value, found.sel(destination="saddle").high) == (
        1,
        1,
    )


@pytest.mark.slow
def test_the_default_radius_suits_the_problem():
    problem = adasto.datasets.low_rank()
    result = simulate(problem, optax.adam(0.01), steps=3000, runs=100, record=None)
    assert stats.destinations(result, problem).sel(destination="minimum {1, 2}").value > 0.9


def test_assertions_wait_for_one_bad_seed_in_a_hundred():
    with pytest.raises(AssertionError, match="800 would do"):
        testing.assert_mean(RNG().normal(size=300), at_most=9)
    testing.assert_mean(RNG().normal(size=700), at_most=0.3)


def test_events_recorded_as_numbers_get_an_exact_interval():
    events = np.arange(2000) < 8
    assert stats.mean(1.0 * events).high == stats.probability(events).high
    assert stats.mean(np.zeros(1000)).high > 0.003
    assert stats.mean(np.float32([1.1, 0.3]), bounds=(0, 1.1)).high <= 1.1


def test_a_tail_index_allows_for_an_added_constant():
    values = scipy.stats.t(3).rvs((100, 10_000), random_state=0)
    for shift in (3, 1000):
        found = stats.tail_index(values + shift)
        assert np.mean((found.low < 3) & (found.high > 3)) > 0.8
    assert np.median(found.value) == pytest.approx(3, abs=0.3)


def test_a_short_window_or_a_slow_exponential_is_no_power_law():
    result = simulate(landscapes.quadratic(noise=None), optax.sgd(0.0002), steps=1000, runs=2)
    for between in (None, (500, None)):
        assert "no power law" in stats.rate(result, between=between).note


def test_the_order_of_operands_tells_problems_apart():
    losses = (lambda x: jnp.sum(1 - x**2)), (lambda x: jnp.sum(x**2 - 1))
    results = [simulate(Problem(f, np.ones(2)), optax.sgd(0.1), steps=1, runs=2) for f in losses]
    with pytest.raises(ValueError, match="different problems"):
        stats.compare(*results)
