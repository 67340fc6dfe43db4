"""A Flax NNX model trains in adasto as in a loop of its own. Part of the install check."""

import jax
import numpy as np
import optax
from flax import nnx

import adasto


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, dropout: float = 0.0) -> None:
        self.hidden, self.output = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.dropout = nnx.Dropout(dropout)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs) -> jax.Array:
        return self.output(self.dropout(nnx.relu(self.hidden(x)), rngs=rngs))[:, 0]


def check(dropout: float) -> None:
    graph, start = nnx.split(Network(nnx.Rngs(0), dropout), nnx.Param)

    def loss(params: nnx.State, batch: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
        return optax.l2_loss(nnx.merge(graph, params)(batch[0], nnx.Rngs(key)), batch[1]).mean()

    # With one row every batch is the same, so only dropout tells two runs apart.
    row, optimizer = (np.array([[0.5, -1, 2]], "f"), np.ones(1, "f")), optax.adam(0.01)
    problem = adasto.Problem.from_data(loss, start, row, batch_size=4)
    found = adasto.simulate(problem, optimizer, steps=20, runs=8).params["output"]["kernel"][...]

    params, state = start, optimizer.init(start)
    for _ in range(20):
        updates, state = optimizer.update(jax.grad(loss)(params, row, jax.random.key(0)), state)
        params = optax.apply_updates(params, updates)
    if dropout:
        assert len(np.unique(found, axis=0)) == 8
    else:
        np.testing.assert_allclose(found[3], params["output"]["kernel"][...], atol=1e-5)


check(dropout=0.0)
check(dropout=0.5)
print(f"A Flax NNX model runs on JAX {jax.__version__}.")
