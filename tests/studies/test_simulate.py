"""The engine's promises."""

import os
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto import Problem, Record, Status, noise, simulate
from adasto.engine.backends import compiled
from adasto.engine.host import driver
from tests.cases import bowl, kicks, noisy_bowl, output_of, params_at, python

BOWL, ADAM = noisy_bowl(3), optax.adam(0.1)
SEEN = set()


def paths(runs=8, steps=50, **options):
    record = params_at(range(steps + 1))
    return simulate(BOWL, ADAM, steps=steps, runs=runs, record=record, **options).metrics["params"]


def test_equals_a_plain_optax_loop_on_the_same_noise():
    params, expected = jnp.ones(3), []
    state = ADAM.init(params)
    for kick in kicks(noise.gaussian(), dim=3, steps=50, runs=8)[5]:
        updates, state = ADAM.update(params + kick, state)
        expected.append(params := optax.apply_updates(params, updates))
    np.testing.assert_allclose(paths()[5, 1:], expected, atol=3e-6)


@given(st.integers(1, 64), st.integers(1, 150), st.sets(st.integers(0, 150)))
def test_run_i_is_run_i(runs, steps, at):
    at = sorted({step for step in at if step <= steps} | {steps})
    found = simulate(BOWL, ADAM, steps=steps, runs=runs, record=params_at(at)).metrics["params"]
    np.testing.assert_array_equal(found, paths(64, 150)[:runs, at])


@pytest.mark.parametrize("runs", [1, 7, 32_769])
def test_every_run_is_right_at_awkward_counts(runs):
    matrix = np.random.default_rng(0).normal(size=(5, 3)).astype("f")
    problem = Problem(lambda x: jnp.sum((matrix @ x) ** 2), [1, 2, 3], noise.gaussian())
    result = simulate(problem, optax.sgd(0.01), steps=13, runs=runs)
    x = np.array([1.0, 2, 3])
    for kick in kicks(noise.gaussian(), dim=3, steps=13, runs=runs).transpose(1, 0, 2):
        x = x - 0.01 * (2 * x @ matrix.T @ matrix + kick)
    np.testing.assert_allclose(result.params, x, atol=1e-5)
    np.testing.assert_allclose(result.metrics["loss"][:, -1], np.sum((x @ matrix.T) ** 2, 1), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "init",
    [1.0, tuple(np.ones(60)), {"a": np.ones((2, 3)), "b": (1.0, None)}, np.ones(5001)],
    ids=["scalar", "60 leaves", "nested", "wide"],
)
def test_any_pytree_gets_the_noise_of_its_flat_vector(init):
    problem = Problem(bowl, init, noise.gaussian())
    result = simulate(problem, optax.sgd(0.5), steps=3, runs=7, record=None)
    assert jax.tree.structure(result.params) == jax.tree.structure(init)
    found = np.hstack([leaf.reshape(7, -1) for leaf in jax.tree.leaves(result.params)])
    drawn = kicks(noise.gaussian(), dim=found.shape[1], steps=3, runs=7)
    np.testing.assert_allclose(found, 1 / 8 - [1 / 8, 1 / 4, 1 / 2] @ drawn, atol=2e-6)


def test_stop_gives_the_exact_first_step_and_freezes_everything():
    free = paths(300, 200)
    below = free[:, 1:, 0] < -0.4
    first = np.where(below.any(axis=1), below.argmax(axis=1) + 1, 200)
    at = [0, 20, 77, 200]
    result = simulate(
        BOWL, ADAM, steps=200, runs=300, record=params_at(at), stop=lambda s: s.params[0] < -0.4
    )
    assert 30 < below.any(axis=1).sum() < 270
    np.testing.assert_array_equal(result.status, np.where(below.any(axis=1), Status.STOPPED, 0))
    np.testing.assert_array_equal(result.ended_at, first)
    np.testing.assert_array_equal(result.opt_state[0].count, first)
    frozen = free[np.arange(300)[:, None], np.minimum(at, first[:, None])]
    np.testing.assert_allclose(result.metrics["params"], frozen, atol=2e-6)
    np.testing.assert_array_equal(result.params, result.metrics["params"][:, -1])


