"""Settings and grids as they are typed."""

import inspect
from typing import Any

import numpy as np

from adasto.arguments import whole_number

_WORDS = {"yes": True, "on": True, "no": False, "off": False, "none": None}


def axes(texts: list[str]) -> dict[str, Any]:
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
            except ValueError, TypeError:
                raise ValueError(
                    f"Write a range as first:last:count[:log], not {given!r}."
                ) from None
        whole = name in ("dim", "batch_size") and all(
            type(x) is float and x.is_integer() for x in values
        )
        grid[name] = [int(x) for x in values] if whole else values
        if len({isinstance(x, str) for x in values}) > 1:  # such as momentum=none,0.9
            grid[name] = {str(x): x for x in values}
    return grid


def value(text: str) -> Any:
    """An int, a float or a boolean if the text spells one, else the text."""
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())


def as_declared(parameter: inspect.Parameter, given: Any) -> Any:
    """A typed setting as its parameter means it. In Python any text, even "no", is true."""
    if not isinstance(given, str | int):
        return given
    default, word = parameter.default, str(given).lower()
    if isinstance(default, str) or parameter.annotation is str:
        return given
    if word in _WORDS:
        return _WORDS[word]
    if isinstance(default, bool) and given not in (0, 1):
        raise ValueError(f"{parameter.name} must be true or false, not {given!r}.")
    if isinstance(given, str) and isinstance(default, int | float):
        raise ValueError(f"{parameter.name} must be a number, not {given!r}.")
    return given


def split(text: str) -> tuple[str, dict[str, Any]]:
    """The name and the settings of `name,setting=value,...`."""
    name, *pairs = (part.strip() for part in text.rstrip(", ").split(","))
    for pair in pairs:
        if "=" not in pair:
            raise ValueError(f"Write settings as name=value, as in well,dim=3; got {pair!r}.")
    parts = (pair.partition("=") for pair in pairs)
    return name, {key.strip().replace("-", "_"): value(given) for key, _, given in parts}
