"""Problems and optimizers by name: `name,setting=value,...` or `module:name,setting=value,...`."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax

import adasto
from adasto.arguments import whole_number

_LAWS = ("gaussian", "uniform", "rademacher", "student_t")
_DATA_PROBLEMS = ("logistic_regression", "robust_regression", "low_rank", "mlp")


@dataclasses.dataclass(frozen=True)
class Choice:
    """A function that makes a problem or an optimizer, with the settings typed for it."""

    text: str
    make: Callable[..., Any]
    settings: dict[str, Any]

    @property
    def accepted(self) -> list[str]:
        parameters = inspect.signature(self.make).parameters.values()
        return [x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]

    def __post_init__(self) -> None:
        for name in self.settings.keys() - set(self.accepted):
            raise ValueError(
                f"{self.text} has no setting {name}. It has: {', '.join(self.accepted) or 'none'}."
            )

    def __call__(self, **cell: Any) -> Any:
        """Make it, with those of the cell's settings that it has."""
        return self.make(**self.settings | {k: v for k, v in cell.items() if k in self.accepted})


def problem(text: str) -> Choice:
    name, settings = _split(text)
    if ":" in name:
        return Choice(text, _imported(name), settings)
    name = name.lower().replace("-", "_")
    if name in adasto.landscapes.__all__:
        return Choice(text, functools.partial(_landscape, name), settings)
    if name in _DATA_PROBLEMS:
        return Choice(text, functools.partial(_data_problem, name), settings)
    known = ", ".join([*adasto.landscapes.__all__, *_DATA_PROBLEMS])
    raise ValueError(f"There is no problem {name!r}. Choose from {known}, or give module:name.")


def optimizer(text: str) -> Choice:
    name, settings = _split(text)
    if ":" in name:
        return Choice(text, _imported(name), settings)
    name = name.lower()
    if name == "adaptive":
        return Choice(text, _adaptive, settings)
    ours = name in ("annealed", "adagrad", "rmsprop")
    make = getattr(adasto if ours else optax, name.removeprefix("optax."), None)
    rate = inspect.signature(make).parameters.get("learning_rate") if callable(make) else None
    if make is None or rate is None:
        raise ValueError(
            f"There is no optimizer {name!r}. Choose adaptive, annealed, adagrad, rmsprop, an "
            "optax name such as adam, or give module:name."
        )
    return Choice(
        text, make, ({"learning_rate": 0.01} if rate.default is rate.empty else {}) | settings
    )


def axes(texts: list[str]) -> dict[str, list[Any]]:
    """A grid from `name=a,b,c`, `name=first:last:count` and `name=first:last:count:log`."""
    grid = {}
    for text in texts:
        name, _, given = (part.strip() for part in text.partition("="))
        name, values = name.replace("-", "_"), [value(x) for x in given.split(",") if x.strip()]
        if not values or name in grid:
            raise ValueError(
                f"Give each --grid axis once, as name=a,b or name=0:1:5, not {text!r}."
            )
        if ":" in given and name not in ("problem", "optimizer"):
            try:
                first, last, count = given.removesuffix(":log").split(":")
                space = np.geomspace if given.endswith(":log") else np.linspace
                count = whole_number("count", value(count), most=10**6)
                values = [float(f"{x:.12g}") for x in space(float(first), float(last), count)]
            except (ValueError, TypeError):
                raise ValueError(
                    f"Write a range as first:last:count[:log], not {given!r}."
                ) from None
        whole = name in ("dim", "batch_size") and all(
            type(x) is float and x.is_integer() for x in values
        )
        grid[name] = [int(x) for x in values] if whole else values
    return grid


def value(text: str) -> Any:
    """An int, a float or a boolean if the text spells one, else the text."""
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())


def _split(text: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = (part.strip() for part in text.rstrip(", ").split(","))
    for pair in pairs:
        if "=" not in pair:
            raise ValueError(f"Write settings as name=value, as in well,dim=3; got {pair!r}.")
    split = (pair.partition("=") for pair in pairs)
    return name, {key.strip().replace("-", "_"): value(given) for key, _, given in split}


def _imported(name: str) -> Callable[..., Any]:
    """A user's object, from a module in the current folder or from a file's path."""
    module, _, attribute = name.rpartition(":")
    path = Path(module)
    is_file = path.suffix == ".py"
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    found = getattr(importlib.import_module(path.stem if is_file else module), attribute, None)
    if found is None:
        raise ValueError(f"The module {module} has no {attribute!r}.")
    return found if callable(found) else lambda: found


def _landscape(
    name: str, /, dim: int = 2, noise: str = "gaussian", sigma: Any = 0.1, s: Any = 0.0
) -> Any:
    if noise not in _LAWS:
        raise ValueError(f"noise must be one of {', '.join(_LAWS)}, not {noise!r}.")
    law = getattr(adasto.noise, noise)
    law(sigma)  # refuses a bad level, which a schedule would hide
    return getattr(adasto.landscapes, name)(dim, noise=law(adasto.power_law(sigma, s)))


def _data_problem(name: str, /, batch_size: Any = 8, s: Any = None) -> Any:
    size = batch_size if s is None else adasto.power_law(batch_size, -2 * s)
    return getattr(adasto.datasets, name)(size)


def _adaptive(learning_rate: Any = 0.5, beta: Any = 0.6, r: Any = 0.5, eps: Any = 1.0) -> Any:
    return adasto.theory.Regime(beta, r, gamma1=learning_rate, eps=eps).optimizer()