def test_running_metrics_see_every_step():
    def first(state):
        return state.params[0]

    metrics = {
        "sum": adasto.running_sum(first),
        "mean": adasto.running_mean(lambda state: state.params),
        "max": adasto.running_max(first),
        "count": adasto.running_sum(lambda state: first(state) < 0),
        "last": adasto.last_step(lambda state: first(state) < 0),
    }
    at, x = np.array([1, 17, 50]), paths()[:, 1:]
    found = simulate(BOWL, ADAM, steps=50, runs=8, record=Record(metrics, at)).metrics
    negative = x[..., 0] < 0
    expected = {
        "sum": x[..., 0].cumsum(axis=1),
        "mean": x.cumsum(axis=1) / np.arange(1, 51)[:, None],
        "max": np.maximum.accumulate(x[..., 0], axis=1),
        "count": negative.cumsum(axis=1),
        "last": np.maximum.accumulate(negative * np.arange(1, 51), axis=1),
    }
    assert list(found) == list(metrics)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values[:, at - 1], atol=2e-5)


def test_a_running_sum_is_compensated():
    record = Record({"sum": adasto.running_sum(lambda state: 0.1)}, at=[1e6])
    result = simulate(Problem(bowl, 0.0), optax.sgd(0.1), steps=1e6, runs=1, record=record)
    assert result.metrics["sum"].item() == pytest.approx(1e5, rel=1e-6)


@pytest.mark.parametrize("steps", [1, 7, 100, 1000, 12_345, 10**5, 10**6, 10**9])
def test_default_checkpoints(steps):
    at = Record().checkpoints(steps)
    assert (at[0], at[-1]) == (1, steps)
    assert min(steps, 33) <= len(at) <= 64
    longer = Record().checkpoints(steps * 2)
    assert set(longer[longer < steps]) <= set(at)


def test_state_holds_the_true_loss_and_gradient():
    result = simulate(BOWL, ADAM, steps=50, runs=8)
    squares = np.sum(paths()[:, result.checkpoints] ** 2, axis=-1)
    np.testing.assert_allclose(result.metrics["loss"], squares / 2, rtol=1e-6)
    np.testing.assert_allclose(result.metrics["grad_norm_sq"], squares, rtol=1e-6)
    assert not simulate(BOWL, ADAM, steps=50, runs=8, record=None).metrics


def test_schedules_follow_their_own_counters_across_checkpoints():
    def update(grad, state, params):
        thirds, late, count = state
        step = jnp.cos(thirds * 1.0) + (late + 1.0) ** -0.5 + jnp.exp(-0.1 * count)
        return step, (thirds + 3, late + (params > 20), count + 1)

    optimizer = optax.GradientTransformation(lambda params: (5, 0, 0), update)
    at = [3, 4, 31, 33, 70]
    x, state, expected = 0.0, optimizer.init(0), {}
    for step in range(1, 71):
        change, state = update(0, state, x)
        expected[step] = x = x + change
    result = simulate(Problem(bowl, 0.0), optimizer, steps=70, runs=2, record=params_at(at))
    np.testing.assert_allclose(result.metrics["params"][1], [expected[k] for k in at], rtol=1e-5)


def test_metrics_are_computed_at_checkpoints_only(monkeypatch):
    monkeypatch.setattr(driver, "_CALL_SECONDS", 1e-7)  # so that a study takes many calls
    monkeypatch.setattr(compiled, "_FIRST_CALL_SECONDS", 1e-10)

    def seen(state):
        def note(step):
            SEEN.add(int(step))
            return step

        return jax.pure_callback(note, state.step, state.step, vmap_method="sequential")

    simulate(BOWL, ADAM, steps=20, runs=2, record=Record({"seen": seen}, at=[7, 20]))
    assert {7, 20} == SEEN


