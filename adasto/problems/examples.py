"""Where the examples of a mini-batch come from: a data set or a sampler.

Example `index` of a step depends on the run, the step and that index alone, so a larger batch
holds the smaller one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.problems.inputs import count_rows, in_precision
from adasto.problems.oracle import fixed_key
from adasto.random import variates
from adasto.random.streams import Purpose, jax_key


@dataclasses.dataclass(frozen=True, eq=False)
class DataSet:
    """Rows drawn with replacement or, given `steps_per_epoch`, in reshuffled epochs."""

    data: Any
    steps_per_epoch: int | None = None
    _copies: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

    def everything(self, dtype: np.dtype) -> Any:
        # One copy per precision, so that every compiled function refers to the same arrays.
        precision = (dtype, jax.dtypes.canonicalize_dtype(int))
        if precision not in self._copies:
            self._copies[precision] = in_precision(self.data, dtype)
        return self._copies[precision]

    def tickets(self, key: jax.Array, pair: Any, index: jax.Array) -> jax.Array:
        """Row numbers for two steps, of shape (2, len(index))."""
        rows = count_rows(self.data)
        if self.steps_per_epoch is None:
            return variates.integers(key, pair, index, rows)
        epoch, batch = jnp.divmod(2 * pair + jnp.arange(2), self.steps_per_epoch)
        return jax.vmap(lambda e, b: variates.shuffled(key, e, b * len(index) + index, rows))(
            epoch, batch
        )

    def fetch(
        self, tickets: jax.Array, key: jax.Array, count: Any, index: jax.Array, dtype: np.dtype
    ) -> Any:
        return jax.tree.map(
            lambda table: jnp.take(table, tickets, axis=0, mode="clip"), self.everything(dtype)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """Fresh examples from a user's `sample(key)`."""

    sample: Callable[[jax.Array], Any]
    evaluation_size: int

    def everything(self, dtype: np.dtype) -> Any:
        return self._stack(jax.random.split(fixed_key(), self.evaluation_size), dtype)

    def tickets(self, key: jax.Array, pair: Any, index: jax.Array) -> None:
        """Nothing is drawn ahead: the sampler may read the settings of a grid's cell."""

    def fetch(
        self, tickets: None, key: jax.Array, count: Any, index: jax.Array, dtype: np.dtype
    ) -> Any:
        return self._stack(jax_key(key, Purpose.EXAMPLES, count, index), dtype)

    def _stack(self, keys: jax.Array, dtype: np.dtype) -> Any:
        return in_precision(jax.vmap(self.sample)(keys), dtype)
