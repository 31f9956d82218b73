"""Small networks that cover difficult cases for tracing and export. They load as `--model zoo:<name>`."""

import torch
from torch import nn
from torch.nn import functional

import bioattn

SMALL = bioattn.Pixels(size=32, crop=1.0)


def chain_model():
    """Build a sequential CNN with in-place rectifiers, batch norm, dropout and a hidden dense layer."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(32, 32, 3, padding="same"), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 48, 3, padding=1), nn.ReLU(inplace=True), nn.AvgPool2d(4)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(48 * 16, 1536), nn.ReLU(), nn.Linear(1536, 5)),
    )


class Residual(nn.Module):
    """One in-place ReLU module called three times, and an in-place sum."""

    def __init__(self):
        super().__init__()
        self.stem, self.relu = nn.Conv2d(3, 32, 3, stride=2), nn.ReLU(inplace=True)
        self.first, self.second = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1, bias=False)
        self.norm, self.head = nn.BatchNorm2d(32), nn.Linear(32, 5)

    def forward(self, x):
        x = self.relu(self.stem(x))
        y = self.norm(self.second(self.relu(self.first(x))))
        y += x
        return self.head(self.relu(y).mean((2, 3)))


class Untidy(nn.Module):
    """Functional rectifiers, an ignored in-place result, a write through a view, and a dict output."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = (
            nn.Conv2d(3, 32, 5, stride=3),
            nn.Conv2d(32, 8, 3),
            nn.Linear(512, 5),
        )

    def forward(self, x):
        x = self.first(x)
        x.relu_()
        x = self.second(x)
        x[:, :2] *= 3
        return {"logits": self.head(functional.gelu(x).view(x.size(0), -1))}


class Branching(Residual):
    """Data-dependent control flow, which cannot be exported."""

    def forward(self, x):
        return super().forward(x if x.abs().max() < 100 else x / 100)


class Listener(nn.Module):
    """A 1-D CNN on waveforms."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(1, 16, 64, 16), nn.ReLU(), nn.Conv1d(16, 24, 5, 2), nn.LeakyReLU()
        )
        self.head = nn.Linear(24, 3)

    def forward(self, sounds):
        return self.head(self.layers(20 * sounds[:, None]).mean(-1))


def seeded(build_model):
    """Call `build_model` under seed 0, and randomize the running statistics of its batch norms."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build_model()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.2, 1)
    return model


def chain():
    return bioattn.Backbone(seeded(chain_model), SMALL, name="chain")


def residual():
    return bioattn.Backbone(seeded(Residual), SMALL)


def untidy():
    return bioattn.Backbone(seeded(Untidy), SMALL)


def branching():
    return bioattn.Backbone(seeded(Branching), SMALL)


def listener():
    return bioattn.Backbone(seeded(Listener), bioattn.Waveform(rate=8000, seconds=0.5))


def spectrogram_reader():
    """Build a backbone of a 2-D CNN on log-mel spectrograms."""
    model = seeded(
        lambda: nn.Sequential(
            *(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d((15, 1)), nn.Flatten(), nn.Linear(240, 4)),
        )
    )
    return bioattn.Backbone(model, bioattn.LogMel())
