"""Line charts as inline SVG, readable in grey."""

import io
import itertools
from collections.abc import Mapping, Sequence

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_DASHES = [(0, (5, 2)), (0, (1, 1.5)), (0, (6, 2, 1, 2)), (0, (10, 3)), (0, (3, 1, 1, 1, 1, 1))]
_COLOURS = ["#444444", "#b3541e", "#2e7d32", "#6a4c93", "#888888"]


def by_round(
    name: str, values: Sequence[float], levels: Mapping[str, float], axis_label: str
) -> Markup:
    """One curve, from round 0, against some fixed levels."""
    with rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 11}):
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(values, color="#14508c", linewidth=2, label=name)
        styles = itertools.cycle(zip(_DASHES, _COLOURS, strict=True))
        for (label, level), (dashes, colour) in zip(levels.items(), styles, strict=False):
            axes.axhline(level, linestyle=dashes, color=colour, linewidth=1.2, label=label)
        axes.set(xlabel="Round", ylabel=axis_label, xlim=(0, max(len(values) - 1, 1)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        svg = io.StringIO()
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=metadata)
    # Matplotlib escapes its own text. What comes before the root element is not valid in HTML.
    return Markup(svg.getvalue()[svg.getvalue().index("<svg") :])
