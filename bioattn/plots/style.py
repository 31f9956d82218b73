"""Colours and line styles of mechanisms and of reference levels."""

import string
import zlib
from enum import StrEnum
from typing import Any

import matplotlib
import xarray as xr

from bioattn.analysis.legacy_format import parse_mechanism_coordinates
from bioattn.analysis.schema import MECHANISM_COORDINATES
from bioattn.plots.figure import get_rc_scale

LineStyle = dict[str, Any]  # keyword arguments of `Axes.plot`
BLACK, GREY = "#222222", "#777777"


class Reference(StrEnum):
    """A level that attention is compared with. Its value is its label in a legend."""

    BASELINE = "no attention"
    THRESHOLD_ONLY = "no attention, threshold moved"
    DISTRACTOR_ERRORS = "no attention: distractor's word"
    REFIT = "readout refitted"
    CHANCE = "chance"

    @property
    def style(self) -> LineStyle:
        """The properties of this level's line, with its label."""
        color, dashes, width = {
            Reference.BASELINE: (BLACK, "-", 0.9),
            Reference.THRESHOLD_ONLY: (BLACK, (0, (5, 3)), 0.9),
            Reference.DISTRACTOR_ERRORS: (GREY, "--", 0.9),
            Reference.REFIT: (GREY, (0, (6, 2, 1, 2)), 1.1),
            Reference.CHANCE: (GREY, (0, (1, 2)), 1.1),
        }[self]
        return {"label": self.value, "color": color, "linestyle": dashes, "linewidth": width}


# From Okabe and Ito's and Paul Tol's palettes for colour-blind readers.
_MECHANISMS_BY_COLOR = {
    "#0072B2": ["tuning"],
    "#D55E00": ["gradient", "coord"],
    "#009E73": ["learned"],
    "#CC79A7": ["spatial"],
    "#661100": ["gaingrad", "tuning-time", "sk"],
    "#56B4E9": ["uncentred", "se"],
    "#882255": ["cue", "cue-freq"],
    "#332288": ["tuning+spatial", "tuning-freq", "gam"],
    "#999999": ["uniform"],
    "#555555": ["bias"],
    "#DDAA33": ["tuning-additive", "uncentred-freq", "eca"],
    "#44AA99": ["tuning-positive", "splat"],
    "#AA4499": ["tuning-normalized", "cam"],
    "#117733": ["learned-freq"],
    "#CC6677": ["learned-time", "cbam"],
    "#999933": ["da"],
    "#000000": ["global"],
}
_COLORS = {name: color for color, names in _MECHANISMS_BY_COLOR.items() for name in names}
PALETTE = tuple(_MECHANISMS_BY_COLOR)
_FALLBACK_COLORS = ("#E69F00", "#AA4499", "#882255", "#999933", "#D55E00", "#56B4E9", "#661100")
"""For user-defined mechanisms. The colours of `tuning` and `learned` are excluded."""
_MARKERS = {  # by axis and rule, or by module
    **{"additive": "s", "positive": "^", "normalized": "D"},
    **{"freq": "v", "freq-additive": "P", "freq-positive": "<", "freq-normalized": "d"},
    **{"time": ">", "time-additive": "X", "time-positive": "p", "time-normalized": "h"},
    **{"gam": "P", "cam": "X", "da": "p", "se": "h", "cbam": "<"},
    **{"coord": ">", "eca": "d", "sk": "H", "splat": "*", "global": "8"},
}
_CONTROL_STYLES: dict[str, tuple[Any, str]] = {  # (linestyle, marker fillstyle) by control
    "": ("-", "full"),
    "shuffled": (":", "none"),
    "negated": ("-.", "bottom"),
    "wrong-cue": ("--", "left"),
    "swapped": ((0, (7, 2)), "top"),
    "uncued": ((0, (4, 1, 1, 1, 1, 1)), "right"),
}


def assign_mechanism_styles(data: xr.Dataset | xr.DataArray) -> dict[str, LineStyle]:
    """Return a distinct style for each name along `attention`. A duplicate style gets a numeric marker."""
    names = data["attention"].values.tolist()
    if "attention_source" not in data.coords:  # only sweeps record the components
        data = data.assign_coords(parse_mechanism_coordinates(names))
    components = zip(names, *(data[name].values.tolist() for name in MECHANISM_COORDINATES[:3]), strict=True)
    styles: dict[str, LineStyle] = {}
    used: set[tuple[str, str, str]] = set()
    # Mechanisms that the user renamed come last, so that the others keep their standard styles.
    for name, source, rule, control in sorted(components, key=lambda row: not row[0].startswith(row[1])):
        style = styles[name] = get_mechanism_style(source, rule, control)
        if (style["color"], style["marker"], style["fillstyle"]) in used:
            style |= {"marker": f"${len(styles)}$", "markersize": 7, "fillstyle": "full"}
            if not control:
                style["color"] = min(_FALLBACK_COLORS, key=[color for color, _, _ in used].count)
        used.add((style["color"], style["marker"], style["fillstyle"]))
    return styles


def get_mechanism_style(source: str, rule: str = "multiplicative", control: str = "") -> LineStyle:
    """Return the line style of the mechanism with these component names; it is the same in every figure.

    There are more mechanisms than safe colours, so markers differ too: a user-defined source gets its
    initial. A control has the colour of its mechanism, and a dashed line.
    """
    mechanism = source if rule == "multiplicative" else f"{source}-{rule}"
    source, _, variant = mechanism.split("+")[0].partition("-")
    has_color, (dashes, fill) = source in _COLORS, _CONTROL_STYLES.get(control, ("--", "none"))
    source_color = _COLORS.get(source, _FALLBACK_COLORS[zlib.crc32(source.encode()) % len(_FALLBACK_COLORS)])
    initial = next((letter for letter in source if letter in string.ascii_letters), "X").upper()
    return {
        "color": _COLORS.get(mechanism, source_color),
        "marker": _MARKERS.get(variant or mechanism, "o" if has_color else rf"$\mathbf{{{initial}}}$"),
        "markersize": (7 if not has_color else 6 if control else 4.5) * get_rc_scale("lines.markersize"),
        "fillstyle": fill if has_color else "full",
        "markerfacecoloralt": "white",
        "linestyle": dashes,
        "linewidth": matplotlib.rcParams["lines.linewidth"],
    }
