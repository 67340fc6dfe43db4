"""What works under `jit(vmap(Stepper.step))` works in a study, under any of JAX's options."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest

import adasto
from adasto import Problem, Status, noise, simulate, sweep
from adasto.engine.backends.tuned import tuning
from adasto.engine.backends.tuned.batching import rules
from tests.cases import (
    assert_same_result,
    linear_escape,
    noisy_bowl,
    one_step,
)


def under_vmap(problem, optimizer, steps, runs):
    stepper = adasto.Stepper(problem, optimizer)
    run, step = (
        jax.vmap(stepper.init, (None, 0))(0, jnp.arange(runs)),
        jax.jit(jax.vmap(stepper.step)),
    )
    for _ in range(steps):
        run = step(run)
    return run.iterate


def checked(x):
    return eqx.error_if(x, jnp.abs(x) > 50, "far away") ** 2


def solved(rate):
    term, control = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.PIDController(1e-4, 1e-6)
    path = diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 1, None, 1.0, rate, stepsize_controller=control
    )
    return (path.ys[0] - 0.5) ** 2


def rooted(x):
    solver = optimistix.Newton(1e-5, 1e-5)
    return optimistix.root_find(lambda y, x: y**3 + y - x, solver, jnp.ones(()), x).value ** 2


def with_a_reference(x):
    total = jax.new_ref(x)
    total[...] += x * x
    return jax.freeze(total)


@jax.custom_batching.custom_vmap
def doubled(x):
    return 2 * x


doubled.def_vmap(lambda size, is_batched, x: (2 * x, is_batched[0]))


def in_a_loop(x):
    count = jax.lax.while_loop(lambda n: n < 3 * jax.lax.stop_gradient(x), lambda n: n + 1, 0)
    return x * jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.sin) + count * doubled(
        jax.lax.stop_gradient(x)
    )


@pytest.mark.parametrize(
    "loss",
    [
        checked,
        with_a_reference,
        in_a_loop,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (solved, rooted)),
    ],
)
def test_other_libraries_and_unusual_operations(loss):
    job = Problem(loss, 1.0, noise.gaussian(0.5)), optax.sgd(0.1)
    with jax.numpy_rank_promotion("allow"):
        result = simulate(*job, steps=5, runs=5, record=None, stop=lambda state: state.params > 9)
        np.testing.assert_allclose(result.params, under_vmap(*job, 5, 5), rtol=1e-4)


@pytest.mark.slow
def test_a_sampler_that_loops_for_each_example():
    def sample(key):
        return jax.random.binomial(key, 10, 0.3)

    job = Problem.from_sampler(lambda w, x: jnp.mean((w - x) ** 2), 0.0, sample, 4), optax.sgd(0.1)
    result = simulate(*job, steps=2, runs=2, record=None)
    np.testing.assert_allclose(result.params, [0.92, 1.26], rtol=1e-5)  # as 0.2.0 draws them


def test_a_reference_from_outside_may_be_read_but_not_written():
    slope = jax.new_ref(jnp.float32(2))
    problem = Problem(lambda x: -x * slope[...], 0.0)
    assert one_step(problem) == 2
    slope[...] = 3.0
    assert one_step(problem) == 3

    def counting(state):
        slope[...] += 1
        return state.params > 9

    with pytest.raises(TypeError, match=r"writes to a jax.Ref"):
        one_step(problem, stop=counting)


def test_a_check_that_fails_still_raises():
    with pytest.raises(Exception, match="far away"):
        simulate(Problem(checked, 1.0), optax.sgd(2.0), steps=9, runs=3, record=None)


def test_the_plain_back_end_takes_over_if_the_tuned_one_fails(monkeypatch):
    def broken(*args):
        raise NotImplementedError("no rule")

    monkeypatch.setattr(rules, "apply", broken)
    problem = Problem(lambda x: jnp.sum(jnp.cbrt(x)), np.ones(7))
    with pytest.warns(UserWarning, match=r"plain jax.vmap.*no rule"):
        np.testing.assert_allclose(one_step(problem), 2 / 3, rtol=1e-6)


def test_an_xla_that_does_not_know_an_option(monkeypatch):
    monkeypatch.setitem(tuning.XLA_OPTIONS, "xla_cpu_from_the_future", True)
    monkeypatch.setitem(tuning.XLA_OPTIONS, "xla_cpu_experimental_ynn_fusion_type", "RENAMED")
    np.testing.assert_allclose(one_step(Problem(lambda x: jnp.sum(jnp.sinh(x)), np.zeros(5))), -1)


OPTIONS = {
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("data",))),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "transfer guard": lambda: jax.transfer_guard("disallow"),
    "leaks": jax.checking_leaks,
    "key reuse": lambda: jax.debug_key_reuse(True),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_options_of_jax(name):
    def run():
        def build(rate):
            return noisy_bowl(), optax.sgd(rate)

        result = sweep(build, {"rate": np.linspace(0.1, 4, 13)}, steps=200, runs=3)
        return result, adasto.tail_probability(**linear_escape(), steps=20, runs=200).value

    with OPTIONS[name]():
        found = run()
    expected = run()
    assert Status.DIVERGED in expected[0].status
    assert_same_result(found[0], expected[0])
    assert found[1] == expected[1]


def test_a_study_under_jit_is_refused():
    with pytest.raises(TypeError, match=r"Use adasto.Stepper"):
        jax.jit(lambda rate: one_step(noisy_bowl(), rate))(0.1)
