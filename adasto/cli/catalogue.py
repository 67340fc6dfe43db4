"""Problems and optimizers by name: `name,setting=value,...` or `module:name,setting=value,...`."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optax

import adasto
from adasto.arguments import signature_of
from adasto.cli.settings import as_declared, split

_LAWS = ("gaussian", "uniform", "rademacher", "student_t")
_DATA_PROBLEMS = ("logistic_regression", "robust_regression", "low_rank", "mlp")
_NEIGHBOURS: list[str] = []
"""The modules that the user's latest file imported from its own folder."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """A function that makes a problem or an optimizer, with the settings typed for it."""

    text: str
    make: Callable[..., Any]
    settings: dict[str, Any]

    @property
    def accepted(self) -> list[str]:
        parameters = signature_of(self.make).parameters.values()
        return [x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]

    def __post_init__(self) -> None:
        for name in self.settings.keys() - set(self.accepted):
            raise ValueError(
                f"{self.text} has no setting {name}. It has: {', '.join(self.accepted) or 'none'}."
            )

    def __call__(self, **cell: Any) -> Any:
        """Make it, with those of the cell's settings that it has."""
        given = self.settings | {k: v for k, v in cell.items() if k in self.accepted}
        parameters = signature_of(self.make).parameters
        return self.make(**{name: as_declared(parameters[name], x) for name, x in given.items()})


def problem(text: str) -> Choice:
    name, settings = split(text)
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
    name, settings = split(text)
    if ":" in name:
        return Choice(text, _imported(name), settings)
    name = name.lower()
    if name == "adaptive":
        return Choice(text, _adaptive, settings)
    ours = name in ("annealed", "adagrad", "rmsprop")
    last = name.removeprefix("optax.").removeprefix("contrib.")
    make = getattr(adasto if ours else optax if hasattr(optax, last) else optax.contrib, last, None)
    parameters = signature_of(make).parameters if inspect.isfunction(make) else {}
    if make is None or not any("learning_rate" in parameter for parameter in parameters):
        raise ValueError(
            f"There is no optimizer {name!r}. Choose adaptive, annealed, adagrad, rmsprop, a name "
            "from optax or optax.contrib such as adam, or give module:name."
        )
    rate = parameters.get("learning_rate")
    if rate and rate.default is rate.empty and "learning_rate" not in settings:
        return optimizer(f"{text.rstrip(', ')},learning_rate=0.01")
    return Choice(text, make, settings)


def _imported(name: str) -> Callable[..., Any]:
    """A user's object, from a module in the current folder or from a file's path."""
    module, _, attribute = name.rpartition(":")
    found = getattr(_module(module), attribute, None)
    if found is None:
        raise ValueError(f"The module {module} has no {attribute!r}.")
    return found if callable(found) else lambda: found


def _module(name: str) -> types.ModuleType:
    if not name.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(name)
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {name}.")
    # Two files may have one name, and so may the modules that they import from beside them.
    unique = f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    if unique not in sys.modules:
        while _NEIGHBOURS:
            sys.modules.pop(_NEIGHBOURS.pop(), None)
        sys.path.insert(0, str(path.parent))
        spec: Any = importlib.util.spec_from_file_location(unique, path)
        before = {unique, *sys.modules}
        sys.modules[unique] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[unique])
        beside = {each.name for each in pkgutil.iter_modules([path.parent])}
        beside |= {each.name for each in path.parent.iterdir() if each.is_dir()}
        _NEIGHBOURS.extend(x for x in sys.modules.keys() - before if x.split(".")[0] in beside)
    return sys.modules[unique]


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
