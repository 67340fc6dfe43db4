"""From random bits to numbers.

One call of the generator gives two words, which serve two consecutive steps. So each function
here takes the number of a pair of steps, `count // 2`, and returns an array of shape (2, size).
A float64 draw refines the float32 one with further bits, so the two precisions share their noise.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adasto.random.streams import Purpose, many_words, words
from adasto.random.threefry import Words

_SPARE_ROUNDS = 19
"""Beyond log₂ of the number of rows. Each halves what a shuffle remembers of the old order."""


def normal(key: jax.Array, pair: Any, size: int, dtype: Any) -> jax.Array:
    """Standard normals by Box–Muller, with tails to 6.7 in float32 and 9.4 in float64."""
    (a, b), (low_a, low_b) = _bits(key, pair, size, dtype)
    radius = jnp.sqrt(-2 * _log(_unit(a, low_a, dtype)))
    cosine, sine = _on_circle(b, low_b, dtype)
    return _by_step(*lax.optimization_barrier((radius * cosine, radius * sine)))


def uniform(key: jax.Array, pair: Any, size: int, dtype: Any) -> jax.Array:
    """Uniform numbers on (0, 1]."""
    (a, b), (low_a, low_b) = _bits(key, pair, size, dtype)
    return _by_step(_unit(a, low_a, dtype), _unit(b, low_b, dtype))


def signs(key: jax.Array, pair: Any, size: int, dtype: Any) -> jax.Array:
    """−1 or 1, with equal probability."""
    bits, _ = _bits(key, pair, size, np.float32)
    return jnp.where(_by_step(*bits) >> 31 == 0, 1, -1).astype(dtype)


def polar(key: jax.Array, pair: Any, size: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """An exponential number and the cosine of a uniform angle, for Bailey's Student-t method."""
    # The sine would be uncorrelated with the cosine but not independent of it, so it goes unused.
    (a, b), (low_a, low_b) = _bits(key, pair, 2 * size, dtype)
    exponential = -_log(_unit(a, low_a, dtype))
    return exponential.reshape(2, size), _on_circle(b, low_b, dtype)[0].reshape(2, size)


def integers(key: jax.Array, pair: Any, index: jax.Array, bound: int) -> jax.Array:
    """Uniform integers below `bound`, one per index and step."""
    bits = _by_step(*many_words(key, Purpose.EXAMPLES, pair, index))
    if bound > 2**16:
        # The remainder favours small values by bound / 2³². One redraw squares that bias.
        again = _by_step(*words(key, Purpose.REDRAW, pair, index))
        bits = jnp.where(bits < np.uint32(2**32 % bound), again, bits)
    return lax.rem(bits, np.uint32(bound)).astype(jnp.int32)


def shuffled(key: jax.Array, epoch: Any, position: jax.Array, bound: int) -> jax.Array:
    """Entries of an epoch's random permutation of `range(bound)`, which is never stored.

    It is the swap-or-not shuffle (Hoang, Morris and Rogaway, CRYPTO 2012). Each round pairs x with
    offset − x, and a coin for each pair decides whether the two change places.
    """
    size, digits = np.uint32(bound), (bound - 1).bit_length()
    first, second = many_words(key, Purpose.SHUFFLE, epoch, 0)

    def swap_or_not(x: jax.Array, turn: int) -> jax.Array:
        word = _scramble(first + np.uint32(turn * 0x9E3779B9 % 2**32)) ^ second
        # A difference below 0 wraps round to a huge number, which `min` then passes over.
        offset = word & np.uint32(2**digits - 1)
        difference = lax.min(offset, offset - size) - x
        partner = lax.min(difference, difference + size)
        return lax.select(_scramble(lax.max(x, partner) ^ word) >= np.uint32(2**31), partner, x)

    x = position.astype(jnp.uint32)
    for turn in range(4 * math.ceil((digits + _SPARE_ROUNDS) / 4)):
        # Written out in short stretches, since XLA vectorises no rolled loop.
        x = swap_or_not(lax.optimization_barrier(x) if turn % 4 == 0 else x, turn)
    return lax.optimization_barrier(x).astype(jnp.int32)


def _scramble(word: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, in which each bit of the input affects all bits of the output."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _bits(key: jax.Array, pair: Any, size: int, dtype: Any) -> tuple[Words, Words]:
    """Two words per coordinate, and two more for float64."""

    def draw(purpose: Purpose) -> Words:
        return many_words(key, purpose, pair, lax.iota(jnp.uint32, size))

    return draw(Purpose.NOISE), draw(Purpose.LOW_BITS) if dtype == np.float64 else (None, None)


def _by_step(even: jax.Array, odd: jax.Array) -> jax.Array:
    shape = (2, *even.shape)
    first = lax.broadcasted_iota(jnp.int32, shape, 0) == 0
    return lax.select(first, jnp.broadcast_to(even, shape), jnp.broadcast_to(odd, shape))


def _fraction(low: jax.Array | None, dtype: Any) -> Any:
    return 0.5 if low is None else (low.astype(dtype) + 0.5) * 2.0**-32


def _unit(word: jax.Array, low: jax.Array | None, dtype: Any) -> jax.Array:
    return (word.astype(dtype) + _fraction(low, dtype)) * 2.0**-32


def _on_circle(word: jax.Array, low: jax.Array | None, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """A uniform point of the circle. Taylor series on half a turn vectorise; `sin` does not."""
    signed = lax.bitcast_convert_type(word, jnp.int32).astype(dtype)
    angle = (signed if low is None else signed + _fraction(low, dtype)) * (math.pi * 2.0**-32)
    square, terms = angle * angle, 11 if dtype == np.float64 else 6
    cosine = _series([(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)], square)
    sine = _series([(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)], square)
    return jnp.where(word & 1 == 0, cosine, -cosine), angle * sine


def _log(x: jax.Array) -> jax.Array:
    """The logarithm of a positive normal number. `jnp.log` spends half its time on other cases."""
    m, exponent = _split(x)
    s = (m - 1) / (m + 1)  # log m = 2 atanh(s)
    series = _series([2 / (2 * k + 1) for k in range(10 if x.dtype == np.float64 else 4)], s * s)
    return exponent.astype(x.dtype) * math.log(2) + s * series


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The m in [√½, √2) and the exponent with x = m·2^exponent, for x in float32's range."""
    bits = lax.bitcast_convert_type(x.astype(np.float32), np.int32)
    exponent = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> 23
    if x.dtype == np.float32:
        return lax.bitcast_convert_type(bits - (exponent << 23), x.dtype), exponent
    # A TPU cannot read the bits of a float64. Rounding may have taken x just over a boundary.
    m = x * lax.bitcast_convert_type((127 - exponent) << 23, np.float32).astype(x.dtype)
    is_low = m < math.sqrt(0.5)
    return jnp.where(is_low, 2 * m, m), exponent - is_low


def _series(coefficients: list[Any], x: jax.Array) -> Any:
    return functools.reduce(lambda total, term: total * x + term, coefficients[::-1])
