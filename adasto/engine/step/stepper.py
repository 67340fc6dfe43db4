"""The one definition of a step, for a single run."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from adasto.arguments import is_traced
from adasto.engine.step.optimizer import Optimizer
from adasto.jaxprs.traced import trace, types_of
from adasto.problems.oracle import fixed_key, of_step
from adasto.problems.problem import Problem
from adasto.random.streams import Purpose, jax_key, run_key, seed_words


class Run(NamedTuple):
    """All that a run carries from one step to the next."""

    step: Any
    key: Any
    iterate: Any
    lost: Any
    """What rounding has dropped from the updates so far, to be added with the next one."""
    opt_state: Any

    @classmethod
    def first(cls, key: jax.Array, iterate: Any, opt_state: Any) -> Run:
        return cls(
            jnp.zeros((), jnp.int32), key, iterate, optax.tree.zeros_like(iterate), opt_state
        )


class State:
    """What `stop` and metrics see of a run, after `step` updates."""

    def __init__(self, stepper: Stepper, run: Run) -> None:
        self.step = run.step
        self.params = stepper.optimizer.params(run.iterate, run.opt_state)
        self.opt_state = run.opt_state
        self.cell = stepper.cell
        self._keys = functools.partial(jax_key, run.key, Purpose.EVALUATION, run.step)
        self._is_exact = stepper.oracle.properties.evaluation_size is None
        self._objective = functools.partial(
            stepper.oracle.objective, stepper.loss, keys=self._keys, count=run.step
        )
        self._loss_was_read = False

    @property
    def loss(self) -> jax.Array:
        """The true objective at `params`. It costs nothing unless read."""
        self._loss_was_read = True
        return self._objective(self.params)

    @property
    def grad(self) -> Any:
        """Its gradient."""
        return jax.grad(self._objective)(self.params)

    def _independent_grad(self) -> Any:
        """A second estimate of the gradient, from other examples. None if the first is exact."""
        if self._is_exact:
            return None
        return jax.grad(self._objective)(self.params, keys=lambda k: self._keys(k + 2))


class Stepper:
    """The engine's step as pure functions of one run, to `jit`, `vmap` and differentiate.

    `init(seed, i)` followed by `step` gives run `i` of `simulate`, without `stop` or freezing.

    Args:
        problem: an `adasto.Problem`.
        optimizer: any optax optimizer.
        cell: what `state.cell` holds.
        steps: the most steps that will be taken. Only a batch that follows a schedule, with a loss
            that is not a mean over examples, needs it.
    """

    def __init__(
        self,
        problem: Problem,
        optimizer: Any,
        cell: Mapping[str, Any] | None = None,
        *,
        steps: int | None = None,
    ) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be an adasto.Problem, not {type(problem).__name__}.")
        self.problem, self.oracle, self.loss = problem, problem.oracle, problem.current_loss(steps)
        self.cell = dict(cell or {})
        self._params = types_of(trace(lambda: problem.start(fixed_key())).output)
        self.optimizer = Optimizer(optimizer, self._params)

    def init(self, seed: Any = 0, run: Any = 0) -> Run:
        """The start of a run."""
        words = jnp.array([0, seed], jnp.uint32) if is_traced(seed) else seed_words(seed)
        key = run_key(words, run)
        return Run.first(key, *self.start(key))

    def step(self, run: Run) -> Run:
        """The run after one more update."""
        drawn = of_step(self.draw(run.key, run.step // 2), run.step)
        updates, opt_state, _ = self.propose(run, drawn)
        return apply_updates(run, updates, opt_state)[0]

    def state(self, run: Run) -> State:
        """The run's parameters, loss and gradient."""
        return State(self, run)

    def start(self, key: jax.Array) -> tuple[Any, Any]:
        """The first iterate and optimizer state of the run that has this key."""
        iterate = self.optimizer.iterate(self.problem.start(jax_key(key, Purpose.START, 0)))
        return iterate, self.optimizer.init(iterate, key)

    def draw(self, key: jax.Array, pair: Any) -> Any:
        return self.oracle.draw(key, pair, self._params)

    def propose(self, run: Run, drawn: Any) -> tuple[Any, Any, Any]:
        """From this step's random numbers: the updates, the optimizer's state, and the gradient."""
        point = self.optimizer.gradient_point(run.iterate)
        seen = self.oracle.observe(self.loss, point, run.key, run.step, drawn)
        # The barrier makes XLA compute the gradient once, not once per use.
        seen = seen._replace(grad=jax.tree.map(lax.optimization_barrier, seen.grad))
        return *self.optimizer.update(seen, run.opt_state, run.iterate), seen.grad

    def has_finite_loss(self, state: State, is_last: Any) -> jax.Array:
        """Exact at the last step or if the loss has been read, and otherwise cheap."""
        if state._loss_was_read:
            return jnp.isfinite(state.loss)
        return self.oracle.seems_finite(self.loss, state.params, is_last)


def apply_updates(run: Run, updates: Any, opt_state: Any) -> tuple[Run, Any]:
    """The next run, and which entries of its iterate moved."""

    def one(old: jax.Array, update: jax.Array, lost: jax.Array) -> tuple[jax.Array, ...]:
        if is_narrow(old):
            new = _rounded(old + lax.optimization_barrier(update), old.dtype)
            return new, lost, new != old
        update = lax.optimization_barrier(jnp.asarray(update, old.dtype))
        # An update that cancels a parameter, as a projection's does, must leave exactly 0.
        return add_compensated(old, update + jnp.where(update == -old, 0, lost))

    parts = jax.tree.map(one, run.iterate, updates, run.lost)
    outer, inner = jax.tree.structure(run.iterate), jax.tree.structure((0, 0, 0))
    iterate, lost, moved = jax.tree.transpose(outer, inner, parts)
    return Run(run.step + 1, run.key, iterate, lost, opt_state), moved


def add_compensated(total: jax.Array, increment: jax.Array) -> tuple[jax.Array, ...]:
    """Kahan's step: the new total, what rounding dropped, and where the total changed.

    `increment` is the new term plus what was dropped before.
    """
    increment = lax.optimization_barrier(increment)
    # The remainder comes first, so that the total can then change in place.
    lost = increment - ((total + increment) - total)
    lost, total, increment = lax.optimization_barrier((lost, total, increment))
    return total + increment, lost, lost != increment


def is_narrow(leaf: Any) -> bool:
    """Whether a parameter has under 32 bits. Its rounding is then what the user is studying."""
    return leaf.dtype.itemsize < 4


def _rounded(value: jax.Array, dtype: Any) -> jax.Array:
    # XLA may keep bfloat16 in float32 from one step to the next, which would hide the rounding.
    return (lax.reduce_precision(value, 8, 7) if dtype == jnp.bfloat16 else value).astype(dtype)
