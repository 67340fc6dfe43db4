"""Results in memory and on disk."""

import errno
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto.results import trees
from tests.cases import assert_same_result, bowl


class Layer(NamedTuple):
    weight: object
    bias: object


INIT = {"layers": [Layer(np.ones((2, 3)), 1.0)], "a/b": (jnp.ones(2, jnp.bfloat16), None)}
OPTIMIZER = optax.chain(optax.scale_by_adam(), optax.noisy_sgd(0.1, key=0))


@pytest.fixture(scope="module")
def result():
    metrics = {
        "loss": lambda state: state.loss,
        "größe $x$": lambda state: state.params["layers"][0],
        "low": lambda state: state.loss < 1,
    }
    return adasto.simulate(
        adasto.Problem(bowl, INIT, adasto.noise.gaussian()),
        OPTIMIZER,
        steps=20,
        runs=9,
        seed=2**62 + 1,
        record=adasto.Record(metrics, at=[0, 5, 20]),
        stop=lambda state: state.loss < 0.1,
    )


@pytest.fixture
def path(result, tmp_path):
    result.save(tmp_path / "study.nc")
    return tmp_path / "study.nc"


def test_summary_and_dataset(result):
    stopped = np.sum(result.status == adasto.Status.STOPPED)
    assert 0 < stopped < 9
    assert "9 runs, 20 steps" in str(result)
    assert f"stopped {stopped} (" in " ".join(str(result).split())
    assert result.data["loss"].dims == ("run", "step")
    assert result.data["größe $x$.weight"].shape == (9, 3, 2, 3)
    assert result.data["loss"].sel(run=4, step=5) == result.metrics["loss"][4, 1]


def test_a_saved_result_comes_back_whole(result, path):
    for like in (result, (INIT, OPTIMIZER.init(INIT))):
        loaded = adasto.load(path, like=like)
        assert_same_result(loaded, result)
        assert jax.tree.structure(loaded.opt_state) == jax.tree.structure(result.opt_state)
    assert loaded.params["a/b"][0].dtype == jnp.bfloat16
    assert (loaded.seed, loaded.versions["jax"]) == (2**62 + 1, jax.__version__)
    assert str(loaded) == str(result)
    xarray.testing.assert_identical(loaded.data, result.data)


def test_other_containers_come_back_as_dicts_and_survive_another_save(result, path):
    plain = adasto.load(path)
    np.testing.assert_array_equal(
        plain.params["layers"][0]["bias"], result.params["layers"][0].bias
    )
    assert plain.params["a/b"][1] is None
    plain.save(path)
    assert_same_result(adasto.load(path, like=result), result)
    with pytest.raises(ValueError, match="like has the structure of neither"):
        adasto.load(path, like={"other": 1})


@given(
    st.recursive(
        st.integers() | st.none(),
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.text(), inner)
            | st.dictionaries(st.integers(), inner)
            | st.dictionaries(st.tuples(st.text(), st.integers()), inner)
        ),
        max_leaves=8,
    )
)
def test_outlines_rebuild_plain_containers(tree):
    assert trees.rebuild(trees.outline(tree), jax.tree.leaves(tree)) == tree


def test_xarray_opens_the_file_alone(result, path):
    dataset = xarray.load_dataset(path)
    np.testing.assert_array_equal(dataset["loss"], result.metrics["loss"])
    assert dataset.attrs["adasto_format"] == 1


def flip_a_metric(path, result):
    content = path.read_bytes()
    at = content.index(result.metrics["loss"][0].tobytes())
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, _: path.write_bytes(path.read_bytes()[:-500]), "cut off"),
        (lambda path, _: path.write_bytes(b""), "cut off"),
        (lambda path, _: path.write_text("a,b\n1,2\n" * 9), "not a netCDF file"),
        (flip_a_metric, "damaged"),
        (lambda path, _: xarray.Dataset({"x": 1}).to_netcdf(path), "not an adasto result"),
        (lambda path, _: xarray.Dataset(attrs={"adasto_format": 2}).to_netcdf(path), "format 2"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(result, path, spoil, message):
    spoil(path, result)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        adasto.load(path)
    assert path.read_bytes() == before


def test_a_failed_save_keeps_the_old_file(result, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="unchanged: No space left"):
        result.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    with pytest.raises(FileNotFoundError, match="does not exist"):
        result.save(path.parent / "missing" / "study.nc")


def test_saving_again_keeps_a_file_private(result, path):
    path.chmod(0o600)
    result.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
