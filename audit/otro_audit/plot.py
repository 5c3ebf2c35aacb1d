"""A study as a picture."""

import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from otro_audit.estimate import Observer, bits, bits_in_subset, recovered
from otro_audit.lengths import Chats
from otro_audit.study import Study
from otro_base import files
from otro_base.errors import UnavailableError, UsageError

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {
    "unprotected": "#c0392b",
    "paper_unpadded": "#e69f00",
    "paper_padded": "#8e6bbf",
    "otro": "#0072b2",
    "lengths_only": "#555555",
}
_CHAT_COLOUR = "#009e73"


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        remedy = f"Name a file in an existing folder that ends in {', '.join(_FORMATS)}."
        raise UsageError(f"can't plot to {path}", remedy)
    if not find_spec("matplotlib"):
        raise UnavailableError("--plot needs matplotlib", "pip install matplotlib")


def plot(study: Study, chats: Chats | None, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = 2 if chats else 1
    figure = Figure((12, 4 * rows), layout="constrained")
    (left, middle, right), *below = figure.subplots(rows, 3, width_ratios=[2, 2, 3], squeeze=False)
    observers, count = study.observers, len(study.observers["otro"].suspects)
    colours = [next(c for kin, c in _COLOURS.items() if n.startswith(kin)) for n in observers]
    _bars(left, middle, observers, colours)
    if chats:
        _bars(below[0][0], below[0][1], chats.observers, [_CHAT_COLOUR])
        below[0][2].set_visible(False)

    sizes = np.unique(np.geomspace(2, count, 24).round().astype(int))
    for name, colour in _COLOURS.items():
        curve = [bits_in_subset(observers[name].suspects, size) for size in sizes]
        right.plot(sizes, curve, "o" if name == "lengths_only" else "-", color=colour, label=name)
    right.set(title="Bits left, by the size of the set", xscale="log", xlabel="Prompts")
    right.spines[["top", "right"]].set_visible(False)
    right.legend(frameon=False)

    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    files.write(path, picture.getvalue())


def _bars(left: Any, right: Any, observers: dict[str, Observer], colours: list[str]) -> None:
    labels = [f"{name} ({observer.source})" for name, observer in observers.items()]
    for axes, measure, form in (left, recovered, "{:.1%}"), (right, bits, "{:.2f}"):
        bars = axes.barh(labels, [measure(o.suspects) for o in observers.values()], color=colours)
        axes.bar_label(bars, fmt=form, padding=3)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
        axes.tick_params(left=False, labelleft=axes is left, bottom=False, labelbottom=False)
    count = len(next(iter(observers.values())).suspects)
    left.set(title=f"Recovered, among {count:,} prompts", xlim=(0, 1.3))
    right.set(title=f"Bits left, of {np.log2(count):.2f}", xmargin=0.25)
