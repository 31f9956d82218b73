"""A 3 × 3 convolution in fewer multiplications: Winograd's F(4, 3), by small torch matrix products.

Each 6 input rows are transformed, convolved with 1 × 3 filters, and transformed into 4 output rows: 6 row
convolutions instead of 12. In float32 the columns are transformed too, in 6 × 6 tiles, which leaves a quarter
of the multiplications. In bfloat16 that would double the number of rounding steps.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor
from torch.nn import functional

from bioattn._core.precision import has_amx

POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])
"""Interpolation points besides ∞: low rounding error, and input and output transforms exact in bfloat16."""
TILE, SPAN = 4, 6
"""The side length of an output tile, and of the input that it depends on."""
MAX_CHUNK_ROWS = 64
"""The most rows to transform at once. The matrices are banded but stored dense, so more would waste work."""
CHUNK_TILES = 400
"""The approximate number of tiles to multiply by the filters at once."""


def is_faster(weight: Tensor, rows: int) -> bool:
    """Predict whether Winograd's method beats direct convolution with `weight` on a map of `rows` rows."""
    # The transforms add memory traffic, which pays off only in wide layers, on few cores without AMX.
    filter_count = weight.shape[0] * weight.shape[1]
    if rows < 12 or torch.get_num_threads() > 8:
        return False
    if weight.dtype == torch.float32:
        return filter_count >= 128 * 128
    return filter_count * min(rows, 28) >= 256 * 256 * 28 and rows <= MAX_CHUNK_ROWS and not has_amx()


@functools.cache
def _build_transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the 1-D matrices that map (6 inputs to 6, 3 weights to 6, 6 products to 4 outputs)."""
    inputs, products = np.zeros((SPAN, SPAN)), np.zeros((TILE, SPAN))
    weights = np.eye(SPAN, 3, k=3 - SPAN)
    inputs[-1], products[-1, -1] = polyfromroots(POINTS), 1
    for index, point in enumerate(POINTS):
        others = np.delete(POINTS, index)
        inputs[index, :-1] = polyfromroots(others)
        weights[index] = point ** np.arange(3) / np.prod(point - others)
        products[:, index] = point ** np.arange(TILE)
    return inputs, weights, products


@functools.cache
def _build_tile_transforms() -> list[Tensor]:
    """Return the [input, weight, output] Winograd matrices for flattened 2-D tiles."""
    return [torch.tensor(np.kron(matrix, matrix), dtype=torch.float32) for matrix in _build_transforms()]


def make_tile_filters(weight: Tensor) -> Tensor:
    """Transform an (out, in, 3, 3) `weight` into (36, in, out) filters for `convolve_tiles`."""
    return torch.tensordot(_build_tile_transforms()[1], weight.flatten(2).permute(2, 1, 0), 1)


def convolve_tiles(x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """Convolve channels-last 4-D `x`, padded by 1, with `filters` from `make_tile_filters`; add `bias`."""
    input_transform, _, output_transform = _build_tile_transforms()
    items, channels, rows, columns = x.shape
    tile_rows, tile_columns = math.ceil(rows / TILE), math.ceil(columns / TILE)
    padding = (0, 0, 1, TILE * tile_columns + 1 - columns, 1, TILE * tile_rows + 1 - rows)
    y = x.new_empty(items, tile_rows, TILE, tile_columns, TILE, len(bias))
    chunk_size = max(1, CHUNK_TILES // (tile_rows * tile_columns))
    for chunk, out in zip(x.permute(0, 2, 3, 1).split(chunk_size), y.split(chunk_size), strict=True):
        tiles = functional.pad(chunk, padding).unfold(1, SPAN, TILE).unfold(2, SPAN, TILE)
        transformed = input_transform @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(SPAN**2, -1)
        products = torch.bmm(transformed.view(SPAN**2, -1, channels), filters)
        outputs = output_transform @ products.flatten(1)
        outputs = outputs.view(TILE, TILE, len(chunk), tile_rows, tile_columns, -1)
        torch.add(outputs.permute(2, 3, 0, 4, 1, 5), bias, out=out)
    y = y.view(items, TILE * tile_rows, TILE * tile_columns, -1)
    return y[:, :rows, :columns].contiguous().permute(0, 3, 1, 2)


def make_row_filters(weight: Tensor) -> Tensor:
    """Transform an (out, in, 3, 3) `weight` into six (out, in, 1, 3) filters for `convolve_rows`."""
    return torch.einsum("nr,oirc->noic", weight.new_tensor(_build_transforms()[1]), weight).unsqueeze(3)


def convolve_rows(x: Tensor, filters: Sequence[Callable[[Tensor], Tensor]], bias: Tensor) -> Tensor:
    """Convolve channels-last 4-D `x`, padded by 1. Each of `filters` applies one of `make_row_filters`."""
    items, channels, rows, columns = x.shape
    y = x.new_empty(items, rows, columns, len(bias))
    bias_row, chunk_size = bias.repeat(1, columns), MAX_CHUNK_ROWS // rows
    for chunk, out in zip(x.permute(0, 2, 3, 1).split(chunk_size), y.split(chunk_size), strict=True):
        input_matrix, output_matrix = _build_row_transforms(len(chunk), rows, x.dtype)
        transformed = input_matrix @ chunk.reshape(-1, columns * channels)
        transformed = transformed.view(SPAN, len(chunk), -1, columns, channels).permute(0, 1, 4, 2, 3)
        parts = [convolve(part) for convolve, part in zip(filters, transformed, strict=True)]
        flat = [part.permute(0, 2, 3, 1).reshape(-1, bias_row.numel()) for part in parts]
        torch.mm(output_matrix, torch.cat([*flat, bias_row]), out=out.view(-1, bias_row.numel()))
    return y.permute(0, 3, 1, 2)


@functools.cache
def _build_row_transforms(items: int, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return (input, output) matrices for `items` maps of `rows` rows. The last output column adds bias."""
    input_transform, _, output_transform = _build_transforms()
    tiles = math.ceil(rows / TILE)
    input_blocks = np.zeros((SPAN, items, tiles, items, TILE * tiles + 2))
    output_blocks = np.zeros((items, TILE * tiles, SPAN, items, tiles))
    for item, tile in np.ndindex(items, tiles):
        input_blocks[:, item, tile, item, TILE * tile : TILE * tile + SPAN] = input_transform
        output_blocks[item, TILE * tile : TILE * (tile + 1), :, item, tile] = output_transform
    # Padding rows are zero, so their columns are omitted.
    input_matrix = input_blocks[..., 1 : rows + 1].reshape(-1, items * rows)
    output_matrix = np.c_[output_blocks[:, :rows].reshape(items * rows, -1), np.ones(items * rows)]
    return torch.tensor(input_matrix, dtype=dtype), torch.tensor(output_matrix, dtype=dtype)
