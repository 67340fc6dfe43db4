"""A study answers for the code and values as they are at the call, and keeps none of them."""

import collections
import dataclasses
import functools
import gc
import os
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats

import adasto
from adasto import Execution, Problem, Record, landscapes, noise, power_law, simulate, sweep
from adasto.jaxprs import cache
from tests.cases import (
    assert_same_result,
    bowl,
    noisy_bowl,
    one_step,
    output_of,
    params_at,
    python,
)


def test_a_writeable_view_of_a_read_only_array_is_watched():
    base = np.ones(5000)
    view, base.flags.writeable = base[:], False
    problem = Problem(lambda x: -x * view[0], 0.0)
    for value in (1, 7):
        view[:] = value
        assert simulate(problem, optax.sgd(1), steps=1, runs=1, record=None).params == value


def test_a_second_call_compiles_nothing(compilations):
    def run(**options):
        stop = lambda state: state.params[0] > 7.25  # noqa: E731
        return simulate(noisy_bowl(5), optax.rmsprop(0.123), runs=10, stop=stop, **options)

    run(steps=10)
    assert compilations
    compilations.clear()
    run(steps=777, seed=4)
    run(steps=5, record=Record(at=[2]))
    assert not compilations


TARGET, SETTINGS, WEIGHTS = 1.0, types.SimpleNamespace(shift=0.0), np.zeros(1)


def test_a_changed_global_is_never_stale(monkeypatch):
    offset = 0.0
    problem = Problem(lambda x: (x - TARGET - SETTINGS.shift - WEIGHTS[0] - offset) ** 2 / 2, 0.0)

    def answer():
        return simulate(problem, optax.sgd(1.0), steps=1, runs=1, record=None).params[0]

    assert answer() == 1
    monkeypatch.setitem(globals(), "TARGET", 2.0)
    assert answer() == 2
    monkeypatch.setattr(SETTINGS, "shift", 1.0)
    assert answer() == 3
    WEIGHTS[0] = 1
    assert answer() == 4
    offset = 1.0
    assert answer() == 5


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0

    @property
    def shifted(self):
        return TARGET + 10


@jax.custom_vjp
def custom(x):
    return x


custom.defvjp(lambda x: (x, None), lambda _, g: (g * TARGET,))


def test_values_behind_slots_properties_and_custom_rules_are_watched(monkeypatch):
    slotted, mapping, other = Slotted(), collections.UserDict(a=1.0), Slotted()
    losses = [
        lambda x: x * slotted.value,
        lambda x: x * mapping["a"],
        lambda x: x * other.shifted,
        custom,
    ]

    def slopes():
        return [
            -simulate(Problem(f, 0.0), optax.sgd(1), steps=1, runs=1, record=None).params[0]
            for f in losses
        ]

    assert slopes() == [1, 1, 11, 1]
    slotted.value = mapping["a"] = 2.0
    assert slopes()[:2] == [2, 2]
    monkeypatch.setitem(globals(), "TARGET", 3.0)
    assert slopes()[2:] == [13, 3]


def test_an_array_changed_in_place_and_jax_outside_adasto():
    hessian = np.eye(2)
    problem = Problem(lambda x: x @ hessian @ x / 2, [1, 1])
    gc.disable()  # nothing may wait for the collector to let go of JAX's float32 copy
    try:
        for value, expected in ((1, 0.9), (5, 0.5), (9, 0.1)):
            hessian[1, 1] = value
            assert jnp.sum(hessian) == 1 + value
            assert one_step(problem, 0.1)[1] == pytest.approx(expected, 1e-6)
    finally:
        gc.enable()


def test_what_no_look_at_python_objects_could_see(monkeypatch, tmp_path):
    module, frame, file = types.ModuleType("settings"), pd.DataFrame([[0.0, 0.0]]), tmp_path / "x"

    def loss(settings, x):
        installed = scipy.stats.SLOPE + float(os.environ["SLOPE"]) + float(file.read_text())
        return -x * (settings.slope + installed + frame["a"].iloc[0])

    def change(k):
        module.slope, frame.iloc[0], frame.columns = k, [1e4, 2e4], ["a", "b"][:: 3 - 2 * k]
        monkeypatch.setattr(scipy.stats, "SLOPE", 10 * k, raising=False)
        monkeypatch.setenv("SLOPE", str(100 * k))
        file.write_text(str(1000 * k))

    problem = Problem(functools.partial(loss, module), 0.0)
    for k in (1, 2):
        change(k)
        assert one_step(problem) == 11_111 * k


def test_a_file_that_build_reads_and_the_snapshot_of_it(tmp_path):
    def build(rate):
        slope = float((tmp_path / "slope").read_text())
        return Problem(lambda x: -slope * x, 0.0), optax.sgd(rate)

    def run(slope, **execution):
        (tmp_path / "slope").write_text(str(slope))
        return sweep(build, {"rate": [1.0]}, steps=1, runs=1, execution=Execution(**execution))

    assert run(1).params == 1
    assert run(2, snapshot=tmp_path / "progress").params == 2
    with pytest.raises(ValueError, match="another loss, data"):
        run(1, snapshot=tmp_path / "progress")
    assert run(2, snapshot=tmp_path / "progress").params == 2


