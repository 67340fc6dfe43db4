"""A number, or an array of numbers, with an interval."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from adasto.results.labels import cell_label, counted, locate

if TYPE_CHECKING:
    import xarray

_ARRAYS = ("value", "low", "high", "diverged", "unresolved")
_ROWS_SHOWN = 70


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """`value`, `low` and `high` are floats, or arrays over `coords`. Intervals are pointwise."""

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

    def __post_init__(self) -> None:
        for name in _ARRAYS:
            array = np.broadcast_to(getattr(self, name), np.shape(self.value))
            object.__setattr__(self, name, array if array.ndim else array.item())

    def sel(self, /, **coordinates: Any) -> Self:
        """The estimate at some coordinates, such as `step=1000`."""
        index, rest = locate(self.coords, coordinates)
        chosen: dict[str, Any] = {name: np.asarray(getattr(self, name))[index] for name in _ARRAYS}
        return dataclasses.replace(self, **chosen, coords=rest)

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
            **{name: plain(getattr(self, name)) for name in _ARRAYS},
        }

    def text(self, index: tuple[int, ...] = ()) -> str:
        """One entry as `value [low, high]`, with a count of any runs that failed."""
        value, low, high, diverged, unresolved = (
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
        return f"{number(value)} [{number(low)}, {number(high)}]" + "".join(f", {x}" for x in notes)

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def table(self, most: int | None = None) -> str:
        """One line per entry, for all of them or for the first `most`."""
        within = f" of {self.horizon:,} steps" if self.horizon else ""
        method = f"{100 * self.confidence:.6g}% interval, {counted(self.runs, 'run')}{within}"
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
