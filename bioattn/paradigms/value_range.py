"""Check the value range of stimulus arrays that the user passes."""

import numpy as np

from bioattn._core.errors import InputError
from bioattn.corpora import ImageFormat, SoundFormat

MAX_STANDARDIZED_VALUE = 6  # Images that have negative values and none above this were standardized already.
MAX_PIXEL_VALUE = 4 * 255
MAX_AMPLITUDE = 100
"""Added noise may exceed full scale. Values above these two limits are samples of another bit depth."""


def check_stimulus_scale(stimuli: np.ndarray, stimulus_format: ImageFormat | SoundFormat) -> None:
    """Raise an InputError unless images are scaled from 0 to 255, or sounds from −1 to 1."""
    if not stimuli.size:
        return
    minimum, maximum = float(stimuli.min()), float(stimuli.max())
    actual = f"got values from {minimum:g} to {maximum:g}"
    if isinstance(stimulus_format, SoundFormat):
        if max(maximum, -minimum) > MAX_AMPLITUDE:
            raise InputError(f"sounds must have full scale at ±1; {actual}. Divide 16-bit samples by 32768")
    elif stimulus_format.shape != (1, 1):  # A row of tabular data is one pixel, on any scale.
        is_standardized = minimum < 0 and maximum <= MAX_STANDARDIZED_VALUE
        if 0 < maximum <= 1 or is_standardized or maximum > MAX_PIXEL_VALUE:
            raise InputError(
                f"images must be scaled from 0 to 255; {actual}. Multiply images in [0, 1] by 255, "
                "or pass a Backbone a tensor, which is treated as preprocessed"
            )
