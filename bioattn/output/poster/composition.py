"""Compose the A0 poster. It is laid out at the panels' standard size and font size, and then enlarged."""

import io
import re
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import SubFigure

from bioattn.output.poster.layout import Entry, Layout, split_into_rows
from bioattn.plots.figure import PaperFigure, get_width_inches, wrap_text
from bioattn.plots.style import GREY

A0_WIDTH_MM, A0_HEIGHT_MM = 841, 1189
DPI = 100  # of the PNG, at A0 size
MIN_COLUMNS = 3
# In inches, before the poster is enlarged.
COLUMN_WIDTH, MIN_ROW_HEIGHT, MAX_ROW_HEIGHT, MARGIN = 4.5, 3.1, 4.6, 0.25
MAX_NOTE_LENGTH = 150  # characters; a panel's own figure has the full text of its notes
CREDIT = "Drawn by bioattn, after Lindsay and Miller (2018) and Song and Lindsay."
TEXT_STYLES: dict[str, dict[str, Any]] = {
    "title": {"size": 27, "weight": "bold"},
    "subtitle": {"size": 14},
    "section": {"size": 19, "weight": "bold", "color": "#0072B2"},
    "conclusion": {"size": 14},
    "headline": {"size": 11.5, "weight": "bold"},
    "notes": {"size": 8, "color": "#444444"},
}


class _Band(NamedTuple):
    """A full-width strip of the poster, whose height is `inches` plus `rows` times the row height."""

    draw: Callable[[SubFigure], object]
    inches: float = 0.0
    rows: float = 0.0


def render_poster(layout: Layout) -> dict[str, bytes]:
    """Render the poster at A0 size, and return the file content for each format."""
    from pypdf import PdfWriter

    with matplotlib.rc_context({"font.size": 10, "savefig.bbox": "standard"}):
        figure = _draw_poster(layout)
        scale = A0_WIDTH_MM / 25.4 / figure.get_figwidth()
        contents = figure.render(("png", "pdf", "svg"), dpi=DPI * scale)
    # matplotlib's PDF backend fixes the page size at the figure's size, and has no scale factor.
    pdf, enlarged = PdfWriter(clone_from=io.BytesIO(contents["pdf"])), io.BytesIO()
    pdf.pages[0].scale_by(scale)
    pdf.pages[0].compress_content_streams()
    pdf.write(enlarged)
    svg_size = f'width="{A0_WIDTH_MM}mm" height="{A0_HEIGHT_MM}mm"'.encode()
    svg = re.sub(rb'width="\S+" height="\S+"', svg_size, contents["svg"], count=1)
    return contents | {"pdf": enlarged.getvalue(), "svg": svg}


def _draw_poster(layout: Layout) -> PaperFigure:
    """Draw `layout` on the smallest figure of A0 proportions in which rows have `MIN_ROW_HEIGHT` or more."""
    rows = [row for section in layout.sections for row in split_into_rows(section.entries)]
    column_count = max(MIN_COLUMNS, *(sum(panel.width for panel, _ in row) for row in rows))
    width = COLUMN_WIDTH * column_count + 2 * MARGIN
    while True:
        bands = _build_bands(layout, column_count, width - 2 * MARGIN)
        height, row_count = width * A0_HEIGHT_MM / A0_WIDTH_MM, sum(band.rows for band in bands)
        available = height - 2 * MARGIN - sum(band.inches for band in bands)
        if available >= MIN_ROW_HEIGHT * row_count:
            break
        width *= 1.03

    figure, row_height = PaperFigure(width, height, exact=True), min(available / row_count, MAX_ROW_HEIGHT)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.02, hspace=0)
    bottom_margin = MARGIN + available - row_height * row_count
    heights = [MARGIN, *(band.inches + band.rows * row_height for band in bands), bottom_margin]
    widths = [MARGIN, width - 2 * MARGIN, MARGIN]
    grid = figure.add_gridspec(len(heights), 3, height_ratios=heights, width_ratios=widths)
    for index, band in enumerate(bands, 1):
        band.draw(figure.add_subfigure(grid[index, 1]))
    return figure


def _build_bands(layout: Layout, column_count: int, width: float) -> list[_Band]:
    """Return the poster's bands from top to bottom, for `width` inches in `column_count` columns."""
    bands, notes, column_width = [], [CREDIT], width / column_count

    def add_text(text: str, kind: str, padding: float = 0.0) -> None:
        """Append a band of any `text` in the style `TEXT_STYLES[kind]`, with `padding` inches above it."""
        if wrapped := _wrap_text(text, kind, width):
            bands.append(_Band(partial(_draw_text, wrapped, kind), padding + _measure_height(wrapped, kind)))

    add_text(layout.title, "title")
    add_text(layout.subtitle, "subtitle")
    for section in layout.sections:
        add_text(section.title, "section", padding=0.12)
        add_text(section.conclusion, "conclusion")
        for row in split_into_rows(section.entries):
            draw_row = partial(_draw_row, [panel.width for panel, _ in row], column_count)
            texts = [_wrap_text(text, "headline", column_width * panel.width - 0.1) for panel, text in row]
            if any(texts):
                draw = partial(draw_row, [partial(_draw_text, text, "headline") for text in texts])
                bands.append(_Band(draw, max(_measure_height(text, "headline") for text in texts)))
            draw = partial(draw_row, [partial(_draw_entry, entry) for entry in row])
            bands.append(_Band(draw, rows=max(panel.height for panel, _ in row)))
            notes += [note for panel, _ in row for note in panel.notes]
    footnote = " ".join(textwrap.shorten(note, MAX_NOTE_LENGTH) for note in dict.fromkeys(notes))
    add_text(footnote, "notes", padding=0.1)
    return bands


def _wrap_text(text: str, kind: str, width: float) -> str:
    """Escape `text` and wrap it to `width` inches in the style `TEXT_STYLES[kind]`."""
    style = TEXT_STYLES[kind]
    return wrap_text(text, width, style["size"] * (1.12 if "weight" in style else 1))


def _measure_height(text: str, kind: str) -> float:
    """Return the height in inches of wrapped `text` in the style `TEXT_STYLES[kind]`."""
    return 0.06 + 1.3 * TEXT_STYLES[kind]["size"] / 72 * len(text.splitlines())


def _draw_text(text: str, kind: str, figure: SubFigure) -> None:
    """Draw `text` at the bottom left of `figure`, in the style `TEXT_STYLES[kind]`."""
    figure.text(0.1 / get_width_inches(figure), 0, text, va="bottom", **TEXT_STYLES[kind])


def _draw_row(
    spans: Sequence[int], column_count: int, draws: Sequence[Callable[[SubFigure], object]], band: SubFigure
) -> None:
    """Call each of `draws` on a subfigure of `band` that is `spans[i]` of its `column_count` columns wide."""
    grid = band.add_gridspec(1, column_count)
    for draw, (start, stop) in zip(draws, pairwise(accumulate(spans, initial=0)), strict=True):
        draw(band.add_subfigure(grid[start:stop]))


def _draw_entry(entry: Entry, figure: SubFigure) -> None:
    """Draw `entry`'s panel in `figure`. If it has a headline, the axes' titles become small captions."""
    entry.panel.draw(figure=figure)
    for ax in figure.axes:
        if entry.headline and ax.get_title("left"):
            text = "; ".join(str(ax.get_label()).splitlines())
            caption = wrap_text(text, 0.85 * get_width_inches(ax), "x-small")
            ax.set_title(caption, loc="left", fontsize="x-small", color=GREY)
