"""Judging an estimate against a claim, and explaining a failure."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from adasto.arguments import real_number
from adasto.results.labels import cell_label
from adasto.results.result import Result
from adasto.results.status import Status
from adasto.stats.estimate import Estimate
from adasto.stats.means import RUNS_IF_SKEWED, runs_to_meet

_BAD_SEEDS = 0.01


@dataclasses.dataclass(frozen=True)
class Claim:
    """That a quantity lies between two numbers."""

    at_least: float | None
    at_most: float | None
    error_rate: float

    def __post_init__(self) -> None:
        if self.at_least is None and self.at_most is None:
            raise TypeError("Give at_least, at_most or both.")
        if not self.low < self.high:
            raise ValueError(f"at_least must be below at_most: {self.at_least} and {self.at_most}.")
        if not 0 < real_number("error_rate", self.error_rate) < 0.5:
            raise ValueError(f"error_rate must lie between 0 and 0.5, not {self.error_rate}.")

    @property
    def low(self) -> float:
        return -math.inf if self.at_least is None else real_number("at_least", self.at_least)

    @property
    def high(self) -> float:
        return math.inf if self.at_most is None else real_number("at_most", self.at_most)

    @property
    def confidence(self) -> float:
        """A false claim is false on one side, so each side may have the whole error rate."""
        return 1 - 2 * self.error_rate

    def if_ample(self, estimate: Estimate) -> Estimate:
        """A mean without its bounds, unless one bad seed in a hundred would have shown."""
        needed = runs_to_meet(_BAD_SEEDS, self.error_rate)
        if estimate.runs >= needed:
            return estimate
        advice = f"too few runs: {max(needed, RUNS_IF_SKEWED):,} would do"
        why = np.where(np.isnan(estimate.value), estimate.note, advice)
        return dataclasses.replace(estimate, low=-math.inf, high=math.inf, note=why)

    def judge(
        self,
        estimate: Estimate,
        result: Result | None,
        scores: Callable[[tuple[int, ...]], Any] | None,
        *,
        tolerate_divergence: bool = True,
    ) -> Estimate:
        """Raise unless every cell bears the claim out.

        `scores(cell)` gives a number per run that is high for runs that raise the estimate.
        """
        __tracebackhide__ = True
        holds = np.asarray((estimate.low >= self.low) & (estimate.high <= self.high))
        holds = holds & (tolerate_divergence | np.equal(estimate.diverged, 0))
        if holds.all():
            return estimate
        cell = tuple(map(int, np.argwhere(~holds)[0]))
        one = estimate.sel(
            **{k: x[i] for (k, x), i in zip(estimate.coords.items(), cell, strict=True)}
        )
        found = dataclasses.replace(one, note="").text()
        sides = {"at least": self.at_least, "at most": self.at_most}
        lines = [
            f"Expected the {estimate.name} to be "
            f"{' and '.join(f'{word} {x:g}' for word, x in sides.items() if x is not None)}.",
            f"Found {found} from {estimate.runs:,} runs, at error rate {self.error_rate:g}.",
            self._diagnosis(one, tolerate_divergence),
        ]
        if cell:
            where = cell_label(estimate.coords, cell)
            lines.append(
                f"This is the cell {where}; {np.sum(~holds)} of {holds.size} cells did not pass."
            )
        if scores is not None:
            too_high = one.high > self.high and not one.value < self.low
            values = np.asarray(scores(cell))
            # If every run is on the claim's side, there is none to look at.
            if values.dtype != bool or (values == too_high).any() or one.diverged:
                lines.append(
                    _replay_hint(result, cell, values.astype(float) * (1 if too_high else -1))
                )
            elif 0 < (allowed := self.high if too_high else 1 - self.low) < 1:
                needed = runs_to_meet(allowed, self.error_rate)
                lines.append(f"No run speaks against it. Showing it takes {needed:,} such runs.")
        raise AssertionError("\n".join(lines))

    def _diagnosis(self, one: Estimate, tolerate_divergence: bool) -> str:
        if one.diverged == one.runs:
            return "Every run diverged."
        if one.diverged and not tolerate_divergence:
            return f"Runs diverged, which is the worst outcome; {one.note}."
        if one.high < self.low or one.low > self.high:
            return "The runs contradict the claim."
        if one.note and not one.diverged:
            return f"The runs cannot show it: {one.note}."
        if one.diverged or one.unresolved:
            return "There are too few runs to tell, or too many that diverged or are unresolved."
        return "There are too few runs to tell: the interval crosses a limit. Add runs."


def _replay_hint(result: Result | None, cell: tuple[int, ...], badness: np.ndarray) -> str:
    if result is None:
        return (
            f"Run {np.argmax(badness)} offends: adasto.replay it with the study's steps and seed."
        )
    diverged = result.status[cell] == Status.DIVERGED
    run = result.run_indices[np.argmax(diverged if diverged.any() else badness)]
    coordinates = (
        f"{k}={x[i].item()!r}" for (k, x), i in zip(result.grid.items(), cell, strict=True)
    )
    study = f"*build({', '.join(coordinates)})" if cell else "problem, optimizer"
    return (
        f"To see an offending run: adasto.replay({study}, run={run}, steps={result.steps}, "
        f"seed={result.seed}{', stop=stop' * result.has_stop})"
    )
