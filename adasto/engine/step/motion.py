"""Flags, one byte per coordinate, that note where rounding or underflow may have mattered."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The values are stored in snapshots.
PUSHED, MOVED = 1, 2
"""In the second half of the study, the coordinate got an update; it changed."""
UNWATCHED = 4
"""One of those happened before the study was extended, perhaps in its new second half."""
UNDERFLOWED = 8
"""It came near the smallest float, and has not since jumped clear of it in one go."""
_EARLY = 16
"""Times PUSHED and MOVED: the same, in the first steps."""
_TINY = 64
"""It was near the smallest float when last sampled."""
SECOND_HALF = PUSHED | MOVED | UNWATCHED

_EARLY_STEPS, _SAMPLE_EVERY = 32, 16
_UNDERFLOW_MARGIN = 2.0**26
"""Updates underflow before the parameter does, by the learning rate's factor."""
_JUMP = 2.0**60
"""Growth by this much between two samples comes from an added term, which erases the past."""


def note(flags: jax.Array, update: jax.Array, moved: jax.Array, is_watched: Any) -> jax.Array:
    """Add a step of the second half."""
    return jnp.where(is_watched, flags | _step_flags(update, moved), flags)


def note_for_stop(
    flags: jax.Array, new: jax.Array, update: jax.Array, moved: jax.Array, step: Any, half: Any
) -> jax.Array:
    """As `note`, with what only the verdict on a `stop` needs. Most steps skip all of it."""
    is_early, is_sampled = step <= _EARLY_STEPS, step & (_SAMPLE_EVERY - 1) == 0
    noted = note(flags, update, moved, step > half)
    noted = jnp.where(is_early, noted | _EARLY * _step_flags(update, moved), noted)
    noted = jnp.where(is_sampled, note_underflow(noted, new), noted)
    return jnp.where(is_early | is_sampled | (step > half), noted, flags)


def is_stuck(flags: Any) -> Any:
    """Pushed and never moved, through the second half."""
    return flags & SECOND_HALF == PUSHED


def was_stuck_at_first(flags: Any) -> Any:
    return flags & _EARLY * (PUSHED | MOVED) == _EARLY * PUSHED


def has_underflowed(flags: Any) -> Any:
    return flags & UNDERFLOWED != 0


def all_moved(motion: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.all(flags & MOVED) for flags in motion]).all()


def note_underflow(flags: jax.Array, value: jax.Array) -> jax.Array:
    size = jnp.abs(value)
    limit = _UNDERFLOW_MARGIN * float(jnp.finfo(size.dtype).tiny)
    jumped = (flags & _TINY != 0) & (size > _JUMP * limit)
    above = jnp.where(jumped, flags & ~UNDERFLOWED, flags) & ~_TINY
    return jnp.where(size >= limit, above, jnp.where(size > 0, flags | UNDERFLOWED | _TINY, flags))


def _step_flags(update: jax.Array, moved: jax.Array) -> jax.Array:
    return (PUSHED * (update != 0) + MOVED * moved).astype(np.int8)
