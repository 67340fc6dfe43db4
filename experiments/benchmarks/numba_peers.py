"""`own_optimizer` on the bump and on logistic regression, as Numba `prange` loops."""

from typing import Any

import numba  # pyright: ignore[reportMissingImports]
import numpy as np

_parallel = numba.njit(parallel=True, fastmath=True)
_inline = numba.njit(fastmath=True, inline="always")


@_inline
def _schedules(steps: int) -> Any:
    n = np.arange(1, steps + 1)
    return (0.1 * n**-0.7).astype(np.float32), (n**-0.5).astype(np.float32)


@_inline
def _update(x: Any, w: Any, g: Any, gamma: Any, p: Any) -> None:
    for j in range(len(x)):
        x[j] -= gamma * g[j] / np.sqrt(w[j] + np.float32(0.01))
        w[j] += gamma * (p * g[j] * g[j] - w[j])


@_parallel
def bump(runs: int, steps: int, dim: int) -> Any:
    params = np.zeros((runs, dim), np.float32)
    gamma, p = _schedules(steps)
    for run in numba.prange(runs):
        x, w, g = np.zeros(dim, np.float32), np.ones(dim, np.float32), np.empty(dim, np.float32)
        for n in range(steps):
            for j in range(dim):
                g[j] = x[j] + np.random.standard_normal()
            g[0] -= 4 * x[0] / (1 + x[0] * x[0]) ** 2
            _update(x, w, g, gamma[n], p[n])
        params[run] = x
    return params


@_parallel
def logistic(runs: int, steps: int, features: Any, signs: Any, batch: int) -> Any:
    rows, dim = features.shape
    params = np.zeros((runs, dim), np.float32)
    gamma, p = _schedules(steps)
    for run in numba.prange(runs):
        x, w, g = np.zeros(dim, np.float32), np.ones(dim, np.float32), np.empty(dim, np.float32)
        for n in range(steps):
            for j in range(dim):
                g[j] = np.float32(2e-3) * x[j]
            for _ in range(batch):
                row, margin = np.random.randint(rows), np.float32(0)
                for j in range(dim):
                    margin += features[row, j] * x[j]
                weight = -signs[row] / (np.float32(1) + np.exp(signs[row] * margin))
                weight /= np.float32(batch)
                for j in range(dim):
                    g[j] += weight * features[row, j]
            _update(x, w, g, gamma[n], p[n])
        params[run] = x
    return params