@pytest.mark.parametrize("stop", [None, lambda state: state.step > 1000])
def test_float64_under_a_context_manager(stop):
    problem = Problem.from_data(lambda x, rows: (x - rows.mean()) ** 2 / 2, 0.0, [1 + 1e-12])
    with jax.enable_x64(True):
        result = simulate(problem, optax.sgd(0.5), steps=60, runs=300, stop=stop)
        narrow = simulate(problem.starting_at(np.float32(0)), optax.sgd(0.5), steps=60, runs=3)
    np.testing.assert_allclose(result.params - 1, 1e-12, rtol=1e-3)
    assert result.metrics["loss"].dtype == np.float64
    assert narrow.params.dtype == narrow.metrics["loss"].dtype == np.float32


def test_the_public_step_gives_the_same_runs_and_has_a_derivative():
    def final(learning_rate, index):
        stepper = adasto.Stepper(BOWL, optax.adam(learning_rate))
        run = jax.lax.fori_loop(0, 50, lambda _, run: stepper.step(run), stepper.init(0, index))
        return stepper.state(run).params

    found = jax.jit(jax.vmap(final, (None, 0)))(0.1, jnp.arange(8))
    np.testing.assert_allclose(found, paths()[:, -1], atol=3e-6)
    with jax.enable_x64(True):
        total = jax.jit(lambda rate: final(rate, 3).sum())
        difference = (total(0.1 + 1e-6) - total(0.1 - 1e-6)) / 2e-6
        assert jax.grad(total)(0.1) == pytest.approx(float(difference), rel=1e-6)


@pytest.mark.slow
def test_importing_has_no_side_effects():
    code = """
        import os, sys
        before = dict(os.environ)
        import adasto
        assert "jax" not in sys.modules and dict(os.environ) == before
        import jax, jax._src.xla_bridge as bridge
        before = dict(os.environ), dict(jax.config.values)
        for name in adasto.__all__:
            getattr(adasto, name)
        assert not bridge.backends_are_initialized()
        # JAX's own modules may declare more options as they load.
        assert (dict(os.environ), {k: jax.config.values[k] for k in before[1]}) == before
    """
    output_of(python(code))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_steps_and_a_million_runs_fit():
    # Not getrusage, whose peak a child inherits from its parent.
    code = """
        import adasto, optax
        for steps, runs in [(1e3, 1024)] * 5 + [(1e6, 1024), (1e3, 1e6)]:
            adasto.simulate(adasto.landscapes.well(), optax.adam(0.01), steps=steps, runs=runs)
            print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
    """
    # One arena: by default each new thread may get its own, which moves the peak at random.
    process = python(code, env=os.environ | {"MALLOC_ARENA_MAX": "1"})
    *_, short, long, million = map(int, output_of(process).split())
    assert long < short + 40e6  # one bit per run and step would be 128 MB
    assert million < 2e9


@pytest.mark.slow
def test_ctrl_c_returns_promptly_and_the_bar_shows():
    code = """
        import signal, adasto, optax
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = (adasto.landscapes.well(), optax.adam(0.01))
        adasto.simulate(*job, steps=1, runs=4096)
        print("ready", flush=True)
        try:
            adasto.simulate(*job, steps=1e9, runs=4096, execution=adasto.Execution(progress=True))
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    """
    process = python(code)
    assert process.stdout.readline() == "ready\n"
    time.sleep(2)
    process.send_signal(signal.SIGINT)
    began = time.monotonic()
    assert process.stdout.readline() == "interrupted\n"
    assert time.monotonic() - began < 2
    assert "Simulating" in process.communicate(timeout=20)[1]


def test_a_projection_leaves_exactly_zero():
    optimizer = optax.chain(optax.sgd(0.1), optax.keep_params_nonnegative())
    problem = Problem(lambda x: x**1.5, 1.0, noise.gaussian(3))
    result = simulate(problem, optimizer, steps=200, runs=500)
    assert (result.status == Status.COMPLETED).all()
    assert result.params.min() == 0


def test_the_gradient_norm_of_float16_does_not_overflow():
    result = simulate(Problem(lambda x: 300 * x, np.float16(0)), optax.sgd(1e-3), steps=1, runs=1)
    assert result.metrics["grad_norm_sq"].item() == 90_000
