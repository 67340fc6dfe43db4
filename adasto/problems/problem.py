"""A loss, a start and a source of gradient noise."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from adasto.arguments import whole_number
from adasto.problems.additive import NO_NOISE, Noise
from adasto.problems.batches import MiniBatches, checked_batch_size
from adasto.problems.examples import DataSet, Sampler
from adasto.problems.inputs import as_arrays, as_params, count_rows
from adasto.problems.oracle import Oracle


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
    named `key` gets a fresh key at each step.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        init: Any,
        noise: Noise | None = None,
        *,
        critical_points: Sequence[CriticalPoint] = (),
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function, not {type(loss).__name__}.")
        if not isinstance(noise, Noise | None):
            raise TypeError(
                f"noise must be a law such as adasto.noise.gaussian(1.0), not {noise!r}."
            )
        self.loss = loss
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
        critical_points: Sequence[CriticalPoint] = (),
    ) -> Self:
        """Mini-batches of `data`, a pytree of arrays with one row per example.

        `loss(params, batch)` returns the batch's mean. `batch_size` is a number, or a schedule
        whose values are rounded. Rows are drawn with replacement. With `reshuffle`, each epoch
        visits them in a new order and leaves out those that do not fill a last batch.
        """
        problem = cls(loss, init, critical_points=critical_points)
        data, batch_size = as_arrays("data", data), checked_batch_size(batch_size)
        rows = count_rows(data)
        if reshuffle and (callable(batch_size) or batch_size > rows):
            raise ValueError(f"reshuffle needs a fixed batch_size of at most the {rows} rows.")
        examples = DataSet(data, rows // batch_size if reshuffle else None)
        problem.oracle = MiniBatches(examples, batch_size)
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
        critical_points: Sequence[CriticalPoint] = (),
    ) -> Self:
        """Mini-batches that stack fresh examples from `sample(key)`.

        The true objective is the loss on one fixed batch of `evaluation_size` examples.
        """
        if not callable(sample):
            raise TypeError(f"sample must be a function of a key, not {type(sample).__name__}.")
        problem = cls(loss, init, critical_points=critical_points)
        examples = Sampler(sample, whole_number("evaluation_size", evaluation_size))
        problem.oracle = MiniBatches(examples, checked_batch_size(batch_size))
        return problem

    def objective(self, params: Any) -> jax.Array:
        """The true loss: over all the data, or over a sampler's evaluation batch."""
        return self.oracle.objective(self.loss, as_params(as_arrays("params", params)))

    @property
    def has_random_start(self) -> bool:
        return _is_function(self.init)

    def start(self, key: jax.Array) -> Any:
        """The first parameters of the run that has this key."""
        init = as_arrays("init(key)", self.init(key)) if self.has_random_start else self.init
        return as_params(init)

    def starting_at(self, init: Any) -> Self:
        """The same problem from another start."""
        problem = copy.copy(self)
        problem.init = _checked_init(init)
        return problem


def _is_function(init: Any) -> bool:
    """A model that is both callable and a pytree, as in Equinox, counts as parameters."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(init))
    return callable(init) and (is_leaf or isinstance(init, jax.tree_util.Partial))


def _checked_init(init: Any) -> Any:
    if not _is_function(init):
        return as_arrays("init", init)
    try:
        inspect.signature(init).bind("key")
    except TypeError:
        raise TypeError("A function given as init must take one argument, a key.") from None
    return init
