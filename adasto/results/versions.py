"""The versions that a stored file names."""

import importlib


def library_versions() -> dict[str, str]:
    names = ("adasto", "jax", "jaxlib", "optax", "numpy")
    return {name: importlib.import_module(name).__version__ for name in names}
