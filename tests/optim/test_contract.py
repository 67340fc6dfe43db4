"""Every optimizer, through what optax asks of its own and through the known pitfalls."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adasto
from adasto import power_law, theory
from tests.cases import output_of, python, train

# Each takes a learning rate, and descends.
READY = {"annealed": adasto.annealed, "adagrad": adasto.adagrad, "rmsprop": adasto.rmsprop}
ADAPTIVE = READY | {
    "adaptive": lambda rate: adasto.adaptive(rate, power_law(0.5, 0.5), 0.5),
    "two_time_scale": lambda rate: adasto.two_time_scale(rate, power_law(0.5, 0.6)),
    "scale_by_adaptive": lambda rate: optax.chain(
        adasto.scale_by_adaptive(rate, 1, 0.5), optax.scale(-0.1)
    ),
    "classical": lambda rate: adasto.classical(rate, adasto.rising_beta2(0.5, 0.7)),
    "unlagged": lambda rate: adasto.classical(rate, 0.999, lagged=False),
}
ALL = ADAPTIVE | {
    "growing_batch": lambda rate: adasto.growing_batch(adasto.annealed(rate), power_law(1, -0.2)),
    "random_iterate": lambda rate: optax.chain(adasto.adagrad(rate), adasto.random_iterate(1)),
}


def each(optimizers):
    return pytest.mark.parametrize("make", optimizers.values(), ids=optimizers)


PARAMS = {"a": jnp.array([1.0, -2.0]), "b": jnp.array(0.5)}


def descend(optimizer, params=PARAMS, steps=4, wrap=lambda update: update, **extra):
    """A few steps on a bowl, checking that no type changes."""
    state, update = optimizer.init(params), wrap(optimizer.update)
    for _ in range(steps):
        updates, new_state = update(params, state, params, **extra)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
        assert jax.tree.map(jax.typeof, new_state) == jax.tree.map(jax.typeof, state)
        params, state = optax.apply_updates(params, updates), new_state
    return params


def parabola(x):
    return jnp.sum((x - jnp.array([1, -1, 1])) ** 2)


def rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


@pytest.mark.parametrize(
    "optimizer",
    [adasto.annealed(0.1), adasto.adagrad(1.0), adasto.rmsprop(5e-3)],
    ids=["annealed", "adagrad", "rmsprop"],
)
@pytest.mark.parametrize(
    ("loss", "start", "end"),
    [(parabola, [-1.0, 10, 1], [1, -1, 1]), (rosenbrock, [0.0, 0], [1, 1])],
)
def test_converges_as_optax_requires(optimizer, loss, start, end):
    def step(_, carry):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = jnp.array(start)
    found = jax.lax.fori_loop(0, 30_000, step, (start, optimizer.init(start)))[0]
    np.testing.assert_allclose(found, end, rtol=0, atol=3e-2)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_every_optimizer(self):
        for make in ALL.values():
            found = descend(make(0.1), steps=2, wrap=self.variant)
            chex.assert_trees_all_close(found, descend(make(0.1), steps=2), rtol=1e-5)
            assert optax.tree.norm(found) < optax.tree.norm(PARAMS)


@each(ALL)
def test_is_traced_once(make):
    chex.clear_trace_counter()
    descend(
        make(0.1), PARAMS["a"], wrap=lambda update: jax.jit(chex.assert_max_traces(update, n=1))
    )


@pytest.mark.slow
@each(ALL)
@pytest.mark.parametrize("x64", [False, True])
def test_settings_of_any_scalar_type(make, x64):
    with jax.enable_x64(x64):
        params = {
            "single": jnp.ones(2, jnp.float32),
            "widest": jnp.ones(2),
            "half": jnp.ones(2, jnp.bfloat16),
        }
        rates = [1, 1.0, np.float64(1), np.int64(1), jnp.float32(1), jnp.array(1), lambda count: 1]
        first, *others = (descend(make(rate), params, steps=2) for rate in rates)
        for other in others:
            chex.assert_trees_all_close(first, other, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@each(ALL)
def test_a_traced_rate(make):
    both = jax.jit(jax.vmap(lambda rate: descend(make(rate))["a"]))(jnp.array([0.1, 0.2]))
    np.testing.assert_allclose(both[1], descend(make(0.2))["a"], rtol=1e-5)
    with jax.enable_x64(True):
        final = jax.jit(lambda rate: descend(make(rate), jnp.array([1.0, -2]), 3).sum())
        slope = (final(0.1 + 1e-6) - final(0.1 - 1e-6)) / 2e-6
        np.testing.assert_allclose(jax.grad(final)(0.1), slope, rtol=1e-4)


@each(ALL)
def test_complex_leaves_use_the_modulus(make):
    mixed = descend(make(0.1), {"z": jnp.array([3 + 4j]), "x": jnp.array([2.0])})
    real = descend(make(0.1), {"z": jnp.array([5.0]), "x": jnp.array([2.0])})
    np.testing.assert_allclose(mixed["z"], real["z"] * (0.6 + 0.8j), rtol=1e-5)
    np.testing.assert_allclose(mixed["x"], real["x"], rtol=1e-5)


@each(ALL)
def test_counts_saturate(make):
    optimizer = make(power_law(0.1, 0.5))
    state = jax.tree_util.tree_map_with_path(
        lambda path, x: (
            x + (2**31 - 2) if str(path[-1]) in (".count", ".seen", ".gradient_step") else x
        ),
        optimizer.init(PARAMS),
    )
    for _ in range(3):
        updates, state = optimizer.update(PARAMS, state, PARAMS)
        chex.assert_tree_all_finite((updates, state))
    assert all(x.min() >= 0 for x in jax.tree.leaves(state) if x.dtype == jnp.int32)


@pytest.mark.slow
@each(ALL)
def test_optax_wrappers(make):
    alone = descend(make(0.1), {"a": PARAMS["a"]})["a"]
    masked = descend(optax.masked(make(0.1), {"a": True, "b": False}))
    split = descend(optax.partition({0: make(0.1), 1: optax.set_to_zero()}, {"a": 0, "b": 1}))
    holes = descend(make(0.1), {"a": PARAMS["a"], "b": None}, value=1.0, unheard_of=2)
    for found in (masked, split, holes):
        np.testing.assert_allclose(found["a"], alone, rtol=1e-6)
    assert descend(make(0.1), {}) == {}
    chained = optax.chain(optax.clip_by_global_norm(99), make(0.1), optax.scale(1))
    for wrapped in (chained, optax.apply_if_finite(make(0.1), 1), optax.MultiSteps(make(0.1), 1)):
        chex.assert_trees_all_close(descend(wrapped, wrap=jax.jit), descend(make(0.1)), rtol=1e-5)


@each(ALL)
def test_tree_map_params(make):
    optimizer = make(0.1)
    marked = optax.tree_map_params(optimizer, lambda _: "param", optimizer.init(PARAMS))
    assert jax.tree.leaves(marked).count("param") in (4, 6)


@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (adasto.annealed, {}),
        (adasto.adagrad, {"learning_rate": 0.1}),
        (adasto.rmsprop, {"learning_rate": power_law(0.1, 0.5), "lagged": False}),
        (adasto.classical, {"alpha": 0.1, "beta2": adasto.rising_beta2(0.5, 0.5)}),
        (adasto.adaptive, {"gamma": power_law(0.1, 0.6), "p": 1, "q": 1}),
        (adasto.scale_by_adaptive, {"gamma": 0.1, "p": 1, "q": 1}),
        (adasto.two_time_scale, {"gamma_theta": 0.1, "gamma_w": 0.2}),
    ],
)
def test_inject_hyperparams(factory, settings):
    injected = optax.inject_hyperparams(factory)(**settings)
    chex.assert_trees_all_close(
        descend(injected, wrap=jax.jit), descend(factory(**settings)), rtol=1e-5
    )


@pytest.mark.slow
def test_sharded_parameters():
    code = """
        import jax
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        import jax.numpy as jnp, numpy as np
        from tests.optim.test_contract import ALL
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            mesh = jax.make_mesh((2,), ("x",), (kind,))
            plain = jnp.arange(8.0)
            params = jax.device_put(plain, jax.NamedSharding(mesh, jax.P("x")))
            for make in ALL.values():
                optimizer = make(0.1)
                expected = optimizer.update(plain, optimizer.init(plain), plain)[0]
                with jax.set_mesh(mesh):
                    first = optimizer.init(params)
                    updates, state = jax.jit(optimizer.update)(params, first, params)
                np.testing.assert_allclose(updates, expected, rtol=1e-6)
                for leaf in jax.tree.leaves((updates, first, state)):
                    assert leaf.shape != (8,) or leaf.sharding.is_equivalent_to(params.sharding, 1)
    """
    output_of(python(code))


@each(READY)
@pytest.mark.parametrize(
    "grads",
    [[[0, 0]] + [[1, 1]] * 9, [[1e-12, 1e-12]] + [[1, 1]] * 9, [[1, 0]] * 1000 + [[1, 1]] * 9],
    ids=["zero first", "tiny first", "a coordinate wakes"],
)
def test_steps_are_of_ordinary_size(make, grads):
    steps = -train(make(0.01), np.array(grads, "f"))[0]
    assert steps.min() >= 0
    assert steps.max() <= 0.0317
    assert steps[-9:, 1].min() > 1e-3


@each(ADAPTIVE)
def test_bfloat16_keeps_an_accurate_accumulator(make):
    updates, state = train(make(0.1), jnp.ones((2000, 1), jnp.bfloat16))
    with jax.enable_x64(True):
        exact = train(make(0.1), jnp.ones((2000, 1)))[1]
    assert updates.dtype == jnp.bfloat16
    np.testing.assert_allclose(theory.second_moment(state), theory.second_moment(exact), rtol=1e-5)


@each(ADAPTIVE)
def test_holds_no_more_state_than_adam(make):
    def size(optimizer):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(optimizer.init(jnp.ones(10))))

    assert size(make(0.1)) <= size(optax.adam(0.1))


@each(ALL)
def test_a_negative_rate_is_named(make):
    with pytest.raises(
        ValueError, match=r"(learning_rate|gamma|gamma_theta|alpha) must not be neg"
    ):
        make(-0.1)
