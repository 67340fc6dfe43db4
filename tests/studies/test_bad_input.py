"""Each mistake gets an error that names its cause, before anything is compiled."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import adasto
from adasto import Problem, Record, landscapes, noise
from tests.cases import bowl, linear_escape, noisy_bowl


def run(problem=None, optimizer=None, **options):
    options = {"steps": 10, "runs": 2} | options
    return adasto.simulate(problem or noisy_bowl(), optimizer or optax.sgd(0.1), **options)


def with_data(data, batch_size=2, **options):
    return run(Problem.from_data(lambda x, batch: x**2, 1.0, data, batch_size, **options))


def sweep_over(rates):
    grid = {"rate": rates}
    return adasto.sweep(lambda rate: (noisy_bowl(), optax.sgd(rate)), grid, steps=10, runs=2)


CASES = [
    (ValueError, r"scalar.*shape \(2,\)", lambda: run(Problem(lambda x: x**2, [1, 2]))),
    (TypeError, "scalar, not a tuple", lambda: run(Problem(lambda x: (x, x), 1.0))),
    (TypeError, "floating-point", lambda: run(Problem(lambda x: x > 0, 1.0))),
    (TypeError, "loss must be a function", lambda: Problem(3, 1.0)),
    (ValueError, r"init\['a'\] holds NaN", lambda: Problem(bowl, {"a": [1, np.nan]})),
    (ValueError, "init holds no numbers", lambda: Problem(bowl, {})),
    (TypeError, "rectangular", lambda: Problem(bowl, [[1, 2], [3]])),
    (TypeError, "complex", lambda: run(Problem(bowl, 1j))),
    (TypeError, "one argument, a key", lambda: Problem(bowl, lambda: 1.0)),
    (TypeError, "noise must be a law", lambda: Problem(bowl, 1.0, 0.1)),
    (ValueError, r"data\[0\] has 3, data\[1\] has 4", lambda: with_data((np.ones(3), np.ones(4)))),
    (ValueError, r"NaN.*index \[1\]", lambda: with_data({"y": pd.Series([1, None])})),
    (ValueError, "masked values", lambda: with_data(np.ma.masked_equal([1, -999], -999))),
    (TypeError, "equinox.partition", lambda: Problem(bowl, {"w": 1.0, "activation": jnp.tanh})),
    (TypeError, "'rng' that nothing fills", lambda: run(Problem(lambda x, rng: x, 1.0))),
    (
        ValueError,
        "both be named",
        lambda: run(record=Record({"p": lambda s: {"a.b": 1, "a": {"b": 2}}})),
    ),
    (ValueError, "no rows", lambda: with_data(np.ones((0, 2)))),
    (TypeError, "numbers", lambda: with_data(pd.DataFrame({"a": [1], "b": ["x"]}))),
    (ValueError, "too large for float32", lambda: with_data([1e300])),
    (ValueError, "too large for int32", lambda: with_data([2**40])),
    (ValueError, "batch_size must be at least 1", lambda: with_data([1.0], 0)),
    (ValueError, "reshuffle needs", lambda: with_data([1.0], 2, reshuffle=True)),
    (ValueError, "sigma must not be negative", lambda: noise.gaussian(-1)),
    (ValueError, r"sigma has shape \(3,\)", lambda: run(noisy_bowl(2, [1, 2, 3]))),
    (ValueError, "semi-definite", lambda: noise.gaussian(covariance=[[1, 2], [2, 1]])),
    (
        ValueError,
        "2 parameters",
        lambda: run(landscapes.well(noise=noise.gaussian(covariance=[[1]]))),
    ),
    (ValueError, "df must be positive", lambda: noise.student_t(df=0)),
    (
        ValueError,
        "noise has shape",
        lambda: run(landscapes.well(noise=noise.custom(lambda k, x: 1.0))),
    ),
    (ValueError, "length dim=2", lambda: run(landscapes.well(init=[1, 2, 3]))),
    (ValueError, "runs must be at least 1", lambda: run(runs=0)),
    (ValueError, "steps must be a whole number", lambda: run(steps=1.5)),
    (ValueError, "steps must be at most", lambda: run(steps=1e12)),
    (TypeError, "runs must be a number", lambda: run(runs="10")),
    (ValueError, "seed must be at least 0", lambda: run(seed=-1)),
    (TypeError, "Call it first", lambda: run(optimizer=optax.adam)),
    (TypeError, "must be an adasto.Problem", lambda: run(bowl)),
    (ValueError, "one boolean", lambda: run(stop=lambda state: state.params > 1)),
    (TypeError, "must return a boolean", lambda: run(stop=lambda state: state.loss)),
    (TypeError, "Use &", lambda: run(stop=lambda state: state.loss > 1 and state.step > 2)),
    (ValueError, "at most 10, not 11", lambda: run(record=Record(at=[1, 11]))),
    (ValueError, "whole number", lambda: run(record=Record(at=[1, 2.5, 3]))),
    (ValueError, "cannot name a metric", lambda: Record({"step": lambda state: state.step})),
    (ValueError, "without '/'", lambda: Record({"train/loss": lambda state: state.loss})),
    (TypeError, "returned nothing", lambda: run(record=Record({"x": lambda state: None}))),
    (TypeError, "adasto.Record", lambda: run(record={"x": jnp.sum})),
    (ValueError, "no 'abacus' device", lambda: run(execution=adasto.Execution(devices="abacus"))),
    (MemoryError, r"needs [\d,.]+ GB(.|\n)*lower runs", lambda: run(noisy_bowl(10_000), runs=1e9)),
    (MemoryError, "record less", lambda: run(record=Record(at=range(10**5)), steps=1e5, runs=1e8)),
    (ValueError, "at most 100,000,001 steps", lambda: run(record=Record(at=range(10**30)))),
    (ValueError, "more than 10,000,000 cells", lambda: sweep_over(range(10**30))),
    (ValueError, "which is the limit", lambda: sweep_over(itertools.repeat(0.1))),
    (ValueError, "compiled 10,001 times", lambda: sweep_over(range(10_001))),
    (
        MemoryError,
        "lower replicas",
        lambda: adasto.tail_probability(
            **linear_escape(), steps=1e6, runs=1e5, replicas=10_000, at=range(10**6)
        ),
    ),
]


@pytest.mark.parametrize(("error", "message", "call"), CASES, ids=[case[1] for case in CASES])
def test_the_error_names_the_cause(error, message, call, compilations):
    with pytest.raises(error, match=message):
        call()
    assert not compilations


def test_a_batch_schedule_that_leaves_the_limits():
    with pytest.raises(ValueError, match="NaN or above 268,435,456 at step 8"):
        with_data([1.0], adasto.power_law(1, -9.5))
