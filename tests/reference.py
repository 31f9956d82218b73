"""Reference implementation of attention: forward hooks and a full float32 pass, independent of bioattn."""

import re

import torch
from torch import nn


@torch.no_grad()
def compute_hooked_features(model, inputs, edits=()):
    """Return the input of the model's last Linear, with `edits[name]` applied to that module's output.

    `relu#2` is the second call of `relu`, and in a Sequential `relu4` is module 4.
    """
    handles, features = [], []
    for name, edit in dict(edits).items():
        path, _, call_number = name.partition("#")
        path = re.sub(r"^[a-z]+(\d+)$", r"\1", path) if isinstance(model, nn.Sequential) else path
        calls = iter(range(1, 100))

        def hook(module, args, output, edit=edit, call_number=int(call_number or 1), calls=calls):
            return edit(output) if next(calls) == call_number else None

        handles.append(model.get_submodule(path).register_forward_hook(hook))
    classifier = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    handles.append(
        classifier.register_forward_pre_hook(lambda module, args: features.append(args[0].clone()))
    )
    model.eval()(inputs.contiguous().clone())
    for handle in handles:
        handle.remove()
    return features[0]


def make_gain_edit(f, beta, channels_last=False):
    """Return a function that multiplies activations by max(0, 1 + βf). `f` is (channel,)."""

    def apply_gain(x):
        g = torch.clamp(1 + beta * torch.as_tensor(f, dtype=torch.float32), min=0)
        return x * (g if channels_last else g.view(-1, *[1] * (x.ndim - 2)))

    return apply_gain


def compute_relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    return ((actual - expected).norm() / expected.norm()).item()
