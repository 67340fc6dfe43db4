"""Lifted code computes what was traced, and only its constants tell two settings apart."""

import jax
import jax.experimental.ode
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from adasto.jaxprs.lifting import lift
from adasto.jaxprs.traced import trace

X = np.array([0.3, 1.2, 2.5], np.float32)
A = np.arange(6.0, dtype=np.float32).reshape(2, 3)


def newton(c, x):
    return lax.while_loop(lambda y: jnp.abs(y * y - x) > c / 100, lambda y: (y + x / y) / 2, x)


FUNCTIONS = {
    "arithmetic on constants": lambda c, x: x * jnp.exp(-jnp.asarray(c)) / jnp.sqrt(c * A[1]) ** 3,
    "shapes of constants": lambda c, x: (
        x @ lax.broadcast_in_dim(c * A, (3, 2), (1, 0)),
        x @ lax.reshape(c * A, (3, 2), (1, 0)),
        x @ jnp.reshape(c * A, (3, 2)),
        x[None] * jnp.stack([jnp.full(3, c), A[0]], 1).T * jnp.concatenate([c * A[:1], A[1:]]),
    ),
    "branches": lambda c, x: lax.switch(x[1].astype(int), [lambda: x, lambda: c * x, lambda: A[0]]),
    "scan": lambda c, x: lax.scan(lambda h, v: (c * h + v, h), x, A, reverse=True),
    "a loop for each entry": lambda c, x: jax.vmap(newton, (None, 0))(c, x),
    "sampling by rejection": lambda c, x: jax.vmap(lambda key: jax.random.binomial(key, 10, c / 3))(
        jax.random.split(jax.random.key(0), 4)
    ),
    "an adaptive solver": lambda c, x: jax.vmap(
        lambda y: jax.experimental.ode.odeint(lambda y, t: -c * y, y, jnp.arange(2.0), rtol=1e-4)
    )(x),
    "searches": lambda c, x: (jnp.interp(x, A[0], c * A[1]), jnp.digitize(c * x, A[0])),
    "a reduction": lambda c, x: lax.reduce(c * x, 0.0, lambda a, b: a + b + a * b, (0,)),
    "an iterative solve": lambda c, x: jax.scipy.sparse.linalg.cg(lambda u: u + c * u, x)[0],
    "complex numbers": lambda c, x: x * (1j * c) + jnp.exp(1j * c),
    "gradients": lambda c, x: jax.grad(lambda x: jax.jit(lambda: jnp.sum(jax.nn.elu(x - 1, c)))())(
        x
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_code_serves_every_setting(name):
    def lifted(c):
        return lift({"f": trace(lambda x: jax.tree.leaves(FUNCTIONS[name](c, x)), X)})

    first, second = lifted(0.7), lifted(1.0)
    assert first.key == second.key
    assert first.is_verifiable
    constants = second.signature.unpack(second.first_row().astype(np.float32), second.tables)
    found = jax.jit(first.functions()["f"].__call__)(constants, X)
    expected = jax.tree.leaves(jax.jit(lambda x: FUNCTIONS[name](1.0, x))(X))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, strict=True)


def test_code_that_differs_has_another_digest():
    functions = [
        lambda x: x - x[::-1],
        lambda x: x[::-1] - x,
        lambda x: x**2,
        lambda x: x**3,
        lambda x: x + (x > 1),
        lambda x: x + (x >= 1),
        lambda x: x[x[0].astype(int) + 1],
        lambda x: x[x[0].astype(int) + 2],
        lambda x: jax.nn.gelu(x),
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: jnp.linalg.norm(x, 1),
        lambda x: jnp.linalg.norm(x, 3),
        lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (0,)),
        lambda x: lax.reduce(x, 0.0, lambda a, b: a + b - a * b, (0,)),
    ]
    assert len({lift({"f": trace(f, X)}).key.digest for f in functions}) == len(functions)
