"""Real problems on the data sets that scikit-learn bundles. They need the `data` extra.

`part` is "all", or one of "train", "validation" and "test": a fixed 60/20/20 split, scaled by
the training rows alone. Every part has the same parameters and loss, so the `objective` of one
is a held-out metric for another.
"""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adasto.arguments import whole_number
from adasto.problems.problem import CriticalPoint, Problem

__all__ = ["load", "logistic_regression", "low_rank", "mlp", "robust_regression"]

_PARTS = {"all": (0, 1), "train": (0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1)}


def load(name: str, part: str = "all") -> tuple[np.ndarray, np.ndarray]:
    """Features and targets of "breast_cancer", "diabetes", "wine" or "digits".

    Pixels are scaled to [0, 1]. Other features, and the diabetes target, are standardised.
    """
    if name not in ("breast_cancer", "diabetes", "wine", "digits"):
        raise ValueError(f"name must be breast_cancer, diabetes, wine or digits, not {name!r}.")
    if part not in _PARTS:
        raise ValueError(f"part must be one of {', '.join(_PARTS)}, not {part!r}.")
    try:
        import sklearn.datasets
    except ModuleNotFoundError:
        raise ModuleNotFoundError("adasto.datasets needs scikit-learn: install it first.") from None
    features, targets = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(targets))  # a stream that NumPy has frozen

    def rows(part: str) -> np.ndarray:
        start, stop = (round(share * len(order)) for share in _PARTS[part])
        return np.sort(order[start:stop])

    def standardised(values: np.ndarray) -> np.ndarray:
        known = values[rows("all" if part == "all" else "train")]
        return (values - known.mean(axis=0)) / known.std(axis=0)

    features = features / 16 if name == "digits" else standardised(features)
    targets = standardised(targets) if name == "diabetes" else targets
    return features[rows(part)], targets[rows(part)]


def logistic_regression(batch_size: Any = 8, *, l2: Any = 1e-3, part: str = "all") -> Problem:
    """Breast cancer diagnosis from 30 features, with a ridge penalty. Convex; starts at 0."""
    features, labels = load("breast_cancer", part)
    init = {"w": np.zeros(features.shape[1]), "b": 0.0}
    return Problem.from_data(
        partial(_logistic_loss, l2), init, (features, 2.0 * labels - 1), batch_size
    )


def robust_regression(batch_size: Any = 8, *, part: str = "all") -> Problem:
    """Diabetes progression from 10 features, under the non-convex Cauchy loss log(1 + r²)."""
    features, targets = load("diabetes", part)
    init = {"w": np.zeros(features.shape[1]), "b": 0.0}
    return Problem.from_data(_cauchy_loss, init, (features, targets), batch_size)


def low_rank(batch_size: Any = 8, *, rank: int = 2, part: str = "all") -> Problem:
    """¼‖C − UUᵀ‖² for the second moment C of 13 wine measurements, from one wine at a time.

    Each choice of at most `rank` eigenvectors of C is a critical point, and all but the leading
    ones are unstable. It starts on the saddle that skips the first eigenvector.
    """
    features, _ = load("wine", part)
    rank = whole_number("rank", rank, most=features.shape[1] - 1)
    values, vectors = np.linalg.eigh(features.T @ features / len(features))
    # An eigenvector's sign is LAPACK's choice; fixing it makes the start the same everywhere.
    columns = (vectors * np.sign(vectors[0]) * np.sqrt(values))[:, ::-1]
    offset = float(np.sum(values**2) / 4)

    def factor(chosen: Any) -> np.ndarray:
        return np.pad(columns[:, list(chosen)], ((0, 0), (0, rank - len(chosen))))

    def point(chosen: tuple[int, ...]) -> CriticalPoint:
        best = chosen == tuple(range(rank))
        kind = "minimum" if best else "strict saddle" if chosen else "maximum"
        name = f"{kind} {{{', '.join(str(k + 1) for k in chosen)}}}"
        return CriticalPoint(name, kind, factor(chosen), _outer)

    choices = (itertools.combinations(range(len(values)), size) for size in range(rank + 1))
    points = [point(chosen) for chosen in itertools.chain(*choices)]
    start = factor(range(1, rank + 1))
    return Problem.from_data(
        partial(_low_rank_loss, offset), start, features, batch_size, critical_points=points
    )


def mlp(batch_size: Any = 16, *, hidden: int = 32, part: str = "all") -> Problem:
    """Handwritten digits by a tanh network with one hidden layer, from a random start."""
    features, labels = load("digits", part)
    hidden = whole_number("hidden", hidden)
    init = partial(_mlp_start, features.shape[1], hidden)
    return Problem.from_data(_mlp_loss, init, (features, labels), batch_size)


# The losses are functions of the module, and not closures, so that the problems pickle.


def _logistic_loss(l2: Any, params: Any, batch: Any) -> jax.Array:
    x, sign = batch
    margins = sign * (x @ params["w"] + params["b"])
    return jnp.mean(jax.nn.softplus(-margins)) + l2 / 2 * jnp.sum(params["w"] ** 2)


def _cauchy_loss(params: Any, batch: Any) -> jax.Array:
    x, y = batch
    return jnp.mean(jnp.log1p((x @ params["w"] + params["b"] - y) ** 2))


def _low_rank_loss(offset: float, u: jax.Array, x: jax.Array) -> jax.Array:
    return offset - jnp.mean(jnp.sum((x @ u) ** 2, axis=1)) / 2 + jnp.sum((u.T @ u) ** 2) / 4


def _mlp_loss(params: Any, batch: Any) -> jax.Array:
    x, y = batch
    logits = jnp.tanh(x @ params["w1"] + params["b1"][None]) @ params["w2"] + params["b2"][None]
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, 10), axis=1))


def _mlp_start(inputs: int, hidden: int, key: jax.Array) -> Any:
    first, second = jax.random.split(key)
    draw = jax.nn.initializers.lecun_normal()
    return {
        "w1": draw(first, (inputs, hidden), float),
        "b1": jnp.zeros(hidden),
        "w2": draw(second, (hidden, 10), float),
        "b2": jnp.zeros(10),
    }


def _outer(u: np.ndarray) -> np.ndarray:
    return u @ np.swapaxes(u, -1, -2)
