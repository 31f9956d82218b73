"""Grids of stimuli, Grad-CAM maps and feature maps."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bioattn._core.errors import InputError
from bioattn._core.validation import as_list
from bioattn.plots.figure import PaperFigure, escape_text

if TYPE_CHECKING:
    from bioattn.models.backbone import Backbone, Stimuli

_TILE_INCHES = 1.7
_LINE_LENGTH = 22


def stimuli(
    arrays: Sequence[np.ndarray] | np.ndarray | xr.DataArray,
    labels: Sequence[object] | None = None,
    *,
    backbone: "Backbone | None" = None,
    columns: int = 6,
    title: str = "",
) -> PaperFigure:
    """Draw a grid of pictures or spectrograms, with captions.

    Spectrograms share one colour scale, and have their lowest frequency at the bottom.

    Args:
        arrays: uint8 (height, width, 3) pictures or (frequency, time) spectrograms. With a backbone, they
            may be the output of `sample_trials` or `make_stimuli`, sounds included.
        labels: A caption for each. By default, those that come with the stimuli.
        backbone: The model whose front end turns stimuli into pictures. By default they are drawn as given.
        columns: The maximum number of stimuli in a row. The default is 6.
        title: A heading. By default there is none.

    Returns:
        The figure.

    Examples:
        >>> len(stimuli([np.eye(8), np.ones((8, 8))], ["sweep", "noise"]).axes)
        2
    """
    return _draw_tiles(_convert_to_tiles(arrays, backbone), _get_labels(arrays, labels), columns, title)


def _draw_tiles(tiles: list[np.ndarray], labels: list[object], columns: int, title: str) -> PaperFigure:
    """Draw `tiles` (RGB images or spectrograms), captioned by `labels`, in rows of up to `columns`."""
    if not tiles or len(labels) != len(tiles):
        raise InputError(f"need stimuli and a label for each; got {len(tiles)} stimuli, {len(labels)} labels")
    if not isinstance(columns, Integral) or columns < 1:
        raise InputError(f"columns must be 1 or more, not {columns!r}")
    for tile in tiles:
        if tile.ndim != 2 and (tile.shape[2:] != (3,) or tile.dtype != np.uint8):
            raise InputError(f"a stimulus is uint8 (height, width, 3) or 2-D, not {tile.dtype} {tile.shape}")
    levels = np.concatenate([[], *(tile[np.isfinite(tile)] for tile in tiles if tile.ndim == 2)])
    low, high = (levels.min(), levels.max()) if levels.size else (0, 1)

    columns = min(columns, len(tiles))
    row_count, heading = math.ceil(len(tiles) / columns), escape_text(title, 16 * columns)
    # In a caption that is longer than a line, each item starts a new line.
    texts = [text.replace(" + ", "\n+ ") if len(text) > _LINE_LENGTH else text for text in map(str, labels)]
    captions = [escape_text(text, _LINE_LENGTH) for text in texts]
    row_height = _TILE_INCHES + 0.14 * max(len(caption.splitlines()) for caption in captions)
    figure = PaperFigure(_TILE_INCHES * columns, row_height * row_count + 0.25 * len(heading.splitlines()))
    if heading:
        figure.suptitle(heading, fontsize="large")
    for number, (tile, caption) in enumerate(zip(tiles, captions, strict=True), 1):
        ax = figure.add_subplot(row_count, columns, number, box_aspect=1)
        if tile.ndim == 2:
            ax.imshow(tile, origin="lower", aspect="auto", cmap="magma", vmin=low, vmax=high)
        else:
            ax.imshow(tile)
        ax.set_title(caption, fontsize="small", pad=3)
        ax.set_axis_off()
    return figure


def _convert_to_tiles(arrays: Any, backbone: "Backbone | None") -> list[np.ndarray]:
    """Return the stimuli `arrays` as images from `backbone`'s front end or, if it is None, unchanged."""
    if backbone is not None and not hasattr(backbone, "frontend"):
        raise InputError(f"backbone= takes a Backbone, from load_backbone, not a {type(backbone).__name__}")
    if not hasattr(arrays, "__len__"):
        raise InputError(f"stimuli must be a list or an array, not a {type(arrays).__name__}")
    return [np.asarray(array) for array in (backbone.frontend.depict(arrays) if backbone else arrays)]


