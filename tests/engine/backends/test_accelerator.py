"""The accelerator's loops, on whatever device there is, against the plain back end."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adasto
from adasto import Execution, Problem, Record, Status, explain, simulate, sweep
from adasto.engine.backends import compiled
from adasto.engine.backends.tuned.accelerator import tuning, window
from adasto.engine.backends.tuned.accelerator.scalars import NotScalar, written_out
from adasto.jaxprs.traced import types_of
from tests.cases import assert_same_result, noisy_bowl

ACCELERATOR, PLAIN = Execution(plan="accelerator"), Execution(plan="plain")
FUSED, STEPWISE = "accelerator, many steps to a kernel", "accelerator, step by step"
WELL = adasto.landscapes.well()


def assert_close(found, expected):
    np.testing.assert_array_equal(found.ended_at, expected.ended_at)
    np.testing.assert_array_equal(found.status, expected.status)
    for a, b in zip(
        *(jax.tree.leaves((x.params, x.opt_state, x.metrics)) for x in (found, expected)),
        strict=True,
    ):
        np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=1e-3, atol=1e-4)


def test_a_fold_is_a_scan():
    rng = np.random.default_rng(0)
    start, terms = rng.integers(9, size=5), rng.integers(9, size=(7, 5))
    fold = jax.jit(lambda x, t: window.fold(lambda x, t: [3 * x[0] - t[0]], [x], [t], 7))
    (found,), in_order = fold(start, terms)
    for term in terms:
        start = 3 * start - term
    np.testing.assert_array_equal(found, start)
    assert in_order.all()


@pytest.mark.parametrize("order", ["backwards", "in halves"])
def test_steps_out_of_order_are_an_error(monkeypatch, order):
    reduce_window = jax.lax.reduce_window

    def reordered(operands, zeros, reducer, size, *rest):
        if order == "backwards":
            return reduce_window(tuple(x[::-1] for x in operands), zeros, reducer, size, *rest)
        halves = reduce_window(operands, zeros, reducer, *[(size[0] // 2, 1)] * 2, "VALID")
        return reduce_window(halves, zeros, reducer, (2, 1), *rest)

    monkeypatch.setattr(jax.lax, "reduce_window", reordered)
    jax.clear_caches()
    with pytest.raises(RuntimeError, match="in order"):
        simulate(noisy_bowl(), optax.sgd(0.1), steps=9, runs=3, execution=ACCELERATOR)
    jax.clear_caches()


OPERATIONS = {
    "moves": lambda a, x: jnp.roll(x, 1, 1)[::-1] + jnp.stack([a[1], x[0]]) + x.T.reshape(2, 3),
    "pads": lambda a, x: jax.lax.pad(x[:, ::2], a[0, 0], [(-1, 1, 0), (0, 0, 1)]),
    "splits": lambda a, x: jnp.hstack(jnp.split(x, [1], 1)[::-1]) * jnp.unstack(x, axis=1)[2][0],
    "sums": lambda a, x: x.max(0)[None] * x.sum(1)[:, None] - x.prod() + (x > a).any(),
    "products": lambda a, x: (x @ a.T) @ x + jnp.einsum("ij,ij->i", x, a)[:, None],
    "batched": lambda a, x: jnp.einsum("ji,ki->ikj", x, a).reshape(3, 4)[:, 1:3].T,
    "branches": lambda a, x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jax.jit(jax.nn.relu), x),
    "made ahead": lambda a, x: x * jnp.sort(a) + jnp.cumsum(2 * a, 1) + jnp.arange(3)[None],
    "a gradient": lambda a, x: jax.grad(lambda x: jax.nn.logsumexp(x[0] * x[1, 2]) ** 2)(x),
    "indices": lambda a, x: x.at[0, 1].set(x[1, 2]).at[:, np.array([2, 2])].add(x[:, :2] * a[0, 0]),
    "chosen ahead": lambda a, x: x[a.argmax(0)[:2]] * jnp.take(x[0], a.argmin() + 9, fill_value=2),
    "their gradient": lambda a, x: jax.grad(lambda x: x[0, np.array([2, 0, 2])] @ x[1])(x),
    "running sums": lambda a, x: (
        jax.lax.cumsum(x, 1, reverse=True) + jnp.tile(jnp.cumsum(x[0]), (2, 1))
    ),
    "a diagonal": lambda a, x: x * jnp.trace(jnp.diag(x[0]) @ x.T @ x),
    "16 bits": lambda a, x: (
        ((300 * x).astype("f2") @ (300 * jnp.stack([x[1, 1], -x[1, 0], 0])).astype("f2")).astype(
            "f"
        )[1]
        + x
    ),
    "no state": lambda a, x: a,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_written_out_operations_equal_jaxs(name):
    a, x = np.random.default_rng(1).normal(size=(2, 2, 3)).astype("f")
    function = OPERATIONS[name]
    recurrence = written_out(lambda a, x: [function(a, *x)], *types_of((a, [x])), most=2000)

    @jax.jit
    def by_numbers(a, x):
        ahead = recurrence.ahead(a)
        loaded = [jnp.ravel(ahead[array])[index] for array, index in recurrence.loads]
        return jnp.array(recurrence.step(jnp.unstack(x.ravel()), loaded)).reshape(x.shape)

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(function)(a, x)
    np.testing.assert_allclose(by_numbers(a, x), expected, rtol=1e-5, atol=1e-6)


def test_a_step_that_cannot_be_written_out_says_why():
    x = [jax.ShapeDtypeStruct((9,), "f")]
    with pytest.raises(NotScalar, match="sort"):
        written_out(lambda _, x: [jnp.sort(x[0])], None, x, 1000)
    with pytest.raises(NotScalar, match="over 20 operations"):
        written_out(lambda _, x: [x[0] * x[0].sum()], None, x, 20)


def every_third(inner):
    return optax.MultiSteps(inner, 3).gradient_transformation()


STUDIES = {
    "adam, stopped": (WELL, optax.adam(0.05), lambda s: s.params[0] > 1, FUSED),
    "paired rows": (adasto.landscapes.well(9), optax.adam(0.05), lambda s: s.params[0] > 1, FUSED),
    "annealed": (WELL, adasto.annealed(0.1), None, FUSED),
    "a counter that wraps": (WELL, every_third(optax.adam(0.05)), None, FUSED),
    "some diverge": (
        Problem(lambda x: jnp.sum(x**4), lambda key: jax.random.normal(key, (1,))),
        optax.sgd(0.25),
        None,
        FUSED,
    ),
    "data and dropout": (
        Problem.from_data(
            lambda w, x, key: jnp.mean((x @ (w * jax.random.bernoulli(key, 0.8, (3,))) - 1) ** 2),
            np.zeros(3),
            np.random.default_rng(0).normal(size=(50, 3)),
            2,
        ),
        optax.sgd(optax.cosine_decay_schedule(0.05, 900)),
        None,
        FUSED,
    ),
    "noise of the optimizer": (WELL, optax.noisy_sgd(0.01, key=0), lambda s: s.step > 99, STEPWISE),
    "wide": (adasto.landscapes.quadratic(300), optax.adam(0.01), None, STEPWISE),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (k > 0)) for k, x in enumerate(STUDIES)]
)
def test_many_chunks_equal_the_plain_loop(name, capsys):
    problem, optimizer, stop, backend = STUDIES[name]
    metrics = {"x": lambda s: s.params[0], "total": adasto.running_sum(lambda s: s.step % 3)}
    size = {"steps": 2501, "runs": 21, "stop": stop, "record": Record(metrics, [1, 7, 1024, 2049])}
    assert explain(problem, optimizer, **size, execution=ACCELERATOR).backend == backend
    assert backend in capsys.readouterr().out
    assert_close(*(simulate(problem, optimizer, **size, execution=x) for x in (ACCELERATOR, PLAIN)))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 300])
def test_where_calls_end_changes_no_bit(monkeypatch, dim):
    job = adasto.landscapes.well(dim=dim), optax.adam(0.05)
    size = {"steps": 301, "runs": 1024 // dim, "record": None, "execution": ACCELERATOR}
    whole = simulate(*job, **size)
    for stride in (3, 37):
        fixed = property(lambda _, stride=stride: stride, lambda *_: None)
        monkeypatch.setattr(compiled.CompiledKernel, "stride", fixed, raising=False)
        assert_same_result(simulate(*job, **size), whole)


@pytest.mark.slow
def test_cells_with_a_stop_share_a_kernel():
    def build(rate):
        return WELL, optax.sgd(rate)

    size = {"steps": 200, "runs": 9, "stop": lambda s: (s.params[0] > 1) & (s.params[0] < 9)}
    found, expected = (
        sweep(build, {"rate": [1e-3, 0.02, 0.1]}, **size, execution=x) for x in (ACCELERATOR, PLAIN)
    )
    assert {Status.COMPLETED, Status.STOPPED} <= set(found.status.ravel())
    assert_close(found, expected)


@pytest.fixture
def calls(monkeypatch):
    """Per call to the device: the live runs, the steps, and the slots sent back."""
    seen, advance = [], compiled.CompiledKernel.advance

    def spy(self, tables, settings, block, route):
        after, values = advance(self, tables, settings, block, route)
        lanes = np.asarray(block.status) >= 0
        tiles = lanes.reshape(-1, self.shape.width).any(axis=1).sum()
        seen.append((tiles * self.shape.width, route[-1] - route[0], route[3], values))
        return after, values

    monkeypatch.setattr(compiled.CompiledKernel, "advance", spy)
    return seen


@pytest.mark.slow
def test_stopped_runs_stop_costing(monkeypatch, calls):
    """Nine runs in ten stop at once, and all the tiles have some of the rest."""
    monkeypatch.setattr(tuning, "FUSED_LANES", 256)
    monkeypatch.setattr("adasto.engine.host.driver._ROUND_SECONDS", 0)
    problem = Problem(lambda x: 0 * x, jax.random.uniform)
    size = {"steps": 20_000, "runs": 8192, "record": None, "execution": ACCELERATOR}
    result = simulate(problem, optax.sgd(1.0), stop=lambda s: s.params > 0.1, **size)
    assert sum(lanes * steps for lanes, steps, *_ in calls) < 1.4 * result.ended_at.sum()


@pytest.mark.slow
def test_a_million_runs_send_back_only_what_they_recorded(calls):
    problem = Problem(jnp.square, 1.0)
    simulate(problem, optax.sgd(0.1), steps=2, runs=2**20, execution=ACCELERATOR)
    assert all(x.shape[2] <= max(1, recorded) for *_, recorded, values in calls for x in values)


def test_a_callback_sees_no_step_beyond_the_last():
    rates = np.full(10, 0.01, "f")

    def schedule(count):
        like = jax.ShapeDtypeStruct((), "f")
        return jax.pure_callback(
            lambda n: rates[np.asarray(n)], like, count, vmap_method="expand_dims"
        )

    result = simulate(noisy_bowl(), optax.sgd(schedule), steps=10, runs=4, execution=ACCELERATOR)
    assert (result.status == Status.COMPLETED).all()


def test_dense_checkpoints_shorten_the_turns():
    job = {"steps": 5000, "runs": 1, "record": Record(at=range(5000)), "execution": ACCELERATOR}
    assert explain(noisy_bowl(), optax.sgd(0.1), **job).steps_per_look <= 16


def test_explain_says_why_the_plain_back_end_runs(compilations):
    equinox = pytest.importorskip("equinox")
    problem = Problem(lambda x: equinox.error_if(x, x > 9, "far") ** 2, 1.0)
    found = explain(problem, optax.sgd(0.1), steps=5, runs=3)
    assert found.backend == "plain jax.vmap"
    assert "unvmap_any" in found.obstacle
    figures = found.compiled.memory_analysis()
    assert found.memory >= figures.temp_size_in_bytes + figures.output_size_in_bytes > 0
    job = {"problem": noisy_bowl(), "optimizer": optax.sgd(0.1), "steps": 5, "runs": 3}
    assert explain(**job).obstacle is None
    compilations.clear()
    simulate(**job)
    assert not compilations
