"""A diverged or stopped run never flatters a statistic, a comparison, an assertion or a plot."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import adasto
from adasto import Problem, Record, Status, simulate, stats, testing
from tests.cases import noisy_bowl

QUARTIC = Problem(lambda x: x**4 / 4, lambda key: 3 * jax.random.normal(key))
METRICS = Record().metrics | {"near": lambda state: 1.0 * (abs(state.params) < 0.1)}


@functools.cache
def rates():
    grid, record = {"rate": [0.01, 0.1, 0.5]}, Record(METRICS, at=[20, 50, 100, 200])
    return adasto.sweep(
        lambda rate: (QUARTIC, optax.sgd(rate)), grid, steps=200, runs=1000, record=record
    )


def test_no_recipe_picks_the_rate_that_diverges():
    result = rates()
    assert 0.45 < np.mean(result.status[2] == Status.DIVERGED) < 0.55
    for estimate in (stats.mean(result, step=200), stats.quantile(result, q=0.9, step=200)):
        assert estimate.data["value"].idxmin() == 0.01
    assert stats.mean(result, step=200).data["value"].idxmax() == 0.01
    assert result.data["loss"].sel(step=200).mean("run").idxmin() == 0.01
    assert stats.best(result).candidates == [{"rate": 0.01}]
    assert "rate=0.5: loss inf" in repr(result) or "inf]" in repr(result)
    alone = stats.mean(result, step=200, survivors=True)
    assert alone.data["value"].idxmin() == 0.5
    assert f"survivors alone give {alone.value[2]:.4g}" in str(stats.mean(result, step=200))
    assert np.isnan(stats.rate(result).value[2])
    assert stats.interquartile_mean(result, step=200).value[2] == np.inf
    assert np.isnan(stats.covariance(result).value[2]).all()
    assert np.isnan(stats.tail_index(result, step=200).value[2])


def test_comparisons_count_it_as_a_loss():
    wild, calm = rates().cell(rate=0.5), rates().cell(rate=0.01)
    found = stats.compare(wild, calm)
    assert np.isnan(found.difference.value)
    assert found.difference.high == np.inf
    assert found.second_lower.value >= np.mean(wild.status == Status.DIVERGED)
    assert stats.compare_all({"wild": wild, "calm": calm}).better == [("calm", "wild")]
    with pytest.raises(AssertionError, match="diverged"):
        testing.assert_lower(wild, calm)


def test_probabilities_made_from_the_data(tmp_path):
    wild = rates().cell(rate=0.5)
    share = np.mean(wild.status == Status.DIVERGED)
    # Release 0.2 stored NaN for these runs.
    nan = {name: np.where(np.isinf(x), np.nan, x) for name, x in wild.metrics.items()}
    dataclasses.replace(wild, metrics=nan).save(tmp_path / "old.nc")
    for result in (wild, adasto.load(tmp_path / "old.nc")):
        last = result.data.sel(step=200)
        assert stats.probability(last["loss"] > 1).value == share
        assert stats.probability(last["status"] == Status.DIVERGED).value == share
        unknown = stats.probability(last["near"] > 0.5)
        assert np.isnan(unknown.value)
        assert unknown.high - unknown.low > share
        assert stats.probability(last["near"] > 0.5, worst="low").high < 1.1 - share
        with pytest.raises(AssertionError):
            testing.assert_probability(last["loss"] > 1, at_most=0.3)
    with pytest.raises(AssertionError):
        testing.assert_probability(
            np.nan_to_num(wild.params, posinf=0, neginf=0) == 99, at_most=0.3, result=wild
        )


def test_a_metric_of_unknown_direction_allows_both():
    wild = rates().cell(rate=0.5)
    for found in (stats.mean(wild, "near", step=200), stats.quantile(wild, "near", step=200)):
        assert np.isnan(found.value)
        assert (found.low, found.high) == (-np.inf, np.inf)
    within = stats.mean(wild, "near", step=200, bounds=(0, 1), worst="low")
    alive = wild.status != Status.DIVERGED
    assert within.value == np.mean(wild.metrics["near"][:, -1] * alive)
    assert stats.best(rates(), "near", maximize=True).cell == {"rate": 0.01}


@pytest.mark.slow
def test_diverging_after_the_last_checkpoint_fails_assertions():
    optimizer = optax.sgd(lambda count: jax.numpy.where(count < 100, 1 / (1 + count), 1e30))
    result = simulate(
        noisy_bowl(1), optimizer, steps=120, runs=1000, record=Record(at=[10, 30, 100])
    )
    assert (result.status == Status.DIVERGED).all()
    for check in (testing.assert_mean, testing.assert_rate):
        with pytest.raises(AssertionError, match="Every run diverged"):
            check(result, at_most=1)
    last = result.data["loss"].sel(step=100)
    calm = simulate(noisy_bowl(1), optax.sgd(0.5), steps=120, runs=1000, record=Record(at=[100]))
    for check in (
        lambda: testing.assert_mean(last, at_most=1),
        lambda: testing.assert_probability(last > 1, at_most=0.5),
        lambda: testing.assert_lower(result, calm, step=100),
    ):
        with pytest.raises(AssertionError, match="Every run diverged"):
            check()
    assert stats.compare_all({"late": result, "calm": calm}, step=100).better == [("calm", "late")]


def test_stopped_runs_are_used_only_by_name():
    size = {"steps": 50, "runs": 20, "stop": lambda state: state.loss > 0.1}
    result = simulate(noisy_bowl(), optax.sgd(0.2), **size)
    last = result.data["loss"].sel(step=50)
    for use in (
        functools.partial(stats.mean, result, step=50),
        functools.partial(stats.quantile, result),
        functools.partial(stats.mean, last),
        functools.partial(stats.mean, result.data["loss"].mean("step")),
        functools.partial(stats.probability, last > 1),
        functools.partial(stats.compare, result, result),
        functools.partial(stats.covariance, result),
    ):
        with pytest.raises(ValueError, match="frozen=True"):
            use()
        use(frozen=True)
    with pytest.raises(ValueError, match="frozen=True"):
        testing.assert_lower(result, result)
    assert stats.mean(result, step=1).value == pytest.approx(result.metrics["loss"][:, 0].mean())


def test_plots_mark_it():
    ax = adasto.plot.curves(stats.mean(rates(), step=200))
    (crosses,) = (each for each in ax.collections if each.get_gid() == "runs diverged")
    assert crosses.get_offsets()[:, 0].tolist() == [0.1, 0.5]
    assert ax.get_xlim()[1] > 0.5
    assert any(each.get_offsets()[0, 0] == 0.01 for each in ax.collections)


def test_running_until_gives_up_on_a_mean_that_is_lost():
    def mean(result, confidence):
        return stats.mean(result, step=50, confidence=confidence)

    found = adasto.simulate_until(QUARTIC, optax.sgd(0.5), mean, width=1, steps=50)
    assert (found.reached, found.estimate.runs) == (False, 1024)


def test_arithmetic_on_the_data_hides_no_divergence():
    wild, calm = (rates().cell(rate=x).data for x in (0.5, 0.01))
    rises = wild["loss"].diff("step").sel(step=200) > 0
    assert stats.probability(rises).diverged > 400
    with pytest.raises(AssertionError):
        testing.assert_probability(rises, at_most=0.1)
    with pytest.raises(ValueError, match="no longer says which"):
        stats.mean(wild["near"] - calm["near"])
    near = rates().cell(rate=0.5).metrics["near"]
    assert np.isnan(stats.mean(near).value[-1])
    assert stats.mean(near).diverged[-1] > 400
