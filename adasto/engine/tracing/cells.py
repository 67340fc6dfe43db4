"""From the cells of a grid to as few programs as give each cell its own study.

A cell means what `build` does with plain numbers. Tracing each cell so takes some hundredths of a
second, which is too long for a large grid. There the floats are traced instead, once, and the
result is used only if it matches plain traces of the lowest cell, the highest, and those most
sensitive to rounding.
"""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from adasto.arguments import is_key, is_traced
from adasto.engine.tracing.branches import branches_differ
from adasto.engine.tracing.program import Program, Settings
from adasto.engine.tracing.source import Labels, Source, Traces
from adasto.jaxprs.folding import Known
from adasto.jaxprs.graph import constant, simplify
from adasto.jaxprs.lifting import Lifted, place_in_memory
from adasto.jaxprs.traced import trace

_MOST_TRACES = 50_000
_ALWAYS_PLAIN = 12
"""Grids up to this size are traced cell by cell."""
_MOST_CORNERS = 64


class Part(NamedTuple):
    """Cells that share a program and its tables."""

    program: Program
    labels: Labels
    settings: Settings
    tables: list[Any]
    places: np.ndarray
    """The cells' positions in the flattened grid, in increasing order."""
    is_verifiable: bool

    def keep(self, cells: Any) -> Part:
        return self._replace(settings=self.settings.keep(cells), places=self.places[cells])


class Box(NamedTuple):
    """Every combination of some floats, with the other axes fixed."""

    fixed: dict[str, Any]
    floats: dict[str, np.ndarray]
    places: np.ndarray
    """With one axis for each of `floats`."""

    def cell(self, index: tuple[Any, ...]) -> dict[str, Any]:
        pairs = zip(self.floats.items(), index, strict=True)
        return self.fixed | {name: float(values[k]) for (name, values), k in pairs}

    def along(self, axis: int, chosen: Any) -> Box:
        name = list(self.floats)[axis]
        floats = self.floats | {name: self.floats[name][chosen]}
        return Box(self.fixed, floats, self.places.take(chosen, axis))


class _Cells(NamedTuple):
    """A lifted trace, without the jaxprs that refer to the user's arrays."""

    lifted: Lifted
    about: Traces
    settings: Settings

    def part(self, places: np.ndarray) -> Part:
        lifted, about = self.lifted, self.about
        program = Program.of(lifted, about.roles, about.batch_size)
        return Part(
            program, about.labels, self.settings, lifted.tables, places, lifted.is_verifiable
        )


