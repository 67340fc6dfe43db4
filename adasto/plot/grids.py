"""An estimate over two axes of a grid."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib.colors
import matplotlib.patheffects
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from adasto import stats
from adasto.plot.canvas import axes, literal
from adasto.results.labels import label

_OUTLINE = [matplotlib.patheffects.withStroke(linewidth=3.5, foreground="white")]
_LINES: Any = (("black", "-"), ("crimson", "--"), ("darkorange", ":"), ("navy", "-."))


def heatmap(
    estimate: stats.Estimate,
    x: str | None = None,
    y: str | None = None,
    *,
    regions: Mapping[str, Callable[..., Any]] | None = None,
    log: bool = False,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The values of an estimate over two axes. Grey cells have no finite value.

    `regions` maps labels to tests of the two coordinates, given by name, such as those of
    `adasto.theory.regions`; each is outlined. A cross marks cells in which runs diverged, and a
    ring cells with unresolved runs. `style` goes to `ax.pcolormesh`.
    """
    if not isinstance(estimate, stats.Estimate):
        raise TypeError("heatmap draws an estimate, such as stats.mean(result, step=result.steps).")
    names = list(estimate.coords)
    x = x or next((name for name in names if name != y), "")
    y = y or next((name for name in names if name != x), "")
    if sorted(names) != sorted([x, y]):
        raise ValueError(f"A heatmap needs two axes, not {names}. Choose with estimate.sel(...).")
    ax, table = axes(ax), estimate.data.transpose(y, x)
    table = table.sortby([name for name in names if estimate.coords[name].dtype.kind != "U"])
    columns, rows = table[x].values, table[y].values
    if log:
        style["norm"] = matplotlib.colors.LogNorm(style.pop("vmin", None), style.pop("vmax", None))
    values = np.ma.masked_invalid(table["value"].values)
    mesh = ax.pcolormesh(np.arange(len(columns)), np.arange(len(rows)), values, **style)
    ax.set_facecolor("0.85")
    ax.figure.colorbar(mesh, ax=ax, label=literal(estimate.name))
    handles: list[Any] = []
    if values.mask.any():
        handles.append(Patch(color="0.85", label="unreached" if estimate.horizon else "no value"))
    for what, marker in (("diverged", "x"), ("unresolved", "o")):
        if table[what].any():
            row, column = np.nonzero(table[what].values)
            look: Any = {"color": "crimson", "fillstyle": "none", "label": f"some {what}"}
            handles += ax.plot(column, row, marker, path_effects=_OUTLINE, **look)
    for (region, inside), (colour, dashes) in zip((regions or {}).items(), itertools.cycle(_LINES)):
        _outline(ax, inside, {x: columns, y: rows}, colour, dashes)
        handles.append(Patch(fill=False, edgecolor=colour, linestyle=dashes, label=literal(region)))
    for axis, name, labels in ((ax.xaxis, x, columns), (ax.yaxis, y, rows)):
        ticks = range(0, len(labels), -(-len(labels) // 12))
        texts = [literal(label(labels, place, digits=3)) for place in ticks]
        axis.set_ticks(ticks, texts)
        axis.set_label_text(literal(name))
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))
    if handles:
        ax.legend(
            handles=handles,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.15),
            ncols=2,
            fontsize="small",
        )
    return ax


def _outline(
    ax: Axes, inside: Callable[..., Any], labels: dict[str, np.ndarray], colour: str, dashes: str
) -> None:
    """Cells are evenly spaced whatever their values, so a boundary is interpolated."""
    (x, columns), (y, rows) = labels.items()
    if (
        "U" in (columns.dtype.kind, rows.dtype.kind)
        or columns.dtype == object
        or rows.dtype == object
    ):
        raise ValueError("Regions need two numeric axes.")
    # Beyond the outermost centres the values stay put, which keeps them valid settings.
    places = [np.linspace(-0.5, len(values) - 0.5, 160) for values in (columns, rows)]
    across, up = (
        np.interp(p, np.arange(len(v)), v) for p, v in zip(places, (columns, rows), strict=True)
    )
    mask = np.array([[bool(inside(**{x: a, y: b})) for a in across] for b in up], float)
    mask[[0, -1]] = mask[:, [0, -1]] = 0
    if mask.any():
        lines = ax.contour(*places, mask, [0.5], colors=colour, linestyles=dashes, linewidths=1.6)
        lines.set_path_effects(_OUTLINE)  # pyright: ignore[reportArgumentType]
