"""Central Attention (Geng et al., 2024): a channel gate from row and column averages."""

from typing import Literal

import torch
from torch import Tensor, nn

from .identity import freeze_bias, init_to_zero, select_gate_class
from .validation import check_maps, check_positive


class CentralAttention(nn.Module):
    """x · sigmoid(BN(w₁ · columns + w₂ · rows + b)), for (batch, channel, height, width) maps.

    Args:
        channels: The number of input channels.
        reduce: How a channel's row or column averages are reduced to one number: "mean" (the default), or
            "max", which extends the paper.
        norm: Whether batch statistics are per "channel" (the default), or shared by all as one "plane".
        identity: Whether to initialize it as the exact identity. The default is its paper's initialization.
    """

    def __init__(
        self,
        channels: int,
        *,
        reduce: Literal["mean", "max"] = "mean",
        norm: Literal["channel", "plane"] = "channel",
        identity: bool = False,
    ) -> None:
        super().__init__()
        check_positive(channels=channels)
        if reduce not in ("mean", "max"):
            raise ValueError(f"reduce must be 'mean' or 'max'; got {reduce!r}")
        if norm not in ("channel", "plane"):
            raise ValueError(f"norm must be 'channel' or 'plane'; got {norm!r}")
        self.channels, self.reduce = channels, reduce
        self.mix = nn.Linear(2, 1)  # the paper's 1 × 1 convolution from two planes to one
        self.norm = nn.BatchNorm1d(channels if norm == "channel" else 1)
        self.gate = select_gate_class(identity)()
        # Random weights could cancel, since the two planes are similar.
        nn.init.constant_(self.mix.weight, 0.5)
        nn.init.zeros_(self.mix.bias)
        freeze_bias(self.mix)
        if identity:
            init_to_zero(self.norm)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module.

        Args:
            x: (batch, channel, height, width).

        Returns:
            A tensor of the same shape.
        """
        check_maps(x, self.channels)
        # The mean of the row averages and the mean of the column averages both equal the global average.
        planes = [x.mean((2, 3))] * 2 if self.reduce == "mean" else [x.mean(axis).amax(2) for axis in (2, 3)]
        mixed = self.mix(torch.stack(planes, -1)).view(x.shape[0], self.norm.num_features, -1)
        return x * self.gate(self.norm(mixed)).view(-1, self.channels, 1, 1)
