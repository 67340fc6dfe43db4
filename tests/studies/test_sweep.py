"""Grids: a cell equals the solo run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adasto
from adasto import Problem, Record, Status, landscapes, noise, simulate, sweep
from adasto.studies import memory
from tests.cases import assert_same_result, bowl, noisy_bowl

SIZE = {"steps": 70, "runs": 9, "seed": 3}


def assert_cells_are_solo(build, result, **options):
    for index in np.ndindex(result.status.shape[:-1]):
        cell = {name: x[k].item() for (name, x), k in zip(result.grid.items(), index, strict=True)}
        found, solo = result.cell(**cell), simulate(*build(**cell), **SIZE, **options)
        for name in ("status", "ended_at", "samples"):
            np.testing.assert_array_equal(getattr(found, name), getattr(solo, name))
        close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5)  # noqa: E731
        jax.tree.map(close, (found.params, found.metrics), (solo.params, solo.metrics))


def test_float_axes_compile_once_and_equal_solo_runs(compilations):
    def build(rate, sigma):
        return Problem(bowl, [sigma, 1], noise.student_t(sigma, 3 + rate)), adasto.annealed(rate)

    result = sweep(build, {"rate": [0.01, 0.1, 1], "sigma": jnp.array([0.1, 2])}, **SIZE)
    assert len(compilations) <= 6  # the grid's own array, and one start and one advance
    compilations.clear()
    sweep(build, {"rate": [0.02, 0.2, 0.5], "sigma": [1.0, 3.0]}, **SIZE | {"steps": 9})
    assert not compilations
    assert result.data["loss"].dims == ("rate", "sigma", "run", "step")
    assert result.params.shape == (3, 2, 9, 2)
    assert_cells_are_solo(build, result)


@pytest.mark.slow
def test_static_axes_with_different_shapes_survive_saving(tmp_path):
    def build(name, rate, dim):
        return landscapes.well(dim), getattr(optax, name)(rate)

    result = sweep(build, {"name": ["sgd", "adam"], "rate": [0.1, 0.2], "dim": [1, 3]}, **SIZE)
    assert_cells_are_solo(build, result)
    with pytest.raises(ValueError, match=r"result\.cell"):
        _ = result.params
    assert result.cell(dim=3).params.shape == (2, 2, 9, 3)
    result.save(tmp_path / "grid.nc")
    loaded = adasto.load(tmp_path / "grid.nc", like=result)
    assert str(loaded) == str(result)
    assert_same_result(loaded.cell(name="adam", dim=1), result.cell(name="adam", dim=1))
    with pytest.raises(ValueError, match=r"no single rate=0\.3"):
        result.cell(rate=0.3)


@pytest.mark.slow
def test_stop_sees_the_cell_and_a_batch_may_be_swept():
    def build(size, level):
        return Problem.from_data(
            lambda x, b: (x - b.mean()) ** 2, 0.0, np.arange(5.0), size
        ), optax.sgd(0.05)

    result = sweep(
        build,
        {"size": [1.0, 9.0], "level": [1.5, 2.1]},
        **SIZE,
        stop=lambda s: s.params > s.cell["level"],
    )
    solo = simulate(*build(9, 2.1), **SIZE, stop=lambda state: state.params > 2.1)
    np.testing.assert_array_equal(result.cell(size=9, level=2.1).ended_at, solo.ended_at)
    assert result.samples[:, 0, -1].tolist() == [70, 630]


def test_diverging_cells_leave_the_others_alone():
    def build(rate):
        return noisy_bowl(), optax.sgd(rate)

    result = sweep(build, {"rate": [0.1, 4.0, 1.5]}, **SIZE)
    assert result.status[:, 0].tolist() == [Status.COMPLETED, Status.DIVERGED, Status.COMPLETED]
    assert_cells_are_solo(build, result)


@pytest.mark.slow
def test_a_large_grid_goes_in_pieces(monkeypatch):
    def build(rate):
        return noisy_bowl(), optax.sgd(rate)

    grid = {"rate": np.linspace(0.01, 1, 75)}
    whole = sweep(build, grid, **SIZE)
    monkeypatch.setattr(memory, "_PIECE_BYTES", 9 * 35 * 10)
    pieces = sweep(build, grid, **SIZE, keep_state=False)
    np.testing.assert_array_equal(pieces.metrics["loss"], whole.metrics["loss"])
    with pytest.raises(ValueError, match="keep_state=False"):
        _ = pieces.params

    monkeypatch.setattr(memory, "_PIECE_BYTES", 2**22)
    monkeypatch.setattr(memory, "available_bytes", lambda: 40e6)
    wide = {
        "build": lambda rate: (noisy_bowl(1000), optax.sgd(rate)),
        "grid": grid,
        "steps": 2,
        "runs": 100,
    }
    with pytest.raises(MemoryError, match="keep_state=False"):
        sweep(**wide)
    assert sweep(**wide, keep_state=False).status.shape == (75, 100)


def test_objects_by_label_and_floats_that_python_must_see():
    def build(kind, rate):
        return noisy_bowl(), kind({0.1: 0.1, 0.7: 0.5}[rate])

    result = sweep(build, {"kind": {"plain": optax.sgd}, "rate": [0.1, 0.7]}, **SIZE)
    assert_same_result(
        result.cell(kind="plain", rate=0.7), simulate(noisy_bowl(), optax.sgd(0.5), **SIZE)
    )


def test_float64_settings_and_float32_parameters():
    def build(rate, init):
        return Problem(lambda x: -x, init), optax.sgd(rate)

    with jax.enable_x64(True):
        grid = {"rate": [0.1 + 1e-12], "init": {"wide": 0.0, "narrow": np.float32(0)}}
        result = sweep(build, grid, steps=1, runs=1)
    assert result.cell(init="wide").params.item() == 0.1 + 1e-12
    assert result.cell(init="narrow").params.dtype == np.float32


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        ({}, TypeError, "at least one axis"),
        ({"x": []}, ValueError, "no values"),
        ({"x": [0.1, 0.1]}, ValueError, "twice"),
        ({"x": [0.1, "a"]}, TypeError, "only numbers"),
        ({"x": [0.1, 0.5, 1.5]}, ValueError, r"cell \{'x': 1.5\}: gamma \* q"),
        ({"x": [0.1], "loss": [0.1]}, ValueError, "both an axis and a metric"),
        ({"run": [1]}, ValueError, "cannot name an axis"),
        (dict.fromkeys("abcx", np.arange(100.0)), ValueError, "is the limit"),
    ],
)
def test_bad_grids(grid, error, message):
    with pytest.raises(error, match=message):
        sweep(lambda x, **_: (noisy_bowl(), adasto.adaptive(x, 1, 1)), grid, **SIZE)


def test_a_metric_must_have_one_shape():
    record = Record({"x": lambda state: state.params})
    with pytest.raises(ValueError, match="shape differs"):
        sweep(lambda dim: (noisy_bowl(dim), optax.sgd(0.1)), {"dim": [1, 2]}, **SIZE, record=record)


def test_stopped_runs_stop_costing():
    """Otherwise this is 2·10¹³ steps."""
    result = simulate(
        noisy_bowl(), optax.sgd(0.5), steps=2e9, runs=10_000, stop=lambda s: s.loss > 2
    )
    assert (result.status == Status.STOPPED).all()


@pytest.mark.slow
def test_packing_changes_no_run():
    options = {"steps": 3000, "stop": lambda state: state.loss > 0.9}
    many, few = (simulate(noisy_bowl(), optax.adam(0.2), runs=n, **options) for n in (20_000, 40))
    assert 0.2 < np.mean(many.status == Status.STOPPED) < 1
    np.testing.assert_array_equal(many.ended_at[:40], few.ended_at)
    np.testing.assert_array_equal(many.metrics["loss"][:40], few.metrics["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem", [landscapes.ripple(3), landscapes.well(300), adasto.datasets.logistic_regression()]
)
def test_replay_gives_the_run_bit_for_bit(problem):
    result = simulate(problem, adasto.annealed(0.3), steps=200, runs=2100, seed=5)
    for run in (0, 2099):
        again = adasto.replay(problem, adasto.annealed(0.3), run=run, steps=200, seed=5)
        jax.tree.map(
            lambda a, b, run=run: np.testing.assert_array_equal(a[0], b[run]),
            again.params,
            result.params,
        )
        assert again.data["loss"].sel(run=run).shape == (201,)


def test_a_build_that_draws_its_own_data_is_refused():
    rng = np.random.default_rng(0)

    def build(rate):
        target = rng.normal(size=2)
        return Problem(lambda x: bowl(x - target), [0, 0]), optax.sgd(rate)

    with pytest.raises(ValueError, match="two different studies"):
        sweep(build, {"rate": [0.1, 0.2]}, **SIZE)
