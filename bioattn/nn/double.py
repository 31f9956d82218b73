"""Double Attention (Zhang et al., 2025): window attention with a second key, read from a shifted map."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .identity import init_to_zero
from .validation import check_maps, check_positive

Pair = tuple[int, int]
MIN_HEAD_WIDTH = 32


def choose_head_count(channels: int) -> int:
    """Return the largest divisor of `channels` that leaves each head `MIN_HEAD_WIDTH` channels, or 1."""
    return max((n for n in range(1, channels // MIN_HEAD_WIDTH + 1) if channels % n == 0), default=1)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Compute softmax(scale · q kᵀ + bias) v. q, k and v are (batch, window, head, token, head channel)."""
    if q.device.type == "cpu" and (bias.requires_grad or (q.requires_grad and q.dtype == torch.bfloat16)):
        # The CPU's fused kernel cannot differentiate the bias, and its backward pass is slow in bfloat16.
        # torch's fallback is slower than this, and converts everything to float32.
        return ((scale * q) @ k.mT).add_(bias).softmax(-1) @ v
    groups = q.shape[1:3]
    q, k, v, bias = (x.flatten(1, 2) for x in (q, k, v, bias.expand(1, *groups, -1, -1)))
    return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale).unflatten(1, groups)


def _rolled(x: Tensor, down: int, right: int) -> Tensor:
    """Shift a (batch, height, width, channel) map cyclically, so that y[i, j] = x[i + down, j + right]."""
    return x.roll((-down, -right), (1, 2)) if down or right else x


