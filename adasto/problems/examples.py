"""Where the examples of a mini-batch come from: a data set or a sampler.

Example `index` of a step depends on the run, the step and that index alone, so a larger batch
holds the smaller one.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.arrays import frozen_copy
from adasto.problems.inputs import count_rows, in_precision
from adasto.problems.oracle import EvaluationKeys, Properties
from adasto.problems.tables import WholeColumns, require_exact
from adasto.random import variates
from adasto.random.streams import Purpose, jax_key


@dataclasses.dataclass(frozen=True, eq=False)
class DataSet:
    """Rows drawn with replacement or, given `steps_per_epoch`, in reshuffled epochs."""

    data: Any
    whole_columns: WholeColumns
    steps_per_epoch: int | None = None
    _derived: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def properties(self) -> Properties:
        return Properties(is_memoryless=self.steps_per_epoch is None, has_finite_data=True)

    @property
    def size(self) -> int:
        return count_rows(self.data)

    def everything(self, dtype: np.dtype, keys: EvaluationKeys | None = None) -> Any:
        # One copy per precision, so that every traced function refers to the same arrays.
        precision = (dtype, jax.dtypes.canonicalize_dtype(int))
        if precision not in self._derived:
            require_exact(self.whole_columns, dtype)
            self._derived[precision] = in_precision(self.data, dtype)
        return self._derived[precision]

    def batches(self, batch_size: int, least: int, every: int = 1) -> np.ndarray:
        """Fixed, shuffled batches of row numbers that hold every `every`th row about equally often.

        They have at least `least` entries, so a small data set is gone through several times.
        """
        if (plan := (batch_size, least, every)) not in self._derived:
            rows, rng = np.arange(0, self.size, every, dtype=np.int32), np.random.RandomState(0)
            passes = np.tile(rows, (max(1, math.ceil(least / len(rows))), 1))
            # Within an epoch no row repeats. With replacement, any may.
            for pool in passes if self.steps_per_epoch else [passes.reshape(-1)]:
                rng.shuffle(pool)
            shape = math.ceil(passes.size / batch_size), batch_size
            self._derived[plan] = frozen_copy(np.resize(passes, shape))
        return self._derived[plan]

    def relabelled(self, rows: jax.Array, keys: EvaluationKeys) -> jax.Array:
        """`batches` under a random permutation of the data, so that no two runs group it alike."""
        return _shuffled(jax.random.key_data(keys(0)), 0, rows, self.size)

    def unusual_rows(self) -> np.ndarray:
        """Those with the extreme values of each leaf's first columns."""
        if "unusual" not in self._derived:
            leaves = [x for x in jax.tree.leaves(self.data) if isinstance(x, np.ndarray)]
            columns = [x.reshape(len(x), x[0].size)[:, :8].real for x in leaves]
            extremes = [pick(x, axis=0) for x in columns for pick in (np.argmax, np.argmin)]
            self._derived["unusual"] = np.concatenate(
                [np.zeros(0, int), *sorted(extremes, key=len)]
            )
        return self._derived["unusual"]

    def row_indices(self, key: jax.Array, pair: Any, index: jax.Array) -> jax.Array:
        """Row numbers for two steps, of shape (2, len(index))."""
        return _row_indices(key, pair, index, self.size, self.steps_per_epoch)

    def fetch(
        self, rows: Any, key: jax.Array, count: Any, index: jax.Array, dtype: np.dtype
    ) -> Any:
        return take_rows(self.everything(dtype), rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """Fresh examples from a user's `sample(key)`."""

    sample: Callable[[jax.Array], Any]
    size: int
    """Examples of one evaluation of the objective."""

    @property
    def properties(self) -> Properties:
        return Properties(evaluation_size=self.size)

    def everything(self, dtype: np.dtype, keys: EvaluationKeys) -> Any:
        return self._stack(jax.random.split(keys(0), self.size), dtype)

    def batches(self, batch_size: int, least: int, every: int = 1) -> np.ndarray:
        """Consecutive batches of row numbers of `everything`, which is in random order already."""
        rows = np.arange(0, self.size, every, dtype=np.int32)
        return np.resize(rows, (max(1, len(rows) // batch_size), batch_size))

    def relabelled(self, rows: jax.Array, keys: EvaluationKeys) -> jax.Array:
        return rows

    def unusual_rows(self) -> np.ndarray:
        return np.zeros(0, int)

    def row_indices(self, key: jax.Array, pair: Any, index: jax.Array) -> None:
        """Nothing is drawn ahead: the sampler may read the settings of a grid's cell."""

    def fetch(
        self, rows: Any, key: jax.Array, count: Any, index: jax.Array, dtype: np.dtype
    ) -> Any:
        return self._stack(jax_key(key, Purpose.EXAMPLES, count, index), dtype)

    def _stack(self, keys: jax.Array, dtype: np.dtype) -> Any:
        return in_precision(jax.vmap(self.sample)(keys), dtype)


def take_rows(data: Any, rows: Any) -> Any:
    return jax.tree.map(lambda table: jnp.take(table, rows, axis=0, mode="clip"), data)


_shuffled = jax.jit(variates.shuffled, static_argnums=3)


@jax.jit(static_argnums=(3, 4))
def _row_indices(
    key: jax.Array, pair: Any, index: jax.Array, rows: int, steps_per_epoch: int | None
) -> jax.Array:
    if steps_per_epoch is None:
        return variates.integers(key, pair, index, rows)
    epoch, batch = jnp.divmod(2 * pair + jnp.arange(2), steps_per_epoch)
    return jax.vmap(lambda e, b: variates.shuffled(key, e, b * len(index) + index, rows))(
        epoch, batch
    )
