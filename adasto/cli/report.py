"""What a command prints and writes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from adasto.results.files import check_writable, replacing
from adasto.results.status import Status

_FORMATS = (".png", ".svg", ".pdf")


class Report:
    """Collects findings as text and as JSON. It checks the paths before any work is done."""

    def __init__(self, as_json: bool, figure: Path | None = None, save: Path | None = None) -> None:
        if figure and figure.suffix.lower() not in _FORMATS:
            raise ValueError(f"--figure must end in {', '.join(_FORMATS)}, not {figure.name!r}.")
        if len({check_writable(path) for path in (figure, save) if path}) < bool(figure) + bool(
            save
        ):
            raise ValueError("--figure and --save name the same file.")
        self._as_json, self._figure, self._save = as_json, figure, save
        self._facts: dict[str, Any] = {}

    def add(self, text: Any = None, **facts: Any) -> None:
        """Print text now, and keep facts for JSON. With no text, the facts print themselves."""
        self._facts |= facts
        for item in () if self._as_json else facts.values() if text is None else [text]:
            if item != "":
                print(item, flush=True)

    def study(self, result: Any, text: str | None = None, **names: str) -> None:
        counts = {s.name.lower(): np.sum(result.status == s, axis=-1).tolist() for s in Status}
        runs = result.status.shape[-1]
        facts = {"runs": runs, "steps": result.steps, "seed": result.seed, "status": counts}
        self.add(text or result, **names, **facts)

    def destinations(self, ends: Any, radius: float | None) -> None:
        near = f"{radius:g}" if radius else "a third of the way to the next point, or 0.25"
        names = ends.coords["destination"]
        lines = [f"  {name}: {ends.text((k,))}" for k, name in enumerate(names) if ends.value[k]]
        self.add("\n".join([f"Where the runs ended (within {near})", *lines]), destinations=ends)

    def finish(self, result: Any = None, draw: Callable[[Any], Any] | None = None) -> None:
        """Write the files that were asked for. `draw` takes a matplotlib figure."""
        if self._save:
            result.save(self._save)
            self.add(f"Result: {self._save}", saved=str(self._save))
        if self._figure and draw:
            from matplotlib.figure import Figure

            figure = Figure(figsize=(7, 4.5), dpi=130, layout="constrained")
            draw(figure)
            with replacing(self._figure) as file:
                figure.savefig(file, format=self._figure.suffix[1:].lower())
            self.add(f"Figure: {self._figure}", figure=str(self._figure))
        if self._as_json:
            print(json.dumps(self._facts, default=lambda estimate: estimate.to_dict()))
