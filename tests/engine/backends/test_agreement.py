"""Random studies, on which the tuned back ends, the plain one and a loop by hand must agree.

The loop shares nothing with the engine but the random numbers, which it reads from another study.
"""

import functools
import itertools
import operator
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adasto
from adasto import Execution, Problem, Record, noise, power_law, simulate, sweep
from tests.cases import (
    flat,
)

STEPS, RUNS = 12, 5
SHAPES = [(), (1,), (3,), (2, 3), (9,), (130,), (4, 2, 5)]
TERMS = [
    lambda x, c: jnp.sum((x - c) ** 2),
    lambda x, c: jnp.sum(jnp.logaddexp(c * x, -x)),
    lambda x, c: jnp.sum(x**2.0 / (c + x**2)),
    lambda x, c: jax.nn.logsumexp(jnp.ravel(x) / c),
    lambda x, c: jnp.sum(jnp.cumsum(jnp.ravel(x)) ** 2) * c / x.size**2,
    lambda x, c: jnp.sum(
        jnp.tanh(np.cos(np.arange(3 * x.size)).reshape(3, -1).astype("f") @ jnp.ravel(x) * c)
    ),
    lambda x, c: jax.lax.scan(
        lambda h, v: (jnp.sin(c * h + v), None), 0 * x.sum(), jnp.ravel(x)[:5]
    )[0],
    lambda x, c: jax.lax.cond(x.sum() > 0, lambda: c * jnp.sum(x * x), lambda: jnp.sum(x**4)),
    lambda x, c: jax.checkpoint(jax.jit(lambda x: jnp.sum(jax.nn.gelu(c * x))))(x),
]
BEFORE = [
    optax.identity(),
    optax.clip(1.0),
    optax.clip_by_global_norm(2.0),
    optax.zero_nans(),
    optax.add_decayed_weights(0.1),
]
CORES = [
    optax.sgd,
    lambda rate: optax.sgd(rate, momentum=1 - 5 * rate, nesterov=True),
    lambda rate: optax.sgd(optax.cosine_decay_schedule(rate, STEPS)),
    lambda rate: optax.adam(rate, eps=0.01),
    lambda rate: optax.rmsprop(power_law(rate, 0.5), eps=0.01),
    optax.adagrad,
    adasto.annealed,
    lambda rate: adasto.adaptive(power_law(rate, 0.6), 1, 1),
]
AROUND = [
    lambda inner: inner,
    lambda inner: optax.apply_if_finite(inner, 3),
    lambda inner: optax.chain(inner, optax.ema(0.5)),
    lambda inner: adasto.growing_batch(inner, 2),
]


