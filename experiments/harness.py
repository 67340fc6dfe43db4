"""What the experiments share: their size, their findings and a few ingredients."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import adasto

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Size:
    scale: float = 1.0
    """Multiplies the runs."""
    small: bool = False
    """Just large enough to bear out the conclusions, for the tests."""

    def pick(self, full: T, small: T) -> T:
        return small if self.small else full

    def runs(self, full: int, small: int) -> int:
        return math.ceil(self.pick(full, small) * self.scale)


@dataclasses.dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: list[Sequence[Any]]

    def __str__(self) -> str:
        def line(cells: Sequence[Any]) -> str:
            texts = (x.text() if isinstance(x, adasto.stats.Estimate) else str(x) for x in cells)
            return f"| {' | '.join(texts)} |"

        body = map(line, (self.header, ["---"] * len(self.header), *self.rows))
        return "\n".join([self.caption, "", *body])


@dataclasses.dataclass(frozen=True)
class Findings:
    figure: Figure
    tables: list[Table]
    conclusions: dict[str, Any]
    """Each sentence that docs/experiments.md rests on, and whether the numbers bear it out."""

    @property
    def unsupported(self) -> list[str]:
        return [claim for claim, holds in self.conclusions.items() if not np.all(holds)]


def panels(title: str, columns: int, rows: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.9 * columns, 4.3 * rows), dpi=100, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    return figure, figure.subplots(rows, columns, squeeze=False).ravel()


def in_groups(
    statistic: Callable[[np.ndarray], float], values: np.ndarray
) -> adasto.stats.Estimate:
    """An interval for any statistic of the runs (the last axis), from 16 independent groups."""
    groups = np.array_split(values, 16, axis=-1)
    return adasto.stats.mean(list(map(statistic, groups)), method="student")


def log_slope(x: Any, y: Any) -> float:
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def along(name: str, values: Any, estimates: Sequence[Any]) -> adasto.stats.Estimate:
    """Scalar estimates as one curve."""
    ends = {k: np.array([getattr(x, k) for x in estimates]) for k in ("value", "low", "high")}
    return dataclasses.replace(estimates[0], **ends, coords={name: np.asarray(values)})


def skewed(sigma: Any = 1.0) -> adasto.noise.Noise:
    """3 with probability 0.1, else −1/3: centred, of variance 1, bounded."""

    def sample(key: jax.Array, params: jax.Array) -> jax.Array:
        return jnp.where(jax.random.uniform(key, params.shape) < 0.1, 3, -1 / 3)

    return adasto.noise.custom(sample, sigma)
