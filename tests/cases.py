"""Small problems and checks that several test files use."""

import functools
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adasto

PLANS = [adasto.Execution(), adasto.Execution(plan="plain")]


def bowl(params):
    return optax.tree.norm(params, squared=True) / 2


def flat(params):
    return 0 * optax.tree.sum(params)


def noisy_bowl(dim=2, sigma=1.0):
    return adasto.Problem(bowl, np.ones(dim), adasto.noise.gaussian(sigma))


def params_at(at):
    return adasto.Record({"params": lambda state: state.params}, at=at)


def one_step(problem, rate=1.0, **options):
    """The parameters after one step of SGD."""
    return adasto.simulate(
        problem, optax.sgd(rate), steps=1, runs=1, record=None, **options
    ).params[0]


def own_loop(loss, params, optimizer, steps):
    """The parameters after each step of the loop in optax's tutorial."""

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state, path = optimizer.init(params), []
    for _ in range(steps):
        params, state = step(params, state)
        path.append(params)
    return path


def kicks(noise, *, dim=1, steps=1, runs=1000, seed=0):
    """The noise that an optimizer receives, over (run, step, coordinate)."""
    remember = optax.GradientTransformation(
        jnp.zeros_like, lambda grad, state, params=None: (jnp.zeros_like(grad), grad)
    )
    record = adasto.Record({"kick": lambda state: state.opt_state}, at=range(1, steps + 1))
    problem = adasto.Problem(flat, np.zeros(dim), noise)
    result = adasto.simulate(problem, remember, steps=steps, runs=runs, seed=seed, record=record)
    return result.metrics["kick"]


def assert_mean(values, expected, sigmas=4):
    """The mean of independent values is within a few standard errors of the truth."""
    values = np.asarray(values, float)
    error = values.std(axis=0) / np.sqrt(len(values))
    assert np.all(np.abs(values.mean(axis=0) - expected) <= sigmas * error), (
        f"{values.mean(axis=0)} ± {error}, expected {expected}"
    )


def assert_same_result(first, second):
    """Bit for bit, NaN included."""
    for name in ("status", "ended_at", "stuck", "checkpoints", "samples", "metrics", "params"):
        jax.tree.map(np.testing.assert_array_equal, getattr(first, name), getattr(second, name))
    states = (jax.tree.leaves(result.opt_state) for result in (first, second))
    jax.tree.map(np.testing.assert_array_equal, *states)


def python(code, *args, **options):
    """Start a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def train(optimizer, grads):
    """The updates for a sequence of gradients, and the last state."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return (carry[0] + updates, state), updates

    params = jnp.zeros_like(grads[0])
    (_, state), updates = jax.lax.scan(step, (params, optimizer.init(params)), grads)
    return np.asarray(updates), state


def linear_escape():
    """SGD on −x²/2 from 0, until |x| ≥ 1: the arguments of a study with a known answer."""
    problem = adasto.Problem(lambda x: -(x**2) / 2, 0.0, adasto.noise.gaussian())
    return {
        "problem": problem,
        "optimizer": optax.sgd(adasto.power_law(0.5, 0.55)),
        "stop": lambda state: jnp.abs(state.params) >= 1,
    }


@functools.cache
def linear_survival(steps):
    """Its probability of not having stopped by steps 0 to `steps`, by quadrature."""
    x, weights = np.polynomial.legendre.leggauss(500)
    points, mass, survival = np.zeros(1), np.ones(1), [1.0]
    for gamma in 0.5 * np.arange(1.0, steps + 1) ** -0.55:
        density = np.exp(-(((x[:, None] - (1 + gamma) * points) / gamma) ** 2) / 2)
        points, mass = x, weights * (density @ mass) / (gamma * np.sqrt(2 * np.pi))
        survival.append(mass.sum())
    return np.array(survival)


def assert_coverage(estimates, truth, confidence=0.95, most=1.0):
    """Intervals hold the truth as often as they say, within the test's own error."""
    estimates = estimates if isinstance(estimates, list) else [estimates]
    hits = np.concatenate([np.ravel((e.low <= truth) & (truth <= e.high)) for e in estimates])
    slack = 3 * np.sqrt(confidence * (1 - confidence) / hits.size)
    assert confidence - slack <= hits.mean() <= most + slack
