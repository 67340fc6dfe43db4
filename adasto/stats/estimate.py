"""A number, or an array of numbers, with an interval."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from adasto.arguments import fraction
from adasto.results.frames import long_form
from adasto.results.labels import cell_label, counted, locate

if TYPE_CHECKING:
    import pandas
    import xarray

_ARRAYS = ("value", "low", "high", "diverged", "unresolved", "note")
_ROWS_SHOWN = 70


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """`value`, `low` and `high` are floats, or arrays over `coords`.

    An end that the runs cannot bound is infinite, and a value that they leave undefined is NaN.
    """

    value: Any
    low: Any
    high: Any
    confidence: float
    runs: int
    name: str = "estimate"
    coords: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    diverged: Any = 0
    """How many of the runs had diverged."""
    unresolved: Any = 0
    """How many could not be judged, as when rounding held them in place."""
    horizon: int | None = None
    """For a time: the last step observed. An infinite value means unreached by then."""
    note: Any = ""
    """Why an end is infinite or the value NaN, and what would help."""
    simultaneous: bool = False
    """Whether all the intervals hold together with the stated confidence, or only each alone."""
    remake: Callable[[float], Estimate] | None = None
    """From another confidence, the same estimate at that one."""

    def __post_init__(self) -> None:
        for name in _ARRAYS:
            array = np.broadcast_to(getattr(self, name), np.shape(self.value))
            object.__setattr__(self, name, array if array.ndim else array.item())

    def sel(self, /, **coordinates: Any) -> Self:
        """The estimate at some coordinates, such as `step=1000`."""
        index, rest = locate(self.coords, coordinates)
        chosen: dict[str, Any] = {name: np.asarray(getattr(self, name))[index] for name in _ARRAYS}
        remake = self.remake and functools.partial(_selected, self.remake, coordinates)
        return dataclasses.replace(self, **chosen, coords=rest, remake=remake)

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each entry, with its coordinates, interval, counts and note."""
        return long_form(self.coords, {name: getattr(self, name) for name in _ARRAYS})

    @property
    def data(self) -> xarray.Dataset:
        """The same numbers as a labelled Dataset."""
        import xarray

        variables = {name: (tuple(self.coords), getattr(self, name)) for name in _ARRAYS}
        about = {"name": self.name, "confidence": self.confidence, "runs": self.runs}
        return xarray.Dataset(variables, self.coords, about)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for strict JSON, in which whatever is not finite is None."""

        def plain(values: Any) -> Any:
            return np.where(np.isfinite(values), np.asarray(values).astype(object), None).tolist()  # pyright: ignore

        return {
            "name": self.name,
            "confidence": self.confidence,
            "runs": self.runs,
            "coords": {name: values.tolist() for name, values in self.coords.items()},
            **{name: plain(getattr(self, name)) for name in _ARRAYS[:-1]},
            "note": np.asarray(self.note).tolist(),
        }

    def text(self, index: tuple[int, ...] = ()) -> str:
        """One entry as `value [low, high]`, with a count of any runs that failed."""
        value, low, high, diverged, unresolved, note = (
            np.asarray(getattr(self, name))[index] for name in _ARRAYS
        )
        # Enough digits to tell the ends apart, so that 0.99996 is not printed as 1.
        spread = (high - low) / max(abs(low), abs(high)) if -np.inf < low < high < np.inf else 1
        digits = min(12, max(4, 2 - math.floor(math.log10(spread))))

        def number(x: float) -> str:
            if self.horizon is None:
                return f"{x:.{digits}g}"
            return "unreached" if x == np.inf else f"{x:,.0f}"

        notes = [
            f"{n:,} {what}" for n, what in ((diverged, "diverged"), (unresolved, "unresolved")) if n
        ]
        text = ", ".join([f"{number(value)} [{number(low)}, {number(high)}]", *notes])
        return f"{text}; {note}" if note else text

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def table(self, most: int | None = None) -> str:
        """One line per entry, for all of them or for the first `most`."""
        within = f" of {self.horizon:,} steps" if self.horizon else ""
        kind = "for all intervals together" if self.simultaneous and self.coords else "interval"
        method = f"{100 * self.confidence:.6g}% {kind}, {counted(self.runs, 'run')}{within}"
        if not self.coords:
            return f"{self.name}: {self.text()} ({method})"
        size = np.size(self.value)
        shown = [np.unravel_index(k, np.shape(self.value)) for k in range(min(size, most or size))]
        rows = [f"  {cell_label(self.coords, index)}: {self.text(index)}" for index in shown]  # pyright: ignore
        if size > len(rows):
            failed = np.any(self.diverged) or np.any(self.unresolved)
            rows.append(
                f"  and {size - len(rows):,} more" + ", where runs may have failed" * bool(failed)
            )
        return "\n".join([f"{self.name} ({method})", *rows])


def _selected(remake: Callable[[float], Estimate], where: Any, confidence: float) -> Estimate:
    return remake(confidence).sel(**where)


class Interval(NamedTuple):
    """One entry of an estimate."""

    value: float
    low: float = -math.inf
    high: float = math.inf
    note: str = ""


def tail(confidence: float, together: int = 1) -> float:
    """The chance of missing on one side, for each of so many intervals that must hold together."""
    return (1 - fraction("confidence", confidence)) / (2 * together)


def assembled(
    intervals: Iterable[Interval], coords: dict[str, np.ndarray], **about: Any
) -> Estimate:
    """An estimate from its entries, in the order of `np.ndindex`."""
    shape, columns = tuple(map(len, coords.values())), zip(*intervals, strict=True)
    value, low, high, note = (np.reshape(column, shape) for column in columns)
    value, low, high = (x.astype(float) for x in (value, low, high))
    return Estimate(value, low, high, coords=coords, note=note, **about)
