"""The common style and rendering of figures."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

WIDTH_IN = 10.0
TEXT_COLOUR, SECONDARY_COLOUR, BORDER_COLOUR = "#1d2530", "#5d6877", "#d5dae1"
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6b4c9a", "#8c6239", "#8a9a1b", "#a3123a"),
)
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Do not parse dollar signs in names as math.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "airtakt",
    "font.size": 9,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#ebeef2",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), TEXT_COLOUR),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), "#9aa4b1"),
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Plot:
    """A figure and its caption. `draw` fills an empty figure, in which all text is taken literally."""

    draw: Callable[[Figure], object]
    caption: str
    height_in: float = 3.6

    def render_image(self, kind: str = "svg") -> bytes:
        """Render the figure and return the file content; `kind` is `svg` or `png`."""
        with rc_context(_STYLE), warnings.catch_warnings():
            # An SVG keeps its text, which the browser draws in a font that has the glyph.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure, file = Figure((WIDTH_IN, self.height_in), layout="constrained"), BytesIO()
            self.draw(figure)
            for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
                if axis.get_scale() == "log":
                    axis.set_major_formatter(FuncFormatter(lambda value, _: format_log_tick(value)))
                    axis.set_minor_formatter(NullFormatter())
            figure.savefig(file, format=kind, dpi=130, metadata={"Date": None})
        return file.getvalue()


def format_log_tick(value: float) -> str:
    """Format a logarithmic axis tick as plain text; Matplotlib's default labels need math parsing."""
    if 1e-3 <= value < 1e4:
        return f"{value:g}"
    digits, exponent = f"{value:e}".split("e")
    factor = "" if float(digits) == 1 else f"{float(digits):g}·"
    return f"{factor}10{str(int(exponent)).translate(_SUPERSCRIPTS)}"
