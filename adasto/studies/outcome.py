"""From the finished ensembles of a grid's parts to one result."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from adasto.engine.host.driver import Driver
from adasto.results.status import Status
from adasto.results.trees import PerCell, stackable


class Outcome(NamedTuple):
    """What a result keeps of one part, over (cell, run)."""

    places: np.ndarray
    arrays: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]
    trees: dict[str, Any]

    @classmethod
    def of(cls, driver: Driver, places: np.ndarray, checkpoints: int, keep_state: bool) -> Outcome:
        program, ensemble, trees = driver.program, driver.ensemble, {}
        stuck, status = ensemble.stuck(), ensemble.state.status.astype(np.int8)
        if program.has_stop:
            status[stuck] = Status.UNRESOLVED
        if keep_state:
            run, computed = ensemble.state.run, bool(program.params.jaxpr.eqns)
            params = jax.vmap(jax.vmap(program.params)) if computed else program.params
            trees = {"params": jax.tree.map(np.asarray, params(run)), "opt_state": run.opt_state}
        arrays = {
            "status": status,
            "ended_at": ensemble.step.astype(np.int64),
            "stuck": stuck,
            "samples": driver.course.samples[:, :checkpoints],
        }
        metrics = {name: values[:, :, :checkpoints] for name, values in ensemble.records.items()}
        return cls(places, arrays, metrics, trees)


def join(outcomes: list[Outcome], shape: tuple[int, ...]) -> dict[str, Any]:
    """A result's arrays, metrics and trees, with the grid's axes in front."""

    def stack(*pieces: np.ndarray) -> np.ndarray:
        whole = pieces[0]
        if len(pieces) > 1:
            dtype = functools.reduce(np.promote_types, (piece.dtype for piece in pieces))
            whole = np.empty((math.prod(shape), *whole.shape[1:]), dtype)
            for outcome, piece in zip(outcomes, pieces, strict=True):
                whole[outcome.places] = piece
        return whole.reshape(shape + whole.shape[1:])

    def join_trees(trees: list[Any]) -> Any:
        if stackable(trees, leading=1):
            return jax.tree.map(stack, *trees)
        cells = {
            place: jax.tree.map(lambda leaf, row=row: leaf[row], tree)
            for outcome, tree in zip(outcomes, trees, strict=True)
            for row, place in enumerate(outcome.places)
        }
        return PerCell.of([cells[place] for place in sorted(cells)], shape)

    first = outcomes[0]
    return {
        **{name: stack(*(each.arrays[name] for each in outcomes)) for name in first.arrays},
        "metrics": {
            name: stack(*(each.metrics[name] for each in outcomes)) for name in first.metrics
        },
        "trees": {
            name: join_trees([each.trees[name] for each in outcomes]) for name in first.trees
        },
    }