class WindowAttention(nn.Module):
    """Attention within windows of (batch, height, width, channel) maps. Names follow timm's Swin."""

    offsets: Tensor

    def __init__(
        self, channels: int, heads: int, window: Pair, roll: Pair, second_key: bool, wrap: bool, rescale: bool
    ) -> None:
        """Build the projections and the position bias, from the arguments of `DoubleAttentionBlock`."""
        super().__init__()
        self.heads, self.window, self.roll, self.wrap = heads, window, roll, wrap
        self.scale = (channels // heads * (2 if rescale else 1)) ** -0.5
        self.qkv = nn.Linear(channels, 3 * channels)
        self.key2 = nn.Linear(channels, channels) if second_key else None
        self.proj = nn.Linear(channels, channels)
        rows, columns = window
        table = torch.empty((2 * rows - 1) * (2 * columns - 1), heads)
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        # The table row for each (query, key) pair. The middle row is for zero offset.
        positions = (torch.arange(rows)[:, None] * (2 * columns - 1) + torch.arange(columns)).flatten()
        self.register_buffer("offsets", positions[:, None] - positions + len(table) // 2, persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        height, width = z.shape[1:3]
        q, k, v = self.qkv(_rolled(z, *self.roll)).chunk(3, -1)
        if self.key2 is not None:
            k = k + self.key2(self._shifted(z))  # Q K₁ᵀ + Q K₂ᵀ = Q (K₁ + K₂)ᵀ
        q, k, v = (self._partition(part, self.heads) for part in (q, k, v))
        attended = attend(q, k, v, self._bias(height, width).to(q.dtype), self.scale)
        return _rolled(self.proj(self._reassemble(attended, height, width)), -self.roll[0], -self.roll[1])

    def _shifted(self, z: Tensor) -> Tensor:
        """Return the second key's input: the map `z`, shifted by half a window and then by `self.roll`."""
        down, right = (side // 2 for side in self.window)
        if self.wrap:
            return _rolled(z, down + self.roll[0], right + self.roll[1])
        padded = functional.pad(z, (0, 0, 0, right, 0, down))
        return _rolled(padded[:, down:, right:], *self.roll).contiguous()

    def _bias(self, height: int, width: int) -> Tensor:
        """Return a map's (..., head, query, key) position bias, with −inf for padded and wrapped keys."""
        bias = self.relative_position_bias_table.T[:, self.offsets].contiguous()
        if not (any(self.roll) or height % self.window[0] or width % self.window[1]):
            return bias
        rows, columns = (
            torch.arange(size, device=bias.device) < size - roll
            for size, roll in zip((height, width), self.roll, strict=True)
        )
        # Tokens attend to each other only within a region. The padding is region 0.
        regions = self._partition((1 + rows[:, None] + 2 * columns)[None, :, :, None], 1)
        return bias + torch.where(regions == regions.mT, 0, -math.inf)

    def _partition(self, x: Tensor, heads: int) -> Tensor:
        """Split (batch, height, width, channel) into (batch, window, head, token, head channel)."""
        rows, columns = self.window
        pad_bottom, pad_right = -x.shape[1] % rows, -x.shape[2] % columns
        if pad_bottom or pad_right:
            x = functional.pad(x, (0, 0, 0, pad_right, 0, pad_bottom))
        x = x.unflatten(3, (heads, -1)).unflatten(2, (-1, columns)).unflatten(1, (-1, rows))
        return x.permute(0, 1, 3, 5, 2, 4, 6).contiguous().flatten(4, 5).flatten(1, 2)

    def _reassemble(self, x: Tensor, height: int, width: int) -> Tensor:
        """Merge (batch, window, head, token, head channel) `x` into (batch, `height`, `width`, channel)."""
        windows_per_row = (width - 1) // self.window[1] + 1
        x = x.unflatten(3, self.window).unflatten(1, (-1, windows_per_row))
        x = x.permute(0, 1, 4, 2, 5, 3, 6).contiguous().flatten(5).flatten(3, 4).flatten(1, 2)
        return x if x.shape[1:3] == (height, width) else x[:, :height, :width].contiguous()


class DoubleAttentionBlock(nn.Module):
    """Swin's pre-norm block with Double Attention, for (batch, height, width, channel) maps of any size.

    Args:
        channels: The number of input channels.
        heads: A divisor of `channels`. By default, the largest that leaves each head at least 32 channels.
        window: The window's side length, or (height, width). Default 7.
        roll: The offset of the windows (down, right), as in Swin's shifted blocks. Default (0, 0).
        second_key: False gives the control, plain window attention. Default True.
        wrap: Whether the shifted map wraps around (the default). False fills it with zeros, so that a
            spectrogram's highest and lowest bands do not meet.
        rescale: Whether the logits are divided by √(2d). By default it is √d.
        identity: Whether to initialize it as the exact identity. The default is its paper's initialization.
    """

    def __init__(
        self,
        channels: int,
        *,
        heads: int | None = None,
        window: int | Pair = 7,
        roll: Pair = (0, 0),
        second_key: bool = True,
        wrap: bool = True,
        rescale: bool = False,
        identity: bool = False,
    ) -> None:
        super().__init__()
        check_positive(channels=channels)
        heads = choose_head_count(channels) if heads is None else heads
        window = window if isinstance(window, Sequence) else (window, window)
        check_positive(heads=heads, window=min(window))
        if channels < 2:
            raise ValueError("channels must be at least 2, since the block normalizes over them; got 1")
        if channels % heads:
            raise ValueError(f"heads must be a divisor of channels={channels}; got {heads}")
        if not all(0 <= step < side for step, side in zip(roll, window, strict=True)):
            raise ValueError(f"roll must be at least 0 and less than window={window}; got {roll}")
        self.channels = channels
        self.norm1 = nn.LayerNorm(channels)
        self.attn = WindowAttention(channels, heads, window, roll, second_key, wrap, rescale)
        self.norm2 = nn.LayerNorm(channels)
        fc1, fc2 = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.mlp = nn.Sequential(OrderedDict(fc1=fc1, act=nn.GELU(), fc2=fc2))
        self.drop_path: nn.Module = nn.Identity()
        if identity:
            init_to_zero(self.attn.proj, fc2)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module.

        Args:
            x: (batch, height, width, channel).

        Returns:
            A tensor of the same shape.
        """
        if x.ndim != 4 or x.shape[3] != self.channels:
            raise ValueError(f"expected (batch, height, width, {self.channels}), not {tuple(x.shape)}")
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class DoubleAttention(DoubleAttentionBlock):
    """`DoubleAttentionBlock` for a CNN's (batch, channel, height, width) maps.

    Args:
        channels: The number of input channels.
        heads: A divisor of `channels`. By default, the largest that leaves each head at least 32 channels.
        window: The window's side length, or (height, width). Default 7.
        roll: The offset of the windows (down, right), as in Swin's shifted blocks. Default (0, 0).
        second_key: False gives the control, plain window attention. Default True.
        wrap: Whether the shifted map wraps around (the default). False fills it with zeros, so that a
            spectrogram's highest and lowest bands do not meet.
        rescale: Whether the logits are divided by √(2d). By default it is √d.
        identity: Whether to initialize it as the exact identity. The default is its paper's initialization.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module.

        Args:
            x: (batch, channel, height, width).

        Returns:
            A tensor of the same shape.
        """
        check_maps(x, self.channels)
        y = super().forward(x.movedim(1, -1).contiguous()).movedim(-1, 1)
        return y.contiguous() if x.is_contiguous() else y  # the layers that follow may call `view`
