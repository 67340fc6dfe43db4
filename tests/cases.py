"""Small problems and checks that several test files use."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adasto


def bowl(params):
    return optax.tree.norm(params, squared=True) / 2


def flat(params):
    return 0 * optax.tree.sum(params)


def noisy_bowl(dim=2, sigma=1.0):
    return adasto.Problem(bowl, np.ones(dim), adasto.noise.gaussian(sigma))


def params_at(at):
    return adasto.Record({"params": lambda state: state.params}, at=at)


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
