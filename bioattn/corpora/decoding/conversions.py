"""Report the information that decoding discards from a file."""

from enum import IntFlag, auto

import pandas as pd

from bioattn._core.errors import format_names


class Conversion(IntFlag):
    """The lossy conversions that were applied to one file."""

    NONE = 0
    FIRST_FRAME = auto()
    COMPOSITED = auto()
    MONO = auto()


_CONVERSION_NOTES = {
    Conversion.FIRST_FRAME: "Files with several frames or pages, of which only the first is used",
    Conversion.COMPOSITED: "Images with transparency, which are composited on white",
    Conversion.MONO: "Stereo or multichannel files, which are mixed to mono",
}


def describe_conversions(files: pd.DataFrame) -> list[str]:
    """Return a note for each `Conversion` flag set in `files["conversions"]`, with a count and a few ids."""
    notes = []
    for conversion, description in _CONVERSION_NOTES.items():
        if ids := sorted(set(files["id"][files["conversions"].to_numpy(int) & int(conversion) > 0])):
            notes.append(f"{description}: {len(ids)} ({format_names(ids, 3)}).")
    return notes
