"""Global Attention (Liu et al., 2021). Its authors also call it GAM; here GAM is Jiang et al.'s module."""

from torch import Tensor, nn

from .identity import freeze_bias, init_to_zero, select_gate_class
from .validation import check_maps, check_positive


class GlobalAttention(nn.Module):
    """A gate from an MLP at each pixel, then a gate from two 7 × 7 convolutions.

    Args:
        channels: The number of input channels.
        reduction: The ratio of input channels to hidden channels. Default 4.
        identity: Whether to initialize it as the exact identity. The default is its paper's initialization.
    """

    def __init__(self, channels: int, *, reduction: int = 4, identity: bool = False) -> None:
        super().__init__()
        check_positive(channels=channels, reduction=reduction)
        self.channels, hidden = channels, max(1, channels // reduction)
        self.channel = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
        self.spatial = nn.Sequential(
            nn.Conv2d(channels, hidden, 7, padding=3),
            nn.BatchNorm2d(hidden),
            nn.ReLU(),
            nn.Conv2d(hidden, channels, 7, padding=3),
            nn.BatchNorm2d(channels),
        )
        freeze_bias(self.spatial[0], self.spatial[3])
        self.gate = select_gate_class(identity)()
        if identity:
            init_to_zero(self.channel[-1], self.spatial[-1])

    def forward(self, x: Tensor) -> Tensor:
        """Apply the module.

        Args:
            x: (batch, channel, height, width).

        Returns:
            A tensor of the same shape.
        """
        check_maps(x, self.channels)
        x = x * self.gate(self.channel(x.movedim(1, -1))).movedim(-1, 1)
        return x * self.gate(self.spatial(x))
