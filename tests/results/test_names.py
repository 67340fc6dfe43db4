"""Names and labels round-trip, or are refused before the study runs."""

import re

import netCDF4
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto import Problem, Record, simulate, sweep
from adasto.results.labels import label, locate
from tests.cases import (
    assert_same_result,
    bowl,
)


def study(axis="rate", values=(0.1, 0.2), init=(1.0, 2.0), **metrics):
    def build(**cell):
        return Problem(bowl, np.array(init)), optax.sgd(0.1)

    record = Record({"v": lambda state: state.params} | metrics, at=[1])
    return sweep(build, {axis: list(values)}, steps=1, runs=2, record=record)


@pytest.mark.parametrize(
    "name", ["method", "tolerance", "drop", "low", "value", "self", "leaf0", "v_dim0"]
)
def test_an_axis_that_would_misbehave(name, compilations):
    with pytest.raises(ValueError, match=name):
        study(name)
    assert not compilations


@pytest.mark.parametrize(
    "name", ["v_dim0", "leaf1_dim0", "-loss", " x", "x ", "é" * 150, "e\u0301", "_nc4_non_coord_x"]
)
def test_a_metric_that_would_be_lost(name):
    with pytest.raises(ValueError, match=re.escape(name[:30])):
        study(**{name: lambda state: state.loss})


def test_the_names_that_are_allowed_reach_the_netcdf_library(tmp_path):
    names = ["1st", "_x", "é" * 120, "a b", "loss (train) [%]", "∇", "x_dim0", "leaf", "a.b", "A.B"]
    result = study("η $", **dict.fromkeys(names, lambda state: state.params))
    result.save(tmp_path / "study.nc")
    assert_same_result(adasto.load(tmp_path / "study.nc", like=result), result)
    with netCDF4.Dataset(tmp_path / "study.nc") as file:
        assert all((file[name][:] == result.metrics[name]).all() for name in names)


def test_two_leaves_whose_paths_print_alike(tmp_path):
    init = {"a.b": 1.0, "a": {"b": 2.0}}
    result = simulate(Problem(bowl, init), optax.adam(0.1), steps=1, runs=2, record=None)
    result.save(tmp_path / "study.nc")
    assert_same_result(adasto.load(tmp_path / "study.nc", like=result), result)


def test_a_cell_is_found_by_its_value_or_its_label_and_by_nothing_else():
    result = study("b2", [0.99, 0.999999, 0.9999998, 0.9999999, 10**-2.5, 0.1 + 0.2])
    for wrong in (0.99999, 1, 0.990001, 0.003162):
        with pytest.raises(ValueError, match="no single b2"):
            result.cell(b2=wrong)
    labels = re.findall(r"b2=(\S+):", str(result))
    assert labels == ["0.99", "0.999999", "0.9999998", "0.9999999", "0.00316228", "0.3"]
    for place, text in enumerate(labels):
        assert locate(result.grid, {"b2": float(text)})[0] == (place,)
    assert locate(result.grid, {"b2": np.float32(0.99)})[0] == (0,)


@given(st.sets(st.floats(-1e6, 1e6) | st.floats(0.999999, 1.000001), min_size=1, max_size=6))
def test_labels_that_differ_print_differently(values):
    axis = np.array(sorted(values))
    labels = [float(label(axis, place)) for place in range(len(axis))]
    assert [locate({"x": axis}, {"x": x})[0][0] for x in labels] == list(range(len(axis)))
