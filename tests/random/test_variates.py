"""The generator: known answers, distributions with their tails, and independence."""

import math

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import adasto
from adasto.random import variates
from adasto.random.streams import Purpose, run_key, seed_words, words
from adasto.random.threefry import threefry
from tests.cases import assert_mean, kicks

KEY = run_key(seed_words(3), 5)


def u32(*values):
    return tuple(np.array([value], np.uint32) for value in values)


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
    ],
)
def test_known_answers(key, counter, answer):
    assert threefry(u32(*key), u32(*counter)) == u32(*answer)
    assert jax.jit(threefry)(u32(*key), u32(*counter)) == u32(*answer)


@given(st.lists(st.integers(0, 2**32 - 1), min_size=4, max_size=4))
def test_equals_the_threefry_of_jax(values):
    key, counter = np.array(values, np.uint32).reshape(2, 2)
    ours = np.concatenate(threefry(u32(*key), u32(*counter)))
    np.testing.assert_array_equal(ours, jax.extend.random.threefry_2x32(key, counter))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-13)])
def test_normals_equal_box_muller_in_numpy(dtype, tolerance):
    index = np.arange(20_000)
    a, b = (np.asarray(x) for x in words(KEY, Purpose.NOISE, 7, index))
    low = [(np.asarray(x) + 0.5) / 2**32 for x in words(KEY, Purpose.LOW_BITS, 7, index)]
    radius = np.sqrt(-2 * np.log((a + low[0]) / 2**32))
    angle = (b.view(np.int32) + low[1]) * np.pi / 2**32
    expected = radius * np.array([np.where(b & 1, -1, 1) * np.cos(angle), np.sin(angle)])
    with jax.enable_x64(True):
        ours = np.asarray(variates.normal(KEY, 7, len(index), np.dtype(dtype)))
    assert ours.dtype == dtype
    # A small radius magnifies the rounding of a uniform number near 1.
    np.testing.assert_allclose(ours[:, radius > 0.05], expected[:, radius > 0.05], atol=tolerance)


@pytest.mark.slow
def test_normal_tails_in_400_million_draws():
    limits = np.array([2.0, 3, 4, 5, 5.5], np.float32)

    def counts(pair):
        z = variates.normal(KEY, pair, 100_000, np.float32)
        return jnp.array([[jnp.sum(sign * z > x) for x in limits] for sign in (-1, 1)])

    found = np.asarray(jax.lax.map(counts, jnp.arange(2000))).sum(axis=0)
    expected = 4e8 * scipy.stats.norm.sf(limits)
    assert np.all(np.abs(found - expected) < 4 * np.sqrt(expected))


def test_the_radius_has_32_bits():
    smallest = variates._unit(jnp.zeros((), jnp.uint32), None, np.float32)
    assert np.sqrt(-2 * np.log(smallest)) > 6.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "law"),
    [
        (adasto.noise.gaussian(2.0), scipy.stats.norm(0, 2)),
        (adasto.noise.uniform(2.0), scipy.stats.uniform(-(12**0.5), 2 * 12**0.5)),
        (adasto.noise.student_t(2.0, df=3), scipy.stats.t(3, 0, 2)),
        (adasto.noise.student_t(1.0, df=0.7), scipy.stats.t(0.7)),
        (adasto.noise.custom(lambda key, x: jax.random.laplace(key, x.shape)), scipy.stats.laplace),
    ],
    ids=["gaussian", "uniform", "student", "heavier student", "custom"],
)
def test_laws_and_their_independence(noise, law):
    draws = kicks(noise, dim=3, steps=4, runs=100_000)
    assert scipy.stats.kstest(draws.ravel(), law.cdf).pvalue > 1e-3
    assert_mean(np.abs(draws.ravel()) > law.isf(1e-4), 2e-4)
    other_seed = kicks(noise, dim=3, steps=4, runs=100_000, seed=1)
    # Steps and coordinates, the next run, and the same or the next run of the next seed.
    columns = [x.reshape(len(x), -1) for x in (draws, other_seed)]
    table = law.cdf(np.hstack([part for x in columns for part in (x[:-1], x[1:])]))
    # Sizes as well as values: two normals that share a radius are uncorrelated.
    correlations = np.corrcoef(np.hstack([table, np.abs(table - 0.5)]).T)
    assert np.abs(correlations - np.eye(len(correlations))).max() < 4.8 / np.sqrt(len(table))


def test_rademacher():
    draws = kicks(adasto.noise.rademacher(0.5), dim=2, steps=2, runs=40_000).reshape(-1, 4)
    assert set(np.unique(draws)) == {-0.5, 0.5}
    patterns = np.bincount((draws > 0) @ [1, 2, 4, 8])
    assert scipy.stats.chisquare(patterns).pvalue > 1e-3


def test_seeds_use_all_their_bits():
    seeds = [0, 1, 2**32, 2**32 + 1, 2**63 - 1]
    firsts = {kicks(adasto.noise.gaussian(), runs=1, seed=seed).item() for seed in seeds}
    assert len(firsts) == len(seeds)


@pytest.mark.parametrize("bound", [1, 7, 569, 1_600_000_000])
def test_integers_are_uniform(bound):
    drawn = np.asarray(variates.integers(KEY, 0, jnp.arange(10_000), bound)).ravel()
    assert 0 <= drawn.min() <= drawn.max() < bound
    # At the largest bound a plain remainder gives 0.77 for 0.68; a redraw leaves 0.71.
    cut = 2**32 % bound if bound > 2**16 else bound // 2
    assert abs(np.mean(drawn < cut) - cut / bound) < (0.035 if bound > 2**16 else 0.012)


@pytest.mark.parametrize("bound", [1, 2, 5, 16, 17, 569])
def test_shuffles_are_uniform_permutations(bound):
    orders = shuffles(bound, 3000)
    assert (np.sort(orders) == np.arange(bound)).all()
    if bound > 1:
        assert scipy.stats.chisquare(np.bincount(orders[:, 0], minlength=bound)).pvalue > 1e-3
        assert_mean(orders[:, 0] < orders[:, 1], 0.5)


def shuffles(bound, epochs):
    shuffle = jax.vmap(lambda epoch: variates.shuffled(KEY, epoch, jnp.arange(bound), bound))
    return np.asarray(jax.jit(shuffle)(jnp.arange(epochs)))


@pytest.mark.parametrize("bound", [3, 4, 5, 6, 7])
def test_every_order_of_a_few_rows_is_equally_likely(bound):
    _, counts = np.unique(shuffles(bound, 200_000) @ bound ** np.arange(bound), return_counts=True)
    assert len(counts) == math.factorial(bound)
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("bound", [7, 32, 33])
def test_shuffles_have_no_parity_and_forget_who_was_next_to_whom(bound):
    orders = shuffles(bound, 100_000)
    inversions = sum(np.sum(orders[:, :k] > orders[:, k, None], axis=1) for k in range(bound))
    assert_mean(inversions % 2, 0.5)
    for first, second in (orders[:, :2].T, orders[:, [0, bound // 2]].T):
        pairs = np.bincount(first * bound + second, minlength=bound**2).reshape(bound, bound)
        assert scipy.stats.chisquare(pairs[~np.eye(bound, dtype=bool)]).pvalue > 1e-3
