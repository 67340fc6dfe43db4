"""Models and tables as users bring them: exact, or refused by name."""

import collections
import concurrent.futures
import multiprocessing
import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import adasto
from adasto import Problem, Record, landscapes, noise, power_law, simulate
from adasto.engine.tracing.fingerprint import whole_digest
from adasto.studies.grid import one_cell
from tests.cases import (
    bowl,
    one_step,
)


class Model(eqx.Module):
    w: jax.Array
    other: object


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (Model(jnp.ones(2), 2.0), r"init\.other is the plain number 2\.0"),
        (Model(jnp.ones(2), {"sizes": [3, 4]}), r"init\.other\['sizes'\]\[0\] is the plain number"),
        (Model(jnp.ones(2), jnp.arange(2)), r"init\.other holds integers"),
        ({"w": 1.0, "mask": np.array([True, False])}, r"init\['mask'\] holds booleans"),
        ({"w": 1.0, "train": True}, r"init\['train'\] holds booleans"),
        (lambda key: Model(jnp.ones(2), 2.0), r"init\(key\)\.other is the plain number"),
    ],
)
def test_what_is_not_a_weight_is_not_trained(init, message):
    with pytest.raises(TypeError, match=message):
        one_step(Problem(bowl, init))


def test_plain_numbers_in_plain_containers_are_weights():
    pair = collections.namedtuple("Pair", "a b")
    init = {"pair": pair(1, [2.0, 3]), "model": Model(jnp.ones(()), None), "more": (np.arange(2),)}
    result = simulate(Problem(bowl, init), optax.sgd(0.5), steps=1, runs=1, record=None)
    assert np.hstack(jax.tree.map(np.ravel, jax.tree.leaves(result.params))).tolist() == [
        0.5,
        0,
        0.5,
        0.5,
        1,
        1.5,
    ]


def seen(data):
    """The data as the loss gets it."""
    batches = []
    Problem.from_data(lambda x, batch: (batches.append(batch), x)[1], 0.0, data).objective(0.0)
    return batches[-1]


def test_integer_columns_stay_integers_and_exact():
    ids = pd.DataFrame({"user": [2**24 + 1, 0], "item": [3, 4]})
    for frame in (ids, ids.convert_dtypes(), ids.astype(object), ids.astype("category")):
        assert (seen(frame).dtype, seen(frame).tolist()) == (np.int32, [[2**24 + 1, 3], [0, 4]])
    mixed = ids.assign(rating=0.5)
    with pytest.raises(
        ValueError, match="column 'user' of data holds whole numbers up to 16,777,217"
    ):
        seen(mixed)
    with jax.enable_x64(True):
        assert seen(mixed)[0, 0] == 2**24 + 1
    assert seen(mixed.drop(columns="user")).tolist() == [[3, 0.5], [4, 0.5]]


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (["02139", "10001"], TypeError, "column 'zip' of data must hold numbers"),
        (
            pd.Series(["02139", 7], dtype=object),
            TypeError,
            "column 'zip' of data must hold numbers",
        ),
        (pd.Categorical(["1", "2"]), TypeError, "column 'zip' of data must hold numbers"),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), TypeError, "column 'zip' of data must hold"),
        (pd.array([1, pd.NA], "Int64"), ValueError, r"column 'zip' of data holds NaN.*\[1\]"),
        (pd.array([True, pd.NA], "boolean"), ValueError, "column 'zip' of data holds NaN"),
    ],
)
def test_a_column_that_is_not_numbers_is_named(column, error, message):
    frame = pd.DataFrame({"x": [0.5, 1.5], "zip": column})
    for data in (frame, frame["zip"]):
        with pytest.raises(error, match=message):
            seen(data)
    with pytest.raises((TypeError, ValueError), match="data"):
        seen(frame.to_numpy())


def test_labels_in_another_order_are_not_paired_by_position():
    x = pd.Series([-1.0, 0.0, 1.0], index=list("abc"))
    y = (3 * x).iloc[::-1]
    for features in (x, x.to_frame()):
        with pytest.raises(ValueError, match=r"data\[0\] and data\[1\] have the same index labels"):
            seen((features, y))
    assert seen((x, y.loc[x.index]))[1].tolist() == [-3, 0, 3]


def pull(x, rows):
    return jnp.sum(x * rows.mean())


def laplace(key, params=0.0):
    return jax.random.laplace(key, jnp.shape(params))


def problems():
    yield from (getattr(landscapes, name)() for name in landscapes.__all__)
    yield from (
        getattr(adasto.datasets, name)() for name in adasto.datasets.__all__ if name != "load"
    )
    laws = (
        noise.uniform(),
        noise.rademacher(power_law(1, 0.5)),
        noise.student_t(),
        noise.custom(laplace),
    )
    yield from (Problem(bowl, [1, 2], law) for law in (None, *laws))
    yield Problem(bowl, [1, 2], noise.gaussian(covariance=[[2, 1], [1, 2]]))
    yield Problem.from_data(pull, 1.0, [1, 2, 3], 2, reshuffle=True)
    yield Problem.from_data(pull, 1.0, [1, 2, 3], power_law(1, -1))
    yield Problem.from_sampler(pull, 1.0, laplace)


def test_problems_and_records_pickle():
    record = Record(Record().metrics | {"last": adasto.last_step(operator.attrgetter("step"))})
    for problem in problems():
        grids = (
            one_cell(x, optax.sgd(0.1), 9, None, y)
            for x, y in [(problem, record), pickle.loads(pickle.dumps((problem, record)))]
        )
        assert len({whole_digest(grid.parts) for grid in grids}) == 1


@pytest.mark.slow
def test_a_problem_in_a_process_pool():
    problem = landscapes.well()
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(one_step, problem).result(), one_step(problem))
