"""A cache key for functions that changes when a value they read changes.

`jax.jit` knows a function by its identity, so it goes on using a global or a closure's value
that has since been changed, and compiles again for each new lambda. A key made of code and
captured values has neither fault.
"""

import dis
import functools
import gc
import os
import sys
import sysconfig
import types
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

_MOST_NODES = 50_000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}{os.sep}",
)
_OPAQUE = {"jax", "jaxlib", "logging", "threading", "pathlib", "typing", "_io", "_abc", "_pytest"}
"""Packages whose objects hold no number that a loss reads, or never change it."""
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic)


class Captured:
    """Everything reachable from a value. It keeps those objects alive, so their ids stay unique."""

    def __init__(self, root: Any) -> None:
        self._objects: list[Any] = []
        numbers: dict[int, int] = {}
        tokens, pending = [], [root]
        while pending:
            node = pending.pop()
            if isinstance(node, _PLAIN):
                tokens.append((type(node), repr(node)))
            elif id(node) in numbers:
                tokens.append(numbers[id(node)])
            else:
                numbers[id(node)] = len(self._objects)
                self._objects.append(node)
                token, children = _open(node)
                tokens.append((token, len(children)))
                pending.extend(children)
            if len(tokens) + len(pending) > _MOST_NODES:
                tokens, self._objects = [object()], []  # too much to watch: equal to nothing
                break
        self._tokens = tuple(tokens)

    def __hash__(self) -> int:
        return hash(self._tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Captured) and self._tokens == other._tokens


def _open(node: Any) -> tuple[Any, list[Any]]:
    """What tells this object from others, and the objects that it refers to."""
    if isinstance(node, types.FunctionType):
        cells = [_content(cell) for cell in node.__closure__ or ()]
        own = [node.__code__, node.__defaults__, node.__kwdefaults__, node.__dict__, *cells]
        return id(node.__globals__), own + _globals_read(node, cells)
    if isinstance(node, types.MethodType):
        return "method", [node.__func__, node.__self__]
    if isinstance(node, functools.partial):
        return type(node), [node.func, node.args, node.keywords]
    if isinstance(node, tuple | list):
        return type(node), list(node)
    if type(node) in (dict, types.MappingProxyType):
        return dict, [*node, *node.values()]
    if isinstance(node, type):
        return id(node), [] if _is_library(node) else [*vars(node).values(), *node.__bases__]
    package = type(node).__module__.partition(".")[0]
    if package in ("numpy", "pandas") and hasattr(node, "__array__"):
        return _array_token(node), []
    if package == "adasto" and hasattr(node, "__dict__"):  # names with "_" are caches
        return type(node), [value for name, value in vars(node).items() if name[0] != "_"]
    if package in _OPAQUE or isinstance(node, types.ModuleType):
        is_rule = isinstance(node, jax.custom_jvp | jax.custom_vjp)
        return id(node), list(vars(node).values()) if is_rule else []
    # Whatever it holds, in a dict, in slots or as a property. Asking for the dict first keeps
    # Python from changing how it stores the attributes between two looks.
    return id(node), [type(node), getattr(node, "__dict__", None), *gc.get_referents(node)]


def _array_token(node: Any) -> Any:
    array = np.asarray(node)
    owner = array.base if type(array.base) is np.ndarray else array
    if (
        array is not node
        or array.flags.writeable
        or owner.flags.writeable
        or not owner.flags.owndata
    ):
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return id(node), array.shape, zlib.crc32(content)
    # Read-only, as a problem's own copies are.
    return (array.dtype, array.shape, array.tobytes()) if array.size <= 4096 else id(node)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _globals_read(function: types.FunctionType, cells: list[Any]) -> list[Any]:
    """The globals that a user's function names, also as attributes of the user's modules."""
    if function.__code__.co_filename.startswith(_LIBRARIES):
        return []
    names = _names(function.__code__)
    found = [
        function.__globals__[name]
        for name in _global_names(function.__code__)
        if name in function.__globals__
    ]
    # A name may also be that of a module imported inside the function, or of a submodule.
    modules, seen = [*found, *cells, *map(sys.modules.get, names)], set()
    while modules:
        module = modules.pop()
        if isinstance(module, types.ModuleType) and module not in seen and not _is_library(module):
            seen.add(module)
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            found, modules = found + attributes, modules + attributes
    return found


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return (*code.co_names, *(name for each in inner for name in _names(each)))


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    own = [x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return (*own, *(name for each in inner for name in _global_names(each)))


def _is_library(owner: type | types.ModuleType) -> bool:
    """Whether a class or a module is installed code, whose insides are taken to be constant."""
    name = owner.__module__ if isinstance(owner, type) else owner.__name__
    if name.partition(".")[0] in sys.stdlib_module_names:
        return True
    return (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARIES)