@dataclasses.dataclass
class GridTracer:
    """Traces the boxes of one grid."""

    source: Source
    _traces: int = 0
    _is_repeatable: bool = False
    _tables: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)

    def parts(self, box: Box) -> list[Part]:
        merged: dict[Any, list[tuple[Part, list[Part]]]] = {}
        for part in self._parts(box):
            alike = merged.setdefault((part.program.key, *map(id, part.tables)), [])
            members = next((rest for first, rest in alike if first.labels == part.labels), None)
            if members is None:
                alike.append((part, members := []))
            members.append(part)
        return [_joined(members) for alike in merged.values() for _, members in alike]

    def _parts(self, box: Box) -> Iterator[Part]:
        if box.places.size > _ALWAYS_PLAIN and (cells := self._together(box)):
            yield cells.part(box.places.ravel())
            return
        if box.floats:
            self._require_repeatable(box.cell((0,) * box.places.ndim))
        if box.places.size > _ALWAYS_PLAIN and len(smaller := self._split(box)) > 1:
            for left, each in zip(range(len(smaller))[::-1], smaller, strict=True):
                before = self._traces
                yield from self._parts(each)
                self._require_few(left * (self._traces - before) if len(smaller) > 3 else 0)
            return
        self._require_few(box.places.size)
        for index in np.ndindex(box.places.shape):
            yield self._alone(box.cell(index)).part(np.array([box.places[index]]))

    def _split(self, box: Box) -> list[Box]:
        """Cut along an axis that cannot be traced. Often only its ends are special, such as 0."""
        shape = box.places.shape
        axes = sorted((k for k, size in enumerate(shape) if size > 1), key=shape.__getitem__)

        def is_traceable(axis: int, chosen: np.ndarray) -> bool:
            line = box.along(axis, chosen)
            for other in set(axes) - {axis}:
                line = line.along(other, [shape[other] // 2])
            return self._together(line) is not None

        orders = {axis: np.argsort(list(box.floats.values())[axis]) for axis in axes}
        axis = next((x for x in axes[:-1] if not is_traceable(x, orders[x])), axes[-1])
        order = orders[axis]
        if len(order) > _ALWAYS_PLAIN and is_traceable(axis, order[1:-1]):
            return [box.along(axis, np.sort(x)) for x in (order[:1], order[1:-1], order[-1:])]
        if len(axes) == 1:
            return [box]
        self._require_few(len(order))
        return [box.along(axis, [k]) for k in range(len(order))]

    def _alone(self, cell: dict[str, Any]) -> _Cells:
        self._traces += 1
        traces = self.source.traces(self.source.built(cell), cell)
        return self._kept(traces.lifted(), traces, 1)

    def _together(self, box: Box) -> _Cells | None:
        """All the cells from one trace, or None if that is not what plain numbers give."""
        orders = [np.argsort(values) for values in box.floats.values()]
        # Traced settings escape every check, so the corners are also built with plain ones.
        corners = itertools.product(*({order[0], order[-1]} for order in orders))
        for corner in itertools.islice(corners, _MOST_CORNERS):
            self.source.built(box.cell(corner))
        try:
            if branches_differ(self.source.built, box.cell((0,) * len(orders)), box.floats):
                return None
            cells, delicate = self._with_traced_floats(box)
        except Exception:  # Python needed a number, or the cells are at fault and will say so
            return None
        shape = box.places.shape
        ends = [np.ravel_multi_index([order[k] for order in orders], shape) for k in (0, -1)]
        for place in dict.fromkeys([*ends, *delicate]):
            row, index = cells.settings.keep([place]), np.unravel_index(place, shape)
            if not _agree(cells._replace(settings=row), self._alone(box.cell(index))):
                return None
        is_defined = np.isfinite(cells.settings.values).all()  # where Python might have raised
        return cells if is_defined else None

    def _with_traced_floats(self, box: Box) -> tuple[_Cells, list[int]]:
        """The cells, and those of them whose settings depend most on the precision of folding.

        A trace does not tell Python's arithmetic, in float64, from that of `jax.numpy`.
        """
        names = [name for name, values in box.floats.items() if len(values) > 1]
        found: list[Any] = []

        def settings(*floats: Any) -> list[Any]:
            cell = box.cell((0,) * box.places.ndim) | dict(zip(names, floats, strict=True))
            with jax.ensure_compile_time_eval():  # or arrays that `build` makes would be traced
                pair = self.source.built(cell)
            traces = self.source.traces(pair, cell)
            consts = [x for each in traces.functions.values() for x in each.jaxpr.consts]
            found.extend([traces, [x for x in consts if is_traced(x)]])
            return found[1]

        # Weak, as Python floats are, so that a setting never widens the parameters.
        weak = jax.typeof(0.0)
        outer = trace(settings, *[weak] * len(names))
        grid = dict(zip(box.floats, np.meshgrid(*box.floats.values(), indexing="ij"), strict=True))

        def folded(in_float64: bool) -> Lifted:
            given = [Known(grid[name].ravel(), (), weak.dtype, in_float64) for name in names]
            values = simplify(outer.jaxpr, constant, given).outputs
            if not all(type(value) is Known for value in values):
                raise NotImplementedError("build computes something that NumPy does not fold")
            known = {id(x): value.in_full() for x, value in zip(found[1], values, strict=True)}
            return found[0].lifted(lambda x: known[id(x)])

        wide, narrow = folded(in_float64=True), folded(in_float64=False)
        delicate = []
        for a, b, like in zip(wide.settings, narrow.settings, wide.signature.settings, strict=True):
            with np.errstate(all="ignore"):
                gaps = np.nan_to_num(np.abs(a - b) / (np.abs(a) + np.abs(b))).max(axis=1)
            if gaps.max() > 16 * jax.numpy.finfo(like.dtype).eps:
                delicate.append(int(gaps.argmax()))
        return self._kept(wide, found[0], box.places.size), delicate

    def _kept(self, lifted: Lifted, traces: Traces, cells: int) -> _Cells:
        lifted = dataclasses.replace(lifted, tables=list(map(self._one_copy, lifted.tables)))
        return _Cells(lifted, traces._replace(functions={}), Settings.of(lifted, cells))

    def _one_copy(self, table: Any) -> Any:
        """The first table seen that equals this one, so that cells share their data."""
        numbers = _numbers(table)
        sample = numbers.flat[:: max(1, numbers.size // 1000)].tobytes()
        alike = self._tables.setdefault((table.shape, table.dtype, zlib.crc32(sample)), [])
        for other in alike:
            if place_in_memory(other) == place_in_memory(table):
                return other
            if np.array_equal(_numbers(other), numbers, equal_nan=True):
                return other
        alike.append(table)
        return table

    def _require_repeatable(self, cell: dict[str, Any]) -> None:
        if self._is_repeatable:
            return
        first, second = self._alone(cell), self._alone(cell)
        same_code = first.lifted.key.digest == second.lifted.key.digest
        if not (same_code and _same_constants(first, second)):
            raise ValueError(
                "build gave two different studies for one cell. It is called several times, so "
                "draw any random data outside it."
            )
        self._is_repeatable = True

    def _require_few(self, to_come: int) -> None:
        if self._traces + to_come > _MOST_TRACES:
            raise ValueError(
                f"The grid has over {_MOST_TRACES:,} cells that must be traced one by one, which "
                "is the limit. A float that decides a shape, or meets `if`, `math` or NumPy, has "
                "that effect: use jax.numpy on it, or run the grid in parts."
            )


def _agree(traced: _Cells, plain: _Cells) -> bool:
    same_code = traced.lifted.key == plain.lifted.key and traced.about.labels == plain.about.labels
    return same_code and _same_constants(traced, plain)


def _same_constants(first: _Cells, second: _Cells) -> bool:
    """Of one cell each, with the same code. NumPy and XLA may round a last bit differently."""
    types = first.lifted.signature.settings
    eps = np.repeat([float(jax.numpy.finfo(x.dtype).eps) for x in types], [x.size for x in types])
    rows = (each.settings.rows([0])[0] for each in (first, second))
    tables = zip(first.lifted.tables, second.lifted.tables, strict=True)
    close = np.isclose(*rows, rtol=4 * eps, atol=0, equal_nan=True)
    return bool(close.all()) and all(a is b for a, b in tables)


def _joined(parts: list[Part]) -> Part:
    places = np.concatenate([part.places for part in parts])
    if len(parts) == 1 and (np.diff(places) > 0).all():
        return parts[0]
    varying = np.unique(
        np.concatenate(
            [
                *(part.settings.varying for part in parts),
                *(np.flatnonzero(part.settings.first != parts[0].settings.first) for part in parts),
            ]
        )
    )
    values = np.vstack([part.settings.at(varying) for part in parts])
    order = np.argsort(places)
    settings = Settings(parts[0].settings.first, varying, values[order])
    return parts[0]._replace(settings=settings, places=places[order])


def _numbers(table: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(table) if is_key(table) else table)
