"""The assumptions on the noise, by sampling it at the start and at two points nearby."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from adasto.arguments import value_at
from adasto.problems.oracle import of_step
from adasto.random.streams import run_key
from adasto.theory.finding import Finding
from adasto.theory.flat import FlatObjective


def check(
    objective: FlatObjective, seed: np.ndarray, rng: np.random.Generator
) -> dict[str, Finding]:
    oracle, dim = objective.problem.oracle, objective.point.size
    loss, declared = objective.problem.current_loss(horizon=1), oracle.properties
    draws = int(np.clip(3e7 / dim, 200, 40_000))

    @jax.jit
    def noise_at(x: jax.Array, first: int) -> jax.Array:
        def gradient(index: jax.Array) -> jax.Array:
            key, params, count = run_key(seed, index), objective.unravel(x), jnp.int32(0)
            drawn = of_step(oracle.draw(key, count, params), count)
            return ravel_pytree(oracle.observe(loss, params, key, count, drawn).grad)[0]

        return (
            jax.lax.map(gradient, first + jnp.arange(draws), batch_size=200)
            - objective.gradient(x)[None]
        )

    # A sampler's "true" gradient is itself a mean of so many examples.
    reference = (declared.evaluation_size or np.inf) / int(value_at(declared.batch_size, 0))
    points = np.asarray(objective.point) + np.vstack(
        [np.zeros(dim), rng.normal(size=(2, dim)) / dim**0.5]
    )
    rows = []
    for number, x in enumerate(points):
        noise = np.asarray(noise_at(x, number * draws))
        rounding = 1e-10 * float(np.linalg.norm(objective.gradient(jnp.asarray(x))))
        noise = np.where(np.abs(noise) <= rounding, 0, noise)
        if np.isfinite(noise).all():
            rows.append((_bias(noise, reference), _tail_index(noise), _ellipticity(noise)))
        else:
            rows.append((np.inf, 0.0, 0.0))
    biases, indices, narrownesses = zip(*rows, strict=True)
    bias, index, narrowest = max(biases), min(indices), min(narrownesses)
    finite_data = declared.has_finite_data
    return {
        "bias": Finding(
            "the noise is centred", bias > 5, bias, f"its mean is {bias:.3g} standard errors from 0"
        ),
        "moments": Finding(
            "the noise has a fourth moment",
            not finite_data and index < 3.5,
            index,
            "a finite data set bounds it at each point"
            if finite_data
            else f"its tail falls with exponent {index:.3g} (Hill's estimate; it must "
            "exceed 4, and is flagged below 3.5)",
        ),
        "ellipticity": Finding(
            "the noise reaches every direction (Theorem 3 only)",
            narrowest < 1e-12,
            narrowest,
            f"its smallest variance is {narrowest:.3g} of its largest",
        ),
    }


def _bias(noise: np.ndarray, reference: float) -> float:
    """The mean's length in standard errors, or the worst coordinate's where that is reliable."""
    mean, variances = noise.mean(axis=0), noise.var(axis=0) * (1 / len(noise) + 1 / reference)
    if not variances.any():
        return np.inf if mean.any() else 0.0
    # A rare, large value makes a coordinate's own standard error unreliable.
    steady = (variances > 0) & (np.mean((noise - mean) ** 4, axis=0) < 20 * noise.var(axis=0) ** 2)
    worst = np.max(np.abs(mean[steady]) / np.sqrt(variances[steady]), initial=0)
    return float(
        max(np.sqrt(mean @ mean / variances.sum()), worst - np.sqrt(2 * np.log(len(mean))))
    )


def _tail_index(noise: np.ndarray) -> float:
    """Hill's estimate from the top 0.5% of the draws' largest coordinates."""
    sizes = np.sort(np.abs(noise).max(axis=1))[-max(20, len(noise) // 200) - 1 :]
    spread = np.mean(np.log(sizes[1:] / sizes[0])) if sizes[0] > 0 else 0
    return float(1 / spread) if spread > 0 else np.inf


def _ellipticity(noise: np.ndarray) -> float:
    """Over all directions if there are enough draws, else over the coordinates."""
    enough = len(noise) >= 2 * noise.shape[1]
    variances = np.linalg.eigvalsh(noise.T @ noise) if enough else np.sum(noise**2, axis=0)
    return float(max(0, variances.min()) / variances.max()) if variances.max() > 0 else 0.0
