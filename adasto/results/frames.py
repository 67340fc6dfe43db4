"""Results and estimates as pandas tables."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from adasto.results.names import PER_RUN
from adasto.results.status import Status

if TYPE_CHECKING:
    import pandas


def long_form(axes: dict[str, np.ndarray], columns: dict[str, Any]) -> pandas.DataFrame:
    """A row for each combination of the axes' labels. The columns broadcast to those axes."""
    import pandas

    shape = tuple(map(len, axes.values()))
    labels = {
        name: values.reshape(-1, *[1] * (len(axes) - 1 - place))
        for place, (name, values) in enumerate(axes.items())
    }
    return pandas.DataFrame(
        {name: np.broadcast_to(x, shape).ravel() for name, x in (labels | columns).items()}
    )


def result_frame(result: Any) -> pandas.DataFrame:
    import pandas

    axes = result.grid | {"run": result.run_indices}
    columns = {name: getattr(result, name) for name in PER_RUN}
    if len(result.checkpoints):
        axes["step"] = result.checkpoints
        columns = {name: values[..., None] for name, values in columns.items()}
        columns["samples"] = result.samples[..., None, :]
    for name, values in result.metrics.items():
        # pandas has no 16-bit floats to compute with.
        values = values.astype(np.float32) if values.dtype in (np.float16, jnp.bfloat16) else values
        for index in np.ndindex(values.shape[len(axes) :]):
            columns[f"{name}{list(index) or ''}"] = values[..., *index]
    frame = long_form(axes, columns)
    frame["status"] = pandas.Categorical.from_codes(frame["status"], [x.name for x in Status])  # pyright: ignore
    return frame