def _get_labels(arrays: Any, labels: Sequence[object] | None) -> list[object]:
    """Return `labels` or, if it is None, the `caption` coordinate of `arrays`, or else empty strings."""
    if labels is not None:
        return as_list(labels)
    captions = getattr(arrays, "coords", {}).get("caption")
    return [""] * len(arrays) if captions is None else captions.values.tolist()


def grad_cam_maps(
    backbone: "Backbone",
    stimuli: "Stimuli",
    maps: Mapping[str, xr.DataArray] | xr.DataArray,
    labels: Sequence[object] | None = None,
) -> PaperFigure:
    """Draw a row of stimuli, then a row of Grad-CAM maps over them for each result of `grad_cam`.

    Sounds are shown as spectrograms. Each map's colours run from 0 to its peak, which is printed above it.

    Args:
        backbone: The model that was passed to `grad_cam`.
        stimuli: The stimuli that were passed to `grad_cam`.
        maps: One result of `grad_cam`, or several by the name of their row.
        labels: A caption for each stimulus. By default, those that come with the stimuli.

    Returns:
        The figure.
    """
    count, rows = len(stimuli), maps if isinstance(maps, Mapping) else {"": maps}
    if not rows or any(np.ndim(row) != 3 or len(row) != count for row in rows.values()):
        raise InputError(f"maps= takes one or more named results of grad_cam, each for these {count} stimuli")
    tiles = _convert_to_tiles(stimuli, backbone) * (1 + len(rows))
    heatmaps = [heatmap for row in rows.values() for heatmap in row.values]
    captions = [*_get_labels(stimuli, labels), *(f"peak {heatmap.max():.2g}" for heatmap in heatmaps)]
    layers = ", ".join(dict.fromkeys(str(row.attrs.get("layer", "")) for row in rows.values()))
    figure = _draw_tiles(tiles, captions, count, f"Grad-CAM at {layers}")
    for ax, heatmap in zip(figure.axes[count:], heatmaps, strict=True):
        tile, normalized = ax.images[0], heatmap / (heatmap.max() or 1)
        tile.set_cmap("gray")
        overlay = ax.imshow(normalized, "inferno", aspect=ax.get_aspect(), origin=tile.origin)
        overlay.set(extent=tile.get_extent(), interpolation="bilinear", alpha=0.6, clim=(0, 1))
    for ax, label in zip(figure.axes[count::count], (escape_text(name, 20) for name in rows), strict=True):
        ax.text(-0.04, 0.5, label, transform=ax.transAxes, rotation=90, ha="right", va="center")
    return figure


def feature_maps(activity: xr.Dataset, stimulus: int = 0, count: int = 6) -> PaperFigure:
    """Draw the feature maps that one stimulus activates most, in a row for each layer.

    Each map has its own colour scale.

    Args:
        activity: From `record`, or one layer of it.
        stimulus: The index of the stimulus among those recorded. The default is 0.
        count: The number of maps for each layer. The default is 6.

    Returns:
        The figure.
    """
    recordings = list(activity.data_vars.values()) if isinstance(activity, xr.Dataset) else [activity]
    if not recordings or not all(isinstance(maps, xr.DataArray) and maps.ndim == 4 for maps in recordings):
        raise InputError("activity= takes a recording of maps with rows and columns, from record")
    if stimulus not in range(-len(recordings[0]), len(recordings[0])):
        raise InputError(f"stimulus= takes one number from 0 to {len(recordings[0]) - 1}; got {stimulus!r}")
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"count= takes a whole number from 1; got {count!r}")
    layers = [maps[stimulus] for maps in recordings]
    origin: Any = "lower" if activity.attrs.get("modality") == "audio" else "upper"
    figure = PaperFigure(1.3 * count + 0.3, 1.45 * len(layers))
    for axes, maps in zip(figure.subplots(len(layers), count, squeeze=False), layers, strict=True):
        for ax in axes:
            ax.set(xticks=[], yticks=[], frame_on=False)
        axes[0].set_ylabel(escape_text(maps.name, 16), fontsize="small")
        for ax, channel in zip(axes, np.argsort(-maps.values.mean((1, 2))), strict=False):
            ax.imshow(maps[channel], origin=origin, interpolation="nearest")
            ax.set_title(f"map {channel}", fontsize="small", pad=3)
    return figure
