"""A loop inside one GPU kernel, in ordinary JAX.

XLA runs `lax.scan` as several launches a turn. But it compiles `lax.reduce_window` to a thread per
window, which folds the window from left to right with its accumulators in registers. With the
steps as the window, that is a run per thread. XLA does not promise the order, so each thread
checks it.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Scalars = Sequence[jax.Array]


def fold(
    step: Callable[[Scalars, Scalars], Scalars], state: Scalars, inputs: Scalars, turns: int
) -> tuple[list[jax.Array], jax.Array]:
    """`lax.scan` of a function of scalars in each lane, and whether the turns came in order.

    The arrays of `state` are over lanes, and `inputs` broadcast to (turn, lane).
    """
    size, shape = len(state), (turns, len(state[0]))

    def reducer(held: Scalars, given: Scalars) -> Scalars:
        # Accumulators all start from one value, so a lane's own start comes with its first turn.
        taken, turn = held[-1], given[-1]
        pairs = zip(given[:size], held[:size], strict=True)
        before = [lax.select(turn == 0, *pair) for pair in pairs]
        taken = lax.select((taken == turn) & (turn >= 0), turn + 1, np.int32(-1))
        return (*step(before, given[size:-1]), *held[size:-1], taken)

    turn = lax.broadcasted_iota(jnp.int32, shape, 0)
    operands = tuple(jnp.broadcast_to(x, shape) for x in (*state, *inputs, turn))
    zeros = tuple(np.zeros((), x.dtype) for x in operands)
    *after, taken = lax.reduce_window(operands, zeros, reducer, (turns, 1), (1, 1), "VALID")
    return [x[0] for x in after[:size]], taken[0] == turns
