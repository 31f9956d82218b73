"""The figure class of all plots, and text that follows the user's matplotlib settings."""

import io
import textwrap
from collections.abc import Iterable
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.text import Text

from bioattn._core.errors import InputError

# matplotlib's own font lacks East Asian and Indic scripts. These fonts come with Linux, macOS or Windows.
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans Devanagari", "WenQuanYi Micro Hei", "Arial Unicode MS"),
    *("Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)


def get_rc_setting(name: Any, default: Any) -> Any:
    """Return `rcParams[name]` if the user has changed it, and otherwise `default`."""
    is_changed = matplotlib.rcParams[name] != matplotlib.rcParamsDefault[name]
    return matplotlib.rcParams[name] if is_changed else default


def get_rc_scale(name: Any) -> float:
    """Return the ratio of `rcParams[name]` to matplotlib's default."""
    return matplotlib.rcParams[name] / matplotlib.rcParamsDefault[name]


def estimate_line_length(inches: float, font_size: str | float) -> int:
    """Estimate how many characters of `font_size` fit in a line `inches` wide. The minimum is 12."""
    return max(12, int(72 * inches / (0.56 * FontProperties(size=font_size).get_size_in_points())))


def get_width_inches(artist: Axes | Figure | SubFigure) -> float:
    """Return the current width of `artist`. Constrained layout may resize axes when the figure is drawn."""
    return artist.bbox.width / artist.figure.dpi


def escape_text(text: object, line_length: int | None = None) -> str:
    """Escape `$`, so that matplotlib does not parse `text` as mathtext, and wrap it to any `line_length`."""
    lines = [textwrap.fill(line, line_length) if line_length else line for line in str(text).splitlines()]
    return "\n".join(lines).replace("$", r"\$")


def wrap_text(text: str, inches: float, font_size: str | float) -> str:
    """Escape `text`, and wrap it to a width of `inches`."""
    return escape_text(text, estimate_line_length(inches, font_size))


def set_title(ax: Axes, heading: str, caption: str = "") -> None:
    """Set the title to `heading` above `caption`, wrapped to the width of the axes."""
    font_size = get_rc_setting("axes.titlesize", "medium")
    text = f"{heading[:1].upper()}{heading[1:]}\n{caption}"
    ax.set_title(wrap_text(text, get_width_inches(ax), font_size), loc="left", fontsize=font_size)
    ax.set_label(text)  # the poster wraps the original text to another width


class PaperFigure(Figure):
    """A figure that pyplot does not track, and whose vector files have editable text.

    `width` and `height` are inches at a `font.size` of 10, and scale with that setting unless `exact` is set.
    """

    def __init__(self, width: float, height: float, *, exact: bool = False) -> None:
        scale = 1 if exact else get_rc_scale("font.size")
        super().__init__(figsize=(scale * width, scale * height), layout="constrained")

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save with TrueType fonts, and with fallback fonts for scripts that the default font lacks."""
        installed = {font.name for font in fontManager.ttflist}
        for text in self.findobj(Text):
            if max(text.get_text(), default="") > "\u052f":  # past Latin, Greek and Cyrillic
                families = [*text.get_fontfamily(), *(name for name in _FALLBACK_FONTS if name in installed)]
                text.set_fontfamily(list(dict.fromkeys(families)))
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"}):
            super().savefig(*args, **kwargs)

    def add_footnote(self, lines: Iterable[str]) -> SubFigure:
        """Extend the figure downwards with `lines` as a footnote, and return the subfigure above it."""
        width, height = self.get_size_inches()
        text = wrap_text("\n".join(lines), width, "small")
        extra = 0.1 + 0.155 * get_rc_scale("font.size") * len(text.splitlines())
        self.set_figheight(height + extra)
        self.text(0.1 / width, 0.06 / (height + extra), text, fontsize="small", color="#444444", va="bottom")
        return self.add_subfigure(self.add_gridspec(2, height_ratios=[height, extra])[0])

    def render(self, file_formats: Iterable[str], dpi: float = 100) -> dict[str, bytes]:
        """Return file contents by format, such as "png". The layout, the slow step, is computed once."""
        contents, engine = {}, self.get_layout_engine()
        for file_format in file_formats:
            self.savefig(buffer := io.BytesIO(), format=file_format, dpi=dpi)
            contents[file_format] = buffer.getvalue()
            self.set_layout_engine(None)
        self.set_layout_engine(engine)
        return contents

    def _repr_png_(self) -> bytes:
        """Render for notebooks, which display a plain Figure only after pyplot has been imported."""
        return self.render(["png"])["png"]


class PaperAxes(Axes):
    """The only axes of a `PaperFigure`. A notebook displays them as that figure."""

    def _repr_png_(self) -> bytes:
        return cast(PaperFigure, self.figure)._repr_png_()


def prepare_axes(ax: Axes | None, width: float = 5.6, height: float = 4.0) -> Axes:
    """Return `ax` or, if None, new axes in a `width` × `height` inch figure; hide top and right spines."""
    if not isinstance(ax, Axes | None):
        raise InputError(f"ax= takes one matplotlib Axes, not a {type(ax).__name__}")
    if ax is None:
        size = get_rc_setting("figure.figsize", None)
        figure = PaperFigure(*size, exact=True) if size else PaperFigure(width, height)
        ax = figure.add_subplot(axes_class=PaperAxes)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
