"""Text that tells one equation from another, the same in every process."""

import enum
import functools
import hashlib
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend import core

from adasto.arguments import is_key
from adasto.jaxprs.traced import CALLS

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.dtype, np.generic)
_LIBRARIES = tuple(
    f"{path}{os.sep}" for path in (Path(jax.__file__).parent, Path(__file__).parents[1])
)


class Description(NamedTuple):
    text: str
    opaque: tuple[Any, ...] = ()
    """Python objects in the code, such as a callback's function, which no text can stand for."""


_DESCRIBED: weakref.WeakKeyDictionary[core.Jaxpr, Description] = weakref.WeakKeyDictionary()


def digest(tokens: Iterable[Any]) -> str:
    """SHA-256 of a sequence of strings and arrays."""
    total = hashlib.sha256()
    for token in tokens:
        if not isinstance(token, str):
            array = np.asarray(jax.random.key_data(token) if is_key(token) else token)
            content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            token = f"{array.dtype} {array.shape} {content.hexdigest()}"
        total.update(token.encode(errors="backslashreplace") + b"\0")
    return total.hexdigest()


def is_sealed(jaxpr: core.Jaxpr) -> bool:
    """Whether a jitted function is JAX's or ours, and so holds no setting or data of the user's."""
    source = jaxpr.debug_info.func_filename or ""
    return source.startswith(_LIBRARIES) and not _describe_jaxpr(jaxpr).opaque


def describe_operation(name: str, params: dict[str, Any], context: Any, opaque: list[Any]) -> str:
    """An equation without its operands. What it cannot describe is appended to `opaque`."""
    if name in CALLS:
        return _describe(params[CALLS[name]], opaque)
    if name == "reduce":  # its jaxpr says what its Python function does
        params = params | {"computation": None}
    settings = (f"{key}={_describe(value, opaque)}" for key, value in sorted(params.items()))
    return f"{name}[{' '.join(settings)}]{_describe_context(context)}"


def describe_literal(literal: Any) -> str:
    return f"{literal.aval.dtype}:{np.asarray(literal.val).item()!r}"


@functools.lru_cache(maxsize=64)
def _describe_context(context: Any) -> str:
    """JAX's options at an equation, some of which change what it computes."""
    return digest([repr(context)])[:12]


def _describe(value: Any, opaque: list[Any]) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, core.Jaxpr):
        text, inner = _describe_jaxpr(value)
        opaque.extend(inner)
        return text
    if type(value).__name__ == "PRNGImpl" and value.seed.__module__.startswith("jax."):
        return value.name
    if isinstance(value, tuple | list):
        return f"({','.join(_describe(item, opaque) for item in value)})"
    if isinstance(value, type) and value.__module__.startswith(("jax.", "numpy")):
        return value.__name__
    if type(value).__module__.startswith("jax") and not callable(value):
        text = repr(value)
        if not isinstance(value, jax.Array) and " at 0x" not in text and "CustomNode" not in text:
            return text
    opaque.append(value)
    return "?"


def _describe_jaxpr(jaxpr: core.Jaxpr) -> Description:
    """JAX keeps the jaxprs of its own functions, so each is read once."""
    if known := _DESCRIBED.get(jaxpr):
        return known
    numbers = {var: str(k) for k, var in enumerate(jaxpr.all_invars)}
    tokens, opaque = [str(var.aval) for var in jaxpr.all_invars], []
    tokens.extend(digest([x]) for x in jaxpr.consts if not isinstance(x, jax.core.Tracer))
    if jaxpr.consts:
        opaque.append(Embedded())

    def atoms(items: Iterable[Any]) -> Iterable[str]:
        return (describe_literal(x) if type(x) is core.Literal else numbers[x] for x in items)

    for each in jaxpr.eqns:
        tokens.append(describe_operation(each.primitive.name, each.params, each.ctx, opaque))
        tokens.extend(atoms(each.invars))
        for var in each.outvars:
            numbers[var] = str(len(numbers))
    described = Description(digest([*tokens, "out", *atoms(jaxpr.outvars)]), tuple(opaque))
    if not opaque:  # an object of the user's could refer back to the jaxpr, and keep it for ever
        _DESCRIBED[jaxpr] = described
    return described


class Embedded(NamedTuple):
    """Stands among the opaque objects for arrays that stay inside the code. The text has them."""
