"""What the engine asks of a problem's source of randomness."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from adasto.arguments import is_numeric


class Observation(NamedTuple):
    """What an optimizer sees at one step. `value_fn` has this value and gradient at the params."""

    value: jax.Array
    grad: Any
    value_fn: Callable[[Any], jax.Array]


class Oracle(Protocol):
    """A stochastic first-order oracle for one run."""

    @property
    def batch_size(self) -> Any:
        """Gradient samples per step: an int, or a function from `count` to an int32."""
        ...

    def objective(self, loss: Callable[..., Any], params: Any) -> jax.Array:
        """The true objective, free of noise."""
        ...

    def seems_finite(self, loss: Callable[..., Any], params: Any) -> jax.Array:
        """False only if the objective is not finite. True may rest on part of a large data set."""
        ...

    def draw(self, key: jax.Array, pair: Any, params: Any) -> Any:
        """The costly random numbers of steps `2 * pair` and `2 * pair + 1`, on a leading axis.

        It reads only the shapes of `params` and no float setting, so that the engine can draw
        ahead and share the result between the cells of a grid.
        """
        ...

    def observe(
        self, loss: Callable[..., Any], params: Any, key: jax.Array, count: Any, drawn: Any
    ) -> Observation:
        """The noisy gradient at `count`, given that step's share of `draw`."""
        ...


def call_loss(loss: Callable[..., Any], *args: Any, key: Callable[[], jax.Array]) -> jax.Array:
    """Call a user's loss, with a key if it has a parameter of that name, and check its value."""
    extra = list(inspect.signature(loss).parameters.values())[len(args) :]
    for x in extra:
        if (
            x.name != "key"
            and x.default is x.empty
            and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ):
            raise TypeError(
                f"The loss has a parameter {x.name!r} that nothing fills. It gets the parameters, "
                "a batch if there is data or a sampler, and a random key if it asks for `key`."
            )
    value = loss(*args, key=key()) if any(x.name == "key" for x in extra) else loss(*args)
    if not is_numeric(value):
        raise TypeError(f"The loss must return a scalar, not a {type(value).__name__}.")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(
            f"The loss must return a scalar, not an array of shape {value.shape}. "
            "Take its mean or its sum."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"The loss must return a real floating-point scalar, not {value.dtype}.")
    return value


def fixed_key() -> jax.Array:
    """The key of the true objective, which is the same for every seed, run and step."""
    return jax.random.key(0, impl="threefry2x32")
