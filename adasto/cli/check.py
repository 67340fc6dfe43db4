"""`adasto check`."""

from fractions import Fraction
from typing import Annotated, Any

import typer

import adasto
from adasto.cli import options


def _fraction(text: str) -> Fraction:
    try:
        return Fraction(text)
    except ValueError, ZeroDivisionError:
        raise typer.BadParameter(f"write a number such as 0.6 or 2/3, not {text!r}.") from None


def _exponent(meaning: str, *names: str) -> Any:
    return typer.Option(*names, parser=_fraction, metavar="X", help=meaning)


def check(
    beta: Annotated[
        Fraction, _exponent("The step falls as n^-beta. Fractions like 2/3 are exact.")
    ],
    r: Annotated[Fraction, _exponent("p approaches its limit as n^-r.", "--r", "-r")],
    s: Annotated[
        Fraction, _exponent("The noise falls as n^-s: the batch grows as n^2s.", "--s", "-s")
    ] = Fraction(0),
    p_limit: Annotated[
        Fraction, _exponent("The limit of p: positive for RMSProp and Adagrad.")
    ] = Fraction(0),
    json: options.Json = False,
) -> None:
    """Say whether the paper's theorems cover given exponents, and why."""
    from adasto.cli.report import Report

    exponents: dict[str, Any] = {"beta": beta, "r": r, "s": s, "p_limit": p_limit}
    found, report = adasto.theory.guarantees(**exponents), Report(json)

    def plain(verdict: Any) -> dict[str, Any]:
        conditions = [
            {
                "formula": c.formula,
                "left": float(c.left),
                "right": float(c.right),
                "holds": c.holds,
                "basis": c.basis,
            }
            for c in verdict.conditions
        ]
        return {"basis": verdict.basis, "conditions": conditions, "nearby": verdict.nearby}

    report.add(
        found,
        converges=found.converges,
        avoids_traps=found.avoids_traps,
        convergence=plain(found.convergence),
        trap_avoidance=plain(found.trap_avoidance),
    )
    report.finish()
