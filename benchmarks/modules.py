"""Time the attention modules against timm's SE, DA against Swin's block, and a folded GAM against no GAM.

    python benchmarks/modules.py [--rounds 7] [--threads 1] [--device cuda]

The modules alternate within each round, after a warm-up. Times are medians in milliseconds, and a ratio is
the median over rounds of the time divided by that of the first module in the same round.
A single CPU thread is timed by process time, which is least affected by other processes.
"""

import argparse
import copy
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn
from torchvision.models import resnet18

from bioattn.nn import MODULES, DoubleAttentionBlock, add_gam, fold_gam, make_module

MAP_SHAPES = ((16, 32, 64, 64), (16, 128, 16, 16), (16, 512, 14, 14))
SWIN_STAGES = ((96, 56), (192, 28), (384, 14), (768, 7))
"""The channels and map size of each stage of Swin-T."""


def read_clock(device: torch.device) -> float:
    """Return a timestamp in milliseconds, after synchronizing an accelerator."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    elif torch.get_num_threads() == 1:
        return 1000 * time.process_time()
    return 1000 * time.perf_counter()


def time_step(module: nn.Module, x: Tensor, precision: torch.dtype) -> tuple[float, float]:
    """Return the forward and backward times in milliseconds. In eval mode the backward time is NaN."""
    module.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=precision == torch.bfloat16)
    start = read_clock(x.device)
    with autocast, torch.set_grad_enabled(module.training):
        y = module(x)
    forward = read_clock(x.device) - start
    if not module.training:
        return forward, np.nan
    gradient = torch.ones_like(y)
    start = read_clock(x.device)
    y.backward(gradient)
    return forward, read_clock(x.device) - start


def compare_modules(
    title: str, modules: Mapping[str, nn.Module], x: Tensor, precision: torch.dtype, rounds: int
) -> None:
    """Time `modules` on `x`, and print their median times and ratios to the first module."""
    on_device = [module.to(x.device) for module in modules.values()]
    times = np.array([[time_step(module, x, precision) for module in on_device] for _ in range(rounds + 1)])
    times = times[1:]  # the first round is a warm-up
    medians, ratios = np.median(times, 0), np.median(times / times[:, :1], 0)
    print(f"\n{title}, {tuple(x.shape)}, {str(precision).removeprefix('torch.')}")
    for name, median, ratio in zip(modules, medians, ratios, strict=True):
        passes = zip(("forward", "backward"), median, ratio, strict=True)
        cells = [f"{label} {ms:7.1f} ms {factor:6.2f}×" for label, ms, factor in passes if np.isfinite(ms)]
        print(f"  {name:<18}", "   ".join(cells))


def compare_with_se(device: torch.device, rounds: int) -> None:
    """Time every module as in a frozen network: at the identity, on channels-last maps without gradients."""
    for shape in MAP_SHAPES:
        modules = {name: make_module(name, shape[1], identity=True) for name in ("se", *MODULES)}
        x = torch.randn(shape).relu().to(device, torch.bfloat16, memory_format=torch.channels_last)
        compare_modules("Modules", modules, x, torch.bfloat16, rounds)


def compare_with_swin(device: torch.device, rounds: int) -> None:
    """Time pairs of DA blocks against pairs of Swin blocks, which alternate plain and shifted windows."""
    for precision in (torch.float32, torch.bfloat16):
        for channels, size in SWIN_STAGES:
            swin = [
                SwinTransformerBlock(channels, (size, size), channels // 32, shift_size=s) for s in (0, 3)
            ]
            pairs: dict[str, Sequence[nn.Module]] = {
                "swin": swin,
                "da": [DoubleAttentionBlock(channels) for _ in swin],
                "da, shifted": [DoubleAttentionBlock(channels, roll=block.shift_size) for block in swin],
            }
            modules = {name: nn.Sequential(*pair) for name, pair in pairs.items()}
            x = torch.randn(4, size, size, channels, device=device, requires_grad=True)
            compare_modules("Two blocks", modules, x, precision, rounds)


def compare_gam_folding(device: torch.device, rounds: int) -> None:
    """Time ResNet-18 inference without GAM, with a folded GAM, and with an unfolded GAM."""
    plain = resnet18().eval()
    gam = add_gam(copy.deepcopy(plain), fresh=True)
    x = torch.randn(4, 3, 224, 224, device=device)
    models = {"plain": plain, "folded gam": fold_gam(gam), "gam": gam}
    compare_modules("ResNet-18", models, x, torch.float32, 2 * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads")
    torch.manual_seed(0)
    for compare in (compare_with_se, compare_with_swin, compare_gam_folding):
        compare(options.device, options.rounds)


if __name__ == "__main__":
    main()
