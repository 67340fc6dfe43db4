"""The engine's promises."""

import collections
import dataclasses
import os
import signal
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto import Problem, Record, Status, noise, power_law, simulate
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


@pytest.mark.parametrize("stop", [None, lambda state: jnp.abs(state.params) > 1e30])
@pytest.mark.parametrize(
    "cliff",
    [lambda x: 0.1 * jnp.sqrt(1 - x), lambda x: jnp.where(x > 1, 1e20 * x, 0)],
    ids=["NaN", "huge"],
)
def test_a_bad_gradient_ends_its_run_alone_at_the_exact_step(cliff, stop):
    def run(loss):
        problem = Problem(loss, 0.0, noise.gaussian())
        record = Record({"x": lambda state: state.params}, at=range(61))
        return simulate(problem, optax.sgd(0.1), steps=60, runs=500, record=record, stop=stop)

    safe = run(lambda x: cliff(jnp.minimum(x, 1 - 1e-6)))
    result = run(cliff)
    beyond = safe.metrics["x"] > 1
    crossed = beyond[:, :-1].any(axis=1)
    assert 20 < crossed.sum() < 480
    assert (result.status[crossed] == Status.DIVERGED).all()
    # A NaN loss shows at the checkpoint of the crossing, and a huge gradient at the next step.
    delay = int(np.isfinite(cliff(2.0)))
    np.testing.assert_array_equal(result.ended_at[crossed], beyond.argmax(axis=1)[crossed] + delay)
    clear = ~beyond.any(axis=1)
    assert (result.status[clear] == Status.COMPLETED).all()
    np.testing.assert_allclose(result.params[clear], safe.params[clear], atol=1e-5)
    assert f"{np.sum(result.status == Status.DIVERGED)} (" in repr(result).split("diverged")[1]


def test_divergence_between_checkpoints_and_of_the_loss_alone():
    doubling = simulate(Problem(bowl, 1.0), optax.sgd(3.0), steps=1000, runs=2, record=None)
    assert (doubling.status == Status.DIVERGED).all()
    assert (doubling.ended_at == 65).all()  # the gradient 2⁶⁴ has no float32 square
    # log x has a finite gradient below 0, so only the loss can tell.
    falling = Problem(lambda x: x + 0 * jnp.log(x), 4.5)
    for record, step in ((params_at([2, 7, 9]), 7), (None, 10)):
        result = simulate(falling, optax.sgd(1.0), steps=10, runs=2, record=record)
        assert (result.status[0], result.ended_at[0]) == (Status.DIVERGED, step)
        assert result.params[0] == 4.5 - step


def test_compensation_keeps_tiny_updates():
    problem = Problem(lambda x: (x - 100) ** 2 / 2, 99.5)
    result = simulate(problem, optax.sgd(power_law(0.5, 1)), steps=1e7, runs=1, record=None)
    assert 100 - result.params[0] == pytest.approx(0.5 / np.sqrt(np.pi * 1e7), abs=8e-6)
    assert result.status[0] == Status.COMPLETED


def test_compensation_in_bfloat16():
    problem = Problem(lambda x: -x, jnp.ones((), jnp.bfloat16))
    result = simulate(problem, optax.sgd(2**-10), steps=1024, runs=1, record=None)
    assert (result.params.dtype, result.params[0]) == (jnp.bfloat16, 2)


def far_saddle(kick, **options):
    problem = Problem(lambda x: -((x - 100) ** 2) / 2, 100.0, noise.rademacher(kick / 0.01))
    options = {"stop": lambda state: jnp.abs(state.params - 100) > 1} | options
    return simulate(problem, optax.sgd(0.01), steps=4000, runs=500, record=None, **options)


def test_rounding_never_looks_like_a_trap():
    assert (far_saddle(2e-6).status == Status.STOPPED).all()
    held = far_saddle(6e-9)
    assert set(held.status) <= {Status.STOPPED, Status.UNRESOLVED}
    assert Status.UNRESOLVED in held.status
    assert "float64" in repr(held)
    assert (far_saddle(0.0).status == Status.COMPLETED).all()
    unasked = far_saddle(6e-9, stop=None)
    assert (unasked.status == Status.COMPLETED).all()
    assert set(adasto.stats.reached(unasked, {"saddle": 100.0})) == {"unresolved"}