@pytest.mark.parametrize(
    "option",
    [lambda: jax.default_prng_impl("rbg"), lambda: jax.threefry_partitionable(False)],
    ids=["generator", "partitionable"],
)
def test_an_option_of_jax(option):
    def slope():
        return jax.random.normal(jax.random.key(3), (3,))

    problem = Problem(lambda x: -x @ slope(), np.zeros(3))
    before = one_step(problem)
    with option():
        np.testing.assert_allclose(after := one_step(problem), slope(), rtol=1e-6)
    assert not np.allclose(before, after)


def calling_back(slope):
    def loss(x):
        like = jax.ShapeDtypeStruct((), np.float32)
        return -x * jax.pure_callback(lambda: np.float32(slope), like, vmap_method="sequential")

    return Problem(loss, 0.0)


def test_two_callbacks_are_never_taken_for_each_other(tmp_path):
    saving = Execution(snapshot=tmp_path / "progress")
    assert [one_step(calling_back(1), execution=saving), one_step(calling_back(2))] == [1, 2]
    with pytest.raises(ValueError, match=r"calls back into Python.*check_snapshot=False"):
        one_step(calling_back(2), execution=saving)
    assert (
        one_step(calling_back(2), execution=dataclasses.replace(saving, check_snapshot=False)) == 1
    )

    def build(slope):
        return calling_back(slope), optax.sgd(1.0)

    assert sweep(build, {"slope": [1, 2]}, steps=1, runs=1).params.tolist() == [[1], [2]]


def everything_changed(k):
    """Floats in the loss, a branch, a loop, the user's own jit, the stop, and new data."""
    rng = np.random.default_rng(k)
    matrix, data = rng.normal(size=(40, 40)), rng.normal(size=(50, 40))

    @jax.jit
    def loss(w, rows):
        w = jax.lax.scan(lambda w, _: (w * (1 - 0.1 * k), None), w, length=2)[0]
        return jnp.mean((rows @ matrix @ w - k) ** 2)

    optimizer = optax.apply_if_finite(optax.adamw(power_law(10.0**-k, 0.5 * k), b1=0.4 * k), 3)
    problem = Problem.from_data(loss, rng.normal(size=40), data)
    return {"problem": problem, "optimizer": optimizer, "stop": lambda s: s.params[0] > 5.0 * k}


@pytest.mark.parametrize(
    "study",
    [
        lambda k: {
            "problem": landscapes.well(noise=noise.gaussian(k)),
            "optimizer": adasto.annealed(k),
        },
        everything_changed,
    ],
    ids=["well", "everything"],
)
def test_other_floats_and_data_compile_nothing_and_bits_do_not_depend_on_the_past(
    study, compilations
):
    def run(k):
        return simulate(**study(k), steps=20 + k, runs=10, seed=k)

    jax.clear_caches()
    first = run(1)
    assert compilations
    compilations.clear()
    run(0), run(2)
    assert_same_result(run(1), first)
    assert not compilations


def test_data_is_freed_with_its_problem():
    captured = np.ones(5000, np.float32)

    def make():
        table = jnp.asarray(captured)
        problem = Problem.from_data(
            lambda w, x: jnp.mean(x @ w) * table.sum(), np.ones(9), np.ones((999, 9), "f")
        )
        return problem, [weakref.ref(table), weakref.ref(problem.oracle.examples.data.base)]

    problem, references = make()
    result = simulate(problem, optax.sgd(0.1), steps=2, runs=2)
    del problem
    jnp.zeros(()).block_until_ready()  # JAX lets go of host memory at its next call
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert result.params.shape == (2, 9)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_studies_on_fresh_data_leave_the_process_as_two_do():
    code = """
        import adasto, numpy as np, optax, psutil
        for seed in range(10):
            x = np.random.default_rng(seed).standard_normal((500_000, 25))
            problem = adasto.Problem.from_data(lambda w, x: ((x @ w) ** 2).mean(), np.ones(25), x)
            adasto.simulate(problem, optax.sgd(0.01), steps=4, runs=8)
            print(psutil.Process().memory_info().rss)
    """
    sizes = list(
        map(int, output_of(python(code, env=os.environ | {"MALLOC_ARENA_MAX": "1"})).split())
    )
    assert sizes[-1] < sizes[1] + 20e6  # one copy of the data is 50 or 100 MB


def test_the_cache_is_bounded(monkeypatch, compilations):
    jax.clear_caches()
    one_step(Problem(bowl, [1.0]))
    monkeypatch.setattr(
        cache, "_MOST_BYTES", 3 * sum(size for _, size in cache._cache().entries.values()) // 2
    )
    compilations.clear()
    one_step(Problem(bowl, [2.0]))
    assert not compilations
    one_step(Problem(bowl, [1.0, 1.0]))
    compilations.clear()
    one_step(Problem(bowl, [1.0]))
    assert compilations


def test_other_containers_share_code_but_keep_their_names():
    for name in "ab":
        result = simulate(
            Problem(bowl, {name: 1.0}), optax.adam(0.1), steps=1, runs=1, record=params_at([1])
        )
        assert [*result.params, *result.opt_state[0].mu, *result.metrics] == [
            name,
            name,
            f"params.{name}",
        ]
