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
from adasto.problems.oracle import fixed_key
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


class State:
    """What `stop` and metrics see of a run, after `step` updates."""

    def __init__(self, stepper: Stepper, run: Run) -> None:
        self.step = run.step
        self.params = stepper.optimizer.params(run.iterate, run.opt_state)
        self.opt_state = run.opt_state
        self.cell = stepper.cell
        self._objective = functools.partial(stepper.problem.oracle.objective, stepper.problem.loss)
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


def has_finite_loss(problem: Problem, state: State) -> jax.Array:
    """Exact if the loss has been read, and otherwise cheap."""
    if state._loss_was_read:
        return jnp.isfinite(state.loss)
    return problem.oracle.seems_finite(problem.loss, state.params)


class Stepper:
    """The engine's step as pure functions of one run, to `jit`, `vmap` and differentiate.

    `init(seed, i)` followed by `step` gives run `i` of `simulate`, without `stop` or freezing.
    """

    def __init__(
        self, problem: Problem, optimizer: Any, cell: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be an adasto.Problem, not {type(problem).__name__}.")
        self.problem = problem
        self.cell = dict(cell or {})
        self._params = jax.eval_shape(lambda: problem.start(fixed_key()))
        self.optimizer = Optimizer(optimizer, self._params)

    def init(self, seed: Any = 0, run: Any = 0) -> Run:
        """The start of a run."""
        words = jnp.array([0, seed], jnp.uint32) if is_traced(seed) else seed_words(seed)
        return self.start(run_key(words, run))

    def step(self, run: Run) -> Run:
        """The run after one more update."""
        both = self.draw(run.key, run.step // 2)
        return self.advance(run, jax.tree.map(lambda pair: pair[run.step % 2], both))[0]

    def state(self, run: Run) -> State:
        """The run's parameters, loss and gradient."""
        return State(self, run)

    def start(self, key: jax.Array) -> Run:
        iterate = self.optimizer.iterate(self.problem.start(jax_key(key, Purpose.START, 0)))
        opt_state = self.optimizer.init(iterate, key)
        return Run(
            jnp.zeros((), jnp.int32), key, iterate, optax.tree.zeros_like(iterate), opt_state
        )

    def draw(self, key: jax.Array, pair: Any) -> Any:
        return self.problem.oracle.draw(key, pair, self._params)

    def advance(self, run: Run, drawn: Any) -> tuple[Run, Any, Any]:
        """From this step's random numbers: the next run, the updates, and which entries moved."""
        point = self.optimizer.gradient_point(run.iterate)
        seen = self.problem.oracle.observe(self.problem.loss, point, run.key, run.step, drawn)
        # The barriers make XLA compute the gradient and the updates once, not once per use.
        seen = seen._replace(grad=jax.tree.map(lax.optimization_barrier, seen.grad))
        updates, opt_state = self.optimizer.update(seen, run.opt_state, run.iterate)
        updates = jax.tree.map(_poison, updates, self.optimizer.iterate(seen.grad))
        updates = jax.tree.map(lax.optimization_barrier, updates)
        # An update that cancels a parameter, as a projection's does, must leave exactly 0.
        owed = jax.tree.map(
            lambda x, u, rest: u + jnp.where(u == -x, 0, rest), run.iterate, updates, run.lost
        )
        iterate, lost, moved = add_compensated(run.iterate, owed)
        return Run(run.step + 1, run.key, iterate, lost, opt_state), updates, moved


def add_compensated(total: Any, owed: Any) -> tuple[Any, Any, Any]:
    """Kahan's step, leaf by leaf: the new total, what rounding dropped, and where it changed.

    `owed` is the new term plus what was dropped before.
    """

    def add(old: jax.Array, owed: jax.Array) -> jax.Array:
        if old.dtype.itemsize >= 4:
            return old + owed
        # XLA may keep a narrow float in float32 inside a fused loop, which would hide the loss.
        bits = jnp.finfo(old.dtype)
        return lax.reduce_precision(old + owed, bits.nexp, bits.nmant)

    def one(old: jax.Array, owed: jax.Array) -> tuple[jax.Array, ...]:
        owed = lax.optimization_barrier(owed)
        # The remainder comes first, so that the total can then change in place.
        lost, old, owed = lax.optimization_barrier((owed - (add(old, owed) - old), old, owed))
        return add(old, owed), lost, lost != owed

    parts = jax.tree.map(one, total, owed)
    return jax.tree.transpose(jax.tree.structure(total), jax.tree.structure((0, 0, 0)), parts)


def _poison(update: jax.Array, grad: jax.Array) -> jax.Array:
    """NaN where the squared gradient is not finite, so the parameters alone show a divergence."""
    wide = lax.stop_gradient(grad).astype(jnp.promote_types(grad.dtype, jnp.float32))
    return (update + 0 * (wide * wide)).astype(grad.dtype)
