"""What every plot needs."""

from typing import Any

from matplotlib.axes import Axes


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # chooses a back end, which a caller with axes has done

    return plt.subplots(layout="constrained")[1]


def literal(text: Any) -> str:
    """A name as it was typed. matplotlib reads `$` as mathematics, and hides a leading `_`."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
