"""Whole transformers: timm's Swin, and the same with Double Attention in every block."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from .double import DoubleAttentionBlock, Pair, choose_head_count
from .identity import init_to_zero
from .validation import check_positive

SWIN_TINY = "swin_tiny_patch4_window7_224.ms_in1k"


def swin(
    num_classes: int = 1000,
    *,
    img_size: int | Pair = 224,
    in_chans: int = 3,
    patch: int = 4,
    width: int = 96,
    depths: Sequence[int] = (2, 2, 6, 2),
    heads: Sequence[int] | None = None,
    window: int = 7,
    drop_path: float = 0.1,
    pretrained: bool = False,
) -> nn.Module:
    """Build timm's Swin, by default Swin-T. Each stage after the first halves the map and doubles the width.

    Args:
        num_classes: The number of outputs. Default 1000.
        img_size: The input's side length, or (height, width). Default 224.
        in_chans: The number of input channels. Default 3.
        patch: The side length of a patch. Default 4.
        width: The number of channels in the first stage. Default 96.
        depths: The number of blocks in each stage. Default (2, 2, 6, 2).
        heads: The number of heads in each stage. By default, one for each 32 channels.
        window: The side length of a window. Default 7.
        drop_path: The rate of stochastic depth in the last block. Default 0.1.
        pretrained: Whether to start from Swin-T's ImageNet weights. Default False.

    Returns:
        The model.
    """
    import timm

    check_positive(in_chans=in_chans, patch=patch, width=width, window=window, depths=min(depths, default=0))
    widths = [width * 2**stage for stage in range(len(depths))]
    heads = [choose_head_count(channels) for channels in widths] if heads is None else heads
    if len(heads) != len(widths) or any(n < 1 or size % n for size, n in zip(widths, heads, strict=True)):
        raise ValueError(f"heads must give a divisor of each stage's width, {widths}; got {heads}")
    if pretrained and (patch, width, list(depths), list(heads)) != (4, 96, [2, 2, 6, 2], [3, 6, 12, 24]):
        raise ValueError("pretrained weights are Swin-T's: keep the default patch, width, depths and heads")
    return timm.create_model(
        SWIN_TINY,
        pretrained=pretrained,
        num_classes=num_classes,
        img_size=img_size,
        in_chans=in_chans,
        patch_size=patch,
        embed_dim=width,
        depths=tuple(depths),
        num_heads=tuple(heads),
        window_size=window,
        drop_path_rate=drop_path,
    )


def da_swin(
    num_classes: int = 1000,
    pretrained: bool = False,
    *,
    shifted: bool | None = None,
    second_key: bool = True,
    wrap: bool = True,
    rescale: bool = False,
    img_size: int | Pair = 224,
    in_chans: int = 3,
    patch: int = 4,
    width: int = 96,
    depths: Sequence[int] = (2, 2, 6, 2),
    heads: Sequence[int] | None = None,
    window: int = 7,
    drop_path: float = 0.1,
) -> nn.Module:
    """Build `swin` with Double Attention in every block. By default it is DA-Swin-T, or `da_swin_tiny`.

    Args:
        num_classes: The number of outputs. Default 1000.
        pretrained: Whether to start from Swin-T's ImageNet weights. Default False.
        shifted: Whether to keep Swin's shifted windows, which the paper removes. By default they are kept
            only if `pretrained`: with them, and with the second key starting at zero, the output is Swin's.
        second_key: False gives the control, plain window attention. Default True.
        wrap: Whether the shifted map wraps around (the default). False fills it with zeros, so that a
            spectrogram's highest and lowest bands do not meet.
        rescale: Whether the logits are divided by √(2d). By default it is √d.
        img_size: The input's side length, or (height, width). Default 224.
        in_chans: The number of input channels. Default 3.
        patch: The side length of a patch. Default 4.
        width: The number of channels in the first stage. Default 96.
        depths: The number of blocks in each stage. Default (2, 2, 6, 2).
        heads: The number of heads in each stage. By default, one for each 32 channels.
        window: The side length of a window. Default 7.
        drop_path: The rate of stochastic depth in the last block. Default 0.1.

    Returns:
        The model. With the same seed, the weights that it shares with `swin` are equal.
    """
    model: Any = swin(
        num_classes,
        img_size=img_size,
        in_chans=in_chans,
        patch=patch,
        width=width,
        depths=depths,
        heads=heads,
        window=window,
        drop_path=drop_path,
        pretrained=pretrained,
    )
    shifted = pretrained if shifted is None else shifted
    for stage in model.layers:
        for index, swin_block in enumerate(stage.blocks):
            size, sides = swin_block.input_resolution, swin_block.window_size
            if pretrained and shifted and (size[0] % sides[0] or size[1] % sides[1]):
                raise ValueError(
                    f"windows of {sides} do not tile a map of {size}. Swin attends to the padding and DA "
                    "does not, so the output would change: choose another img_size, or shifted=False"
                )
            block = DoubleAttentionBlock(
                swin_block.dim,
                heads=swin_block.attn.num_heads,
                window=sides,
                roll=swin_block.shift_size if shifted else (0, 0),
                second_key=second_key,
                wrap=wrap,
                rescale=rescale,
            )
            if block.attn.key2 is not None:
                init_to_zero(block.attn.key2)
                if not pretrained:
                    nn.init.trunc_normal_(block.attn.key2.weight, std=0.02)  # as Swin initializes its key
            block.load_state_dict(block.state_dict() | swin_block.state_dict())
            block.drop_path = swin_block.drop_path1
            stage.blocks[index] = block
    return model


da_swin_tiny = da_swin
