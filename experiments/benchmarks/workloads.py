"""Losses and optimizers as a user would write them. None is built into adasto."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adasto


def bump(x: jax.Array) -> jax.Array:
    """A bowl with a bump, so that 0 is a saddle."""
    return 1 + 0.5 * jnp.sum(x * x) + 2 / (1 + x[0] ** 2)


def own_optimizer(scale: Any = 0.1) -> optax.GradientTransformation:
    """The paper's recursion in ten lines."""

    def init(params: Any) -> Any:
        return jnp.zeros([], jnp.int32), optax.tree.ones_like(params)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        count, w = state
        n = count.astype(jnp.float32) + 1
        gamma, p = scale * n**-0.7, n**-0.5
        updates = jax.tree.map(lambda g, w: -gamma * g * jax.lax.rsqrt(w + 0.01), grads, w)
        return updates, (
            count + 1,
            jax.tree.map(lambda g, w: w + gamma * (p * g * g - w), grads, w),
        )

    return optax.GradientTransformation(init, update)  # pyright: ignore[reportArgumentType]


def logistic(w: jax.Array, batch: Any) -> jax.Array:
    x, sign = batch
    return jnp.mean(jax.nn.softplus(-sign * (x @ w))) + 1e-3 * jnp.sum(w * w)


def mlp(weights: Any, batch: Any) -> jax.Array:
    x, label = batch
    logits = jnp.tanh(x @ weights[0]) @ weights[1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean()


def mlp_start() -> tuple[np.ndarray, ...]:
    """2,368 weights."""
    rng = np.random.default_rng(0)
    return tuple(rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((64, 32), (32, 10)))


@functools.cache
def cancer() -> tuple[np.ndarray, np.ndarray]:
    x, y = adasto.datasets.load("breast_cancer")
    return x.astype(np.float32), (2 * y - 1).astype(np.float32)


@functools.cache
def digits() -> tuple[np.ndarray, np.ndarray]:
    x, y = adasto.datasets.load("digits")
    return x.astype(np.float32), y.astype(np.int32)


def random_examples(rows: int, features: int, classes: int = 2) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features), np.float32)
    return x, rng.integers(0, classes, rows, np.int32)


def regression(params: Any, batch: Any) -> jax.Array:
    x, y = batch
    return jnp.mean(optax.huber_loss(x @ params["w"] + params["b"], y.astype(x.dtype)))


def relu_network(layers: Any, batch: Any) -> jax.Array:
    x, label = batch
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean()


def relu_start(*sizes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    return [
        (rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32), np.zeros(shape[1], np.float32))
        for shape in itertools.pairwise(sizes)
    ]


def dense_quadratic(dim: int) -> Callable[[jax.Array], jax.Array]:
    matrix = np.random.default_rng(0).normal(0, dim**-0.5, (dim, dim)).astype(np.float32)
    return lambda x: jnp.sum((matrix @ x) ** 2)


def log_cosh(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.logaddexp(x, -x))


def chain(x: jax.Array) -> jax.Array:
    """Double wells, each tied to its neighbour."""
    return jnp.sum((x * x - 1) ** 2) / 8 + jnp.sum((x[1:] - x[:-1]) ** 2) / 4


def over_leaves(params: Any) -> jax.Array:
    return jnp.asarray(sum((leaf - k / 60) ** 2 for k, leaf in enumerate(params)))