class Case:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)

        def pick(options):
            return options[rng.integers(len(options))]

        self.x64, self.on_data, self.stops = (
            rng.random() < 0.25,
            rng.random() < 0.5,
            rng.random() < 0.5,
        )
        dtypes = [np.float64, np.float32] if self.x64 else [np.float32]
        self.init = {
            f"p{k}": rng.normal(size=pick(SHAPES)).astype(pick(dtypes))
            for k in range(rng.integers(1, 4))
        }
        self.terms = {name: pick(TERMS) for name in self.init}
        self.data, self.batch_size = (
            rng.normal(size=(pick([7, 300]), pick([2, 8, 33]))).astype("f"),
            pick([1, 4]),
        )
        self.before, self.core, self.around = pick(BEFORE), pick(CORES), pick(AROUND)
        self.grid = {"rate": rng.uniform(0.01, 0.08, pick([1, 2, 7])), "c": rng.uniform(0.5, 2, 2)}
        self.cell = {name: float(pick(values)) for name, values in self.grid.items()}

    def loss(self, c, params, rows=None):
        total = sum(self.terms[name](x, c) for name, x in params.items())
        if rows is None:
            return total
        return total + jnp.mean(jnp.sin(rows @ jnp.resize(params["p0"], rows.shape[1]) / 3))

    def build(self, rate, c):
        loss = functools.partial(self.loss, c)
        if self.on_data:
            problem = Problem.from_data(loss, self.init, self.data, self.batch_size)
        else:
            problem = Problem(loss, self.init, noise.gaussian())
        return problem, self.around(optax.chain(self.before, self.core(rate)))

    def draws(self):
        """Over (run, step, ...): each batch's row numbers, or each step's noise."""
        remember = optax.GradientTransformation(
            optax.tree.zeros_like, lambda g, *_: (optax.tree.zeros_like(g), g)
        )
        problem = Problem(flat, self.init, noise.gaussian())
        if self.on_data:
            numbers = np.arange(len(self.data), dtype=float)
            problem = Problem.from_data(
                jnp.vdot, np.zeros(self.batch_size), numbers, self.batch_size
            )
        record = Record({"x": lambda state: state.opt_state}, at=range(1, STEPS + 1))
        found = simulate(problem, remember, steps=STEPS, runs=RUNS, record=record).metrics
        return (
            found["x"].astype(int)
            if self.on_data
            else {name: found[f"x.{name}"] for name in self.init}
        )

    def by_hand(self):
        """The parameters over (run, step, ...)."""
        loss, optimizer = functools.partial(self.loss, self.cell["c"]), self.build(**self.cell)[1]

        @jax.jit
        def step(params, state, drawn):
            if self.on_data:
                grad = jax.grad(loss)(params, jnp.asarray(self.data)[drawn])
            else:
                grad = optax.tree.add(jax.grad(loss)(params), drawn)
            updates, state = optimizer.update(grad, state, params)
            return optax.apply_updates(params, updates), state

        draws, path = self.draws(), []
        for run in range(RUNS):
            params, state = self.init, optimizer.init(self.init)
            for count in range(STEPS):
                params, state = step(
                    params, state, jax.tree.map(operator.itemgetter((run, count)), draws)
                )
                path.append(params)
        return jax.tree.map(lambda *x: np.stack(x).reshape(RUNS, STEPS, *x[0].shape), *path)


@pytest.mark.parametrize(
    "seed",
    [
        0,
        *(
            pytest.param(k, marks=pytest.mark.slow)
            for k in range(1, int(os.environ.get("CASES", 20)))
        ),
    ],
)
def test_a_random_study(seed):
    case = Case(seed)

    def distance(params):
        return sum(((params[name] - x) ** 2).sum() for name, x in case.init.items())

    def close(found, expected):
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, rtol=3e-4, atol=3e-5), found, expected
        )

    with jax.enable_x64(case.x64):
        path = case.by_hand()
        ends, stop = np.full(RUNS, STEPS), None
        if case.stops:
            # A level in the widest gap, so that rounding cannot decide who crosses it.
            far = np.asarray(jax.vmap(jax.vmap(distance))(path))
            middle = np.sort(far, axis=None)[far.size // 3 : -3]
            level = middle[(gap := np.diff(middle).argmax()) : gap + 2].mean()
            ends = np.where((far > level).any(axis=1), (far > level).argmax(axis=1) + 1, STEPS)
            stop = lambda state: distance(state.params) > level  # noqa: E731
        expected = jax.tree.map(lambda x: x[np.arange(RUNS), ends - 1], path)
        losses = jax.vmap(
            lambda x: case.loss(case.cell["c"], x, case.data if case.on_data else None)
        )(expected)
        options = {"steps": STEPS, "runs": RUNS, "stop": stop, "record": Record(at=[5, STEPS])}
        tuned, accelerated, plain = (
            simulate(*case.build(**case.cell), **options, execution=Execution(plan=plan))
            for plan in ("cpu", "accelerator", "plain")
        )
        either = Execution(plan="accelerator" if seed % 3 == 1 else None)
        grid = sweep(case.build, case.grid, **options, execution=either)
        for result in (tuned, accelerated, plain, grid.cell(**case.cell)):
            np.testing.assert_array_equal(result.ended_at, ends)
            np.testing.assert_array_equal(result.status, plain.status)
            assert optax.tree.dtype(result.params, "highest") == optax.tree.dtype(
                expected, "highest"
            )
            close((result.params, result.metrics["loss"][:, -1]), (expected, losses))
            close(result.metrics, plain.metrics)
        for rate, c in itertools.product(*(x.tolist() for x in case.grid.values())):
            alone = simulate(*case.build(rate, c), **options)
            close(grid.cell(rate=rate, c=c).params, alone.params)