def test_stuck_looks_at_every_step_of_the_second_half_and_no_other():
    def stuck(moves):
        table = jnp.array([moves.get(count, 1e-12) for count in range(10)])
        optimizer = optax.sgd(lambda count: table[count])
        return simulate(Problem(lambda x: -x, 1.0), optimizer, steps=10, runs=1).stuck[0]

    assert stuck({4: 1.0})
    assert not stuck({5: 1.0})
    assert not stuck({6: 1.0, 7: -1.0})
    assert not stuck(dict.fromkeys(range(5, 10), 0.0))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_updates_too_small_for_the_remainder_count_as_pushes_and_lose_nothing(dtype):
    def run(last):
        rest = 0.375 * float(jnp.finfo(dtype).eps)
        table = jnp.array([rest, *[1e-30] * 998, last * rest], dtype)
        optimizer = optax.sgd(lambda count: table[count])
        problem = Problem(lambda x: -x, jnp.ones((), dtype))
        return simulate(problem, optimizer, steps=1000, runs=1, record=None)

    assert run(last=0).stuck[0]
    assert run(last=1).params[0] > 1


def test_a_late_push_is_seen_although_the_other_runs_and_coordinates_moved():
    def update(grad, count, params):
        late = jnp.where((count == 390) & (params[1] > 0), 1e-12, 0)
        return jnp.array([1, late]), count + 1

    optimizer = optax.GradientTransformation(lambda params: 0, update)
    problem = Problem(bowl, lambda key: jax.random.normal(key, (2,)))
    result = simulate(problem, optimizer, steps=400, runs=40, record=None)
    assert 0 < result.stuck.sum() < 40
    np.testing.assert_array_equal(result.stuck, result.params[:, 1] > 0)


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
    monkeypatch.setattr(compiled, "_FIRST_CALL_WORK", 1)

    def seen(state):
        def note(step):
            SEEN.add(int(step))
            return step

        return jax.pure_callback(note, state.step, state.step, vmap_method="sequential")

    simulate(BOWL, ADAM, steps=20, runs=2, record=Record({"seen": seen}, at=[7, 20]))
    assert {7, 20} == SEEN


def test_an_unread_loss_is_checked_on_a_sample_of_large_data():
    def status(bad_row, record):
        data = np.where(np.arange(6000) == bad_row, -1.0, 1.0)
        problem = Problem.from_data(lambda x, batch: x + jnp.mean(jnp.log(batch)), 0.0, data)
        return simulate(problem, optax.sgd(0.1), steps=2, runs=1, record=record).status[0]

    assert status(5998, Record()) == status(5997, None) == Status.DIVERGED
    assert status(5998, None) == Status.COMPLETED
    # The sample holds only zeros, and its 0/0 must not end the run.
    data = np.arange(4000) % 2.0
    problem = Problem.from_data(lambda x, batch: x + batch.sum() / batch.sum(), 0.0, data)
    result = simulate(problem, optax.sgd(0.1), steps=2, runs=1, record=None)
    assert result.status[0] == Status.COMPLETED


def test_a_writeable_view_of_a_read_only_array_is_watched():
    base = np.ones(5000)
    view, base.flags.writeable = base[:], False
    problem = Problem(lambda x: -x * view[0], 0.0)
    for value in (1, 7):
        view[:] = value
        assert simulate(problem, optax.sgd(1), steps=1, runs=1, record=None).params == value


@pytest.mark.parametrize("stop", [None, lambda state: state.step > 1000])
def test_float64_under_a_context_manager(stop):
    problem = Problem.from_data(lambda x, rows: (x - rows.mean()) ** 2 / 2, 0.0, [1 + 1e-12])
    with jax.enable_x64(True):
        result = simulate(problem, optax.sgd(0.5), steps=60, runs=300, stop=stop)
        narrow = simulate(problem.starting_at(np.float32(0)), optax.sgd(0.5), steps=60, runs=3)
        assert (far_saddle(6e-9).status == Status.STOPPED).all()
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


def test_a_projection_leaves_exactly_zero():
    optimizer = optax.chain(optax.sgd(0.1), optax.keep_params_nonnegative())
    problem = Problem(lambda x: x**1.5, 1.0, noise.gaussian(3))
    result = simulate(problem, optimizer, steps=200, runs=500)
    assert (result.status == Status.COMPLETED).all()
    assert result.params.min() == 0


def test_the_gradient_norm_of_float16_does_not_overflow():
    result = simulate(Problem(lambda x: 300 * x, np.float16(0)), optax.sgd(1e-3), steps=1, runs=1)
    assert result.metrics["grad_norm_sq"].item() == 90_000
