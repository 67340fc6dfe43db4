"""Whether Theorems 1 and 3 cover given exponents. Arithmetic is exact, so boundaries are right."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from adasto.arguments import real_number

_HALF = Fraction(1, 2)
_RELATIONS = {
    "<": operator.lt,
    "≤": operator.le,
    ">": operator.gt,
    "≥": operator.ge,
    "=": operator.eq,
}

Basis = Literal["stated", "derived"]


@dataclasses.dataclass(frozen=True)
class Condition:
    """One inequality, with the values of its two sides."""

    formula: str
    left: Fraction
    right: Fraction
    basis: Basis = "stated"
    """Whether the paper's text states it, or it is derived from the text."""

    @property
    def relation(self) -> str:
        return next(sign for sign in _RELATIONS if f" {sign} " in self.formula)

    @property
    def holds(self) -> bool:
        return _RELATIONS[self.relation](self.left, self.right)

    def __str__(self) -> str:
        sides = f"{float(self.left):.12g} {self.relation} {float(self.right):.12g}"
        return (
            f"{self.formula}: {sides} {'holds' if self.holds else 'does not hold'} ({self.basis})"
        )


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What one theorem says of a setting."""

    theorem: str
    claim: str
    assumes: str
    exponents: dict[str, Fraction]
    rule: Callable[..., list[Condition]] = dataclasses.field(repr=False)
    on_scales: tuple[Condition, ...] = ()
    """What it asks of the constants in front of the power laws, where those are known."""

    @functools.cached_property
    def conditions(self) -> list[Condition]:
        return [*self.rule(**self.exponents), *self.on_scales]

    @property
    def covered(self) -> bool:
        return all(condition.holds for condition in self.conditions)

    @property
    def basis(self) -> Basis:
        return "derived" if any(each.basis == "derived" for each in self.conditions) else "stated"

    @functools.cached_property
    def nearby(self) -> dict[str, float] | None:
        """The closest covered setting in steps of 0.05, or None if these exponents will do."""
        if all(each.holds for each in self.rule(**self.exponents)):
            return None
        *own, p_limit = self.exponents.values()
        axes = [{x, *(Fraction(k, 20) for k in range(21))} for x in own]
        # p_limit changes only if no choice of the exponents would do.
        for limit in (p_limit, Fraction(0)):
            for point in sorted(
                itertools.product(*axes), key=lambda p: (_distance(p, own), p[::-1])
            ):
                if all(each.holds for each in self.rule(*point, limit)):
                    return dict(zip(self.exponents, map(float, (*point, limit)), strict=True))
        raise AssertionError("every theorem covers some point of the lattice")

    def __bool__(self) -> bool:
        return self.covered

    def __str__(self) -> str:
        lines = [f"{self.theorem}: {'covered' if self.covered else 'not covered'} ({self.basis})."]
        if self.covered:
            lines.append(f"  {self.claim}, provided that {self.assumes}.")
        else:
            lines.append("  The theorem says nothing about this setting, either way.")
        lines += [f"  {'✓' if each.holds else '✗'} {each}" for each in self.conditions]
        if self.nearby:
            lines.append(f"  Covered nearby: {_spelled(self.nearby)}")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Guarantees:
    """The verdicts of Theorems 1 and 3. False means "not covered", not that the claim is untrue."""

    convergence: Verdict
    trap_avoidance: Verdict

    @property
    def converges(self) -> bool:
        return self.convergence.covered

    @property
    def avoids_traps(self) -> bool:
        return self.trap_avoidance.covered

    @property
    def reasons(self) -> list[str]:
        """Every condition with its numbers."""
        verdicts = (self.convergence, self.trap_avoidance)
        return [f"{v.theorem}: {each}" for v in verdicts for each in v.conditions]

    def given(self, for_both: dict[str, Any], for_traps: dict[str, Any]) -> Guarantees:
        """The verdicts if also some named constants must be positive."""

        def requiring(verdict: Verdict, constants: dict[str, Any]) -> Verdict:
            pairs = ((name, Fraction(real_number(name, x))) for name, x in constants.items())
            failed = (Condition(f"{name} > 0", x, Fraction(0)) for name, x in pairs if x <= 0)
            return dataclasses.replace(verdict, on_scales=tuple(failed))

        return Guarantees(
            requiring(self.convergence, for_both),
            requiring(self.trap_avoidance, for_both | for_traps),
        )

    def __repr__(self) -> str:
        return (
            f"{_spelled(self.convergence.exponents)}\n\n{self.convergence}\n\n{self.trap_avoidance}"
        )


def guarantees(*, beta: float, r: float, s: float = 0.0, p_limit: float = 0.0) -> Guarantees:
    """What is proved for γ_n ∝ n^−β, |p_n − p_limit| ≲ n^−r, q_n → q > 0 and σ_n ∝ n^−s.

    A float counts as the fraction that it spells: 0.1 + 0.2 is 3/10.
    """
    given = {"beta": beta, "r": r, "s": s, "p_limit": p_limit}
    exact = {name: _exact(name, value) for name, value in given.items()}
    if exact["p_limit"] < 0:
        raise ValueError(f"p_limit must not be negative, not {p_limit}.")
    return Guarantees(
        Verdict(
            "Theorem 1 (convergence)",
            "Almost surely θ converges to a critical point and w to 0",
            "f meets H_f and the noise is centred with a fourth moment",
            exact,
            _convergence,
        ),
        Verdict(
            "Theorem 3 (trap avoidance)",
            "Almost surely θ does not converge to a local maximum (the prose adds hyperbolic "
            "saddles)",
            "f also has two derivatives, the noise is elliptic, and |q_n − q| = O(p_n)",
            exact,
            _trap_avoidance,
        ),
    )


def regions(**fixed: float) -> dict[str, Callable[..., bool]]:
    """Tests for `adasto.plot.heatmap`, given the exponents that are not its axes.

    The last is the authors' guess at how far trap avoidance reaches, which nobody has proved.
    """

    def guessed(**cell: float) -> bool:
        beta, r, s, _ = guarantees(**fixed, **cell).convergence.exponents.values()
        return _HALF < beta <= 1 and _HALF <= r <= 1 and 0 <= s <= _HALF

    return {
        "Theorem 1: converges": lambda **cell: guarantees(**fixed, **cell).converges,
        "Theorem 3: avoids traps": lambda **cell: guarantees(**fixed, **cell).avoids_traps,
        "the authors' guess": guessed,
    }


def _convergence(beta: Any, r: Any, s: Any, p_limit: Any) -> list[Condition]:
    zero = Fraction(0)
    return [
        Condition("β > 1/2", beta, _HALF),
        Condition("β ≤ 1", beta, Fraction(1)),
        Condition("r ≥ 0", r, zero),
        Condition("s ≥ 0", s, zero),
        Condition("r + 2s > 1 − β", r + 2 * s, 1 - beta)
        if p_limit == 0
        else Condition("2s > 1 − β", 2 * s, 1 - beta, "derived"),
    ]


def _trap_avoidance(beta: Any, r: Any, s: Any, p_limit: Any) -> list[Condition]:
    zero, bounds_on_r = Fraction(0), "derived" if s > 0 else "stated"
    return [
        Condition("p_limit = 0", p_limit, zero),
        Condition("β > 1/2", beta, _HALF),
        Condition("β < 1", beta, Fraction(1)),
        Condition("s ≥ 0", s, zero),
        Condition("s ≤ (1 − β)/2", s, (1 - beta) / 2),
        Condition("r > 1 − β − 2s", r, 1 - beta - 2 * s, bounds_on_r),
        Condition("r > β/2 + s", r, beta / 2 + s, bounds_on_r),
        Condition("r < β", r, beta, bounds_on_r),
    ]


def _exact(name: str, value: Any) -> Fraction:
    if isinstance(value, Fraction):
        return value
    number = Fraction(real_number(name, value))
    narrow = np.asarray(value).dtype == np.float32
    simple = number.limit_denominator(1000 if narrow else 10**6)
    # A limit that is tiny but positive must stay positive.
    slack = 0 if name == "p_limit" and not simple else 1e-7 if narrow else 1e-15
    return simple if abs(simple - number) <= slack else number


def _distance(point: Any, own: Any) -> float:
    return round(sum(abs(float(a) - float(b)) for a, b in zip(point, own, strict=True)), 9)


def _spelled(exponents: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {float(value):.12g}" for name, value in exponents.items())
