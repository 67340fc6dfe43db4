"""A loss, a start and a source of gradient noise."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from adasto.arguments import is_traced, real_number, signature_of, whole_number
from adasto.problems.additive import NO_NOISE, Noise
from adasto.problems.batches import MiniBatches
from adasto.problems.examples import DataSet, Sampler
from adasto.problems.inputs import as_arrays, as_params, as_start, count_rows
from adasto.problems.loss import Loss
from adasto.problems.oracle import Oracle, fixed_key
from adasto.problems.scheduled import ScheduledBatches
from adasto.problems.tables import require_aligned, whole_columns
from adasto.random.streams import MAX_INDEX


@dataclasses.dataclass(frozen=True, eq=False)
class CriticalPoint:
    """A known critical point, or a family of them that a symmetry of the loss relates."""

    name: str
    kind: str
    """"minimum", "strict saddle", "maximum" or "degenerate"."""
    params: Any
    invariant: Callable[[Any], Any] | None = None
    """Maps NumPy parameters, with any leading axes, to something the symmetry leaves alone.
    Distances are measured between its values."""


class Problem:
    """What to minimise, where to start, and how the gradient is noisy.

    `loss(params)` returns a scalar. `init` is a pytree, or a function from a key to one. The
    optimizer sees the exact gradient plus `noise`, one of `adasto.noise`. A loss with a parameter
    named `key` gets a fresh key at each step, unless `functools.partial` has fixed it. Where the
    signature cannot tell, say so with `takes_key`: True, False or the parameter's name.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        init: Any,
        noise: Noise | None = None,
        *,
        takes_key: bool | str | None = None,
        critical_points: Sequence[CriticalPoint] = (),
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function, not {type(loss).__name__}.")
        if not isinstance(noise, Noise | None):
            raise TypeError(
                f"noise must be a law such as adasto.noise.gaussian(1.0), not {noise!r}."
            )
        if not isinstance(takes_key, bool | str | None):
            raise TypeError(f"takes_key must be True, False or a name, not {takes_key!r}.")
        self.loss, self.takes_key = loss, takes_key
        self.init = _checked_init(init)
        self.oracle: Oracle = noise or NO_NOISE
        self.critical_points = tuple(critical_points)

    @classmethod
    def from_data(
        cls,
        loss: Callable[..., Any],
        init: Any,
        data: Any,
        batch_size: Any = 8,
        *,
        reshuffle: bool = False,
        takes_key: bool | str | None = None,
        critical_points: Sequence[CriticalPoint] = (),
    ) -> Self:
        """Mini-batches of `data`, a pytree of arrays with one row per example.

        `loss(params, batch)` returns the batch's mean. `batch_size` is a number, or a schedule
        whose values are rounded. Rows are drawn with replacement. With `reshuffle`, each epoch
        visits them in a new order and leaves out those that do not fill a last batch.
        """
        problem = cls(loss, init, takes_key=takes_key, critical_points=critical_points)
        arrays, batch_size = as_arrays("data", data), _checked_batch_size(batch_size)
        rows = count_rows(arrays)
        require_aligned("data", data)
        if reshuffle and (type(batch_size) is not int or batch_size > rows):
            raise ValueError(f"reshuffle needs a fixed batch_size of at most the {rows} rows.")
        steps_per_epoch = rows // batch_size if reshuffle else None
        examples = DataSet(arrays, whole_columns("data", data), steps_per_epoch)
        problem.oracle = _batches(examples, batch_size)
        return problem

    @classmethod
    def from_sampler(
        cls,
        loss: Callable[..., Any],
        init: Any,
        sample: Callable[[jax.Array], Any],
        batch_size: Any = 1,
        *,
        evaluation_size: int = 1024,
        takes_key: bool | str | None = None,
        critical_points: Sequence[CriticalPoint] = (),
    ) -> Self:
        """Mini-batches that stack fresh examples from `sample(key)`.

        `state.loss` and `state.grad` estimate the objective from `evaluation_size` examples, which
        are fresh for each run and step.
        """
        if not callable(sample):
            raise TypeError(f"sample must be a function of a key, not {type(sample).__name__}.")
        problem = cls(loss, init, takes_key=takes_key, critical_points=critical_points)
        examples = Sampler(sample, whole_number("evaluation_size", evaluation_size))
        problem.oracle = _batches(examples, _checked_batch_size(batch_size))
        return problem

    def objective(self, params: Any) -> jax.Array:
        """The true loss: over all the data, or over one fixed batch of a sampler's."""
        params = as_params(as_arrays("params", params))
        return self.oracle.objective(self.current_loss(horizon=1), params, fixed_key, 0)

    def current_loss(self, horizon: int | None) -> Loss:
        """The loss as the oracle calls it, for use in one trace."""
        return Loss(self.loss, self.takes_key, self.start, horizon)

    @property
    def has_random_start(self) -> bool:
        return _is_function(self.init)

    def start(self, key: jax.Array) -> Any:
        """The first parameters of the run that has this key."""
        init = as_start("init(key)", self.init(key)) if self.has_random_start else self.init
        return as_params(init)

    def starting_at(self, init: Any) -> Self:
        """The same problem from another start."""
        problem = copy.copy(self)
        problem.init = _checked_init(init)
        return problem


def _checked_batch_size(batch_size: Any) -> Any:
    if callable(batch_size) or is_traced(batch_size):
        return batch_size
    # np.geomspace gives 15.999999999999996 for 16.
    return whole_number("batch_size", round(real_number("batch_size", batch_size)), most=MAX_INDEX)


def _batches(examples: DataSet | Sampler, batch_size: Any) -> Oracle:
    return (MiniBatches if type(batch_size) is int else ScheduledBatches)(examples, batch_size)


def _is_function(init: Any) -> bool:
    """A model that is both callable and a pytree, as in Equinox, counts as parameters."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(init))
    return callable(init) and (is_leaf or isinstance(init, jax.tree_util.Partial))


def _checked_init(init: Any) -> Any:
    if not _is_function(init):
        return as_start("init", init)
    try:
        signature_of(init).bind("key")
    except TypeError:
        raise TypeError("A function given as init must take one argument, a key.") from None
    return init
