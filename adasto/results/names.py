"""Refusing, before a study runs, a name that its Dataset, its estimates or its file cannot hold."""

import collections
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

PER_RUN = ("status", "ended_at", "stuck")
_RESERVED = (*PER_RUN, "run", "step", "samples", "adasto.state")
_KEYWORDS = ("self", "indexers", "method", "tolerance", "drop")
"""xarray's `sel` takes these as its own arguments, and some would then select nothing."""
_OF_ESTIMATES = ("value", "low", "high", "diverged", "unresolved", "note", "destination")
_IN_FILES = re.compile(r"leaf\d+(_dim\d+)?|_nc4_non_coord_.*")
_NETCDF = re.compile(r"(\w|[^\x00-\x7f])[^/]*(?<! )")
_MOST_BYTES = 240
"""netCDF allows 256, and a metric's dimensions add a suffix."""


def check_name(name: Any, role: str = "a metric") -> None:
    if not isinstance(name, str):
        raise TypeError(f"The name of {role} must be a string, not {name!r}.")
    if name in _RESERVED or _IN_FILES.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name {role}: results use {', '.join(_RESERVED)} and leaf0, leaf1, ..."
        )
    if not (
        _NETCDF.fullmatch(name) and name.isprintable() and unicodedata.is_normalized("NFC", name)
    ):
        raise ValueError(
            f"{name!r} cannot name {role}: netCDF needs printable text without '/', in Unicode's "
            "composed form, that starts with a letter, a digit or '_' and does not end in a space."
        )
    if len(name.encode()) > _MOST_BYTES:
        raise ValueError(
            f"{name[:30]!r}... cannot name {role}: it is over {_MOST_BYTES} bytes long."
        )


def check_axis(name: Any) -> None:
    check_name(name, "an axis")
    if name in _KEYWORDS:
        raise ValueError(f"{name!r} cannot name an axis: it is an argument of xarray's `sel`.")
    if name in _OF_ESTIMATES:
        raise ValueError(f"{name!r} cannot name an axis: estimates use {', '.join(_OF_ESTIMATES)}.")


def check_columns(names: list[str], ranks: list[int], axes: Iterable[str]) -> None:
    """Check the recorded arrays of a study against each other and against the grid's axes."""
    for name, count in collections.Counter(names).items():
        check_name(name)
        if count > 1:
            raise ValueError(f"Two metrics would both be named {name!r}.")
    for clash in set(names).intersection(axes):
        raise ValueError(f"{clash!r} names both an axis and a metric.")
    taken = {*names, *axes}
    for name, rank in zip(names, ranks, strict=True):
        for clash in taken.intersection(own_dimensions(name, rank)):
            raise ValueError(f"{clash!r} is taken: it names a dimension of the metric {name!r}.")


def own_dimensions(name: str, rank: int) -> list[str]:
    """The names of the axes of a metric's value."""
    return [f"{name}_dim{k}" for k in range(rank)]
