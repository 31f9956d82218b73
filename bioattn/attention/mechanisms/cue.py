"""Cue-driven gains: clean clips of a voice are embedded, and the embedding sets every gain."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bioattn.attention.mechanisms.embedding import VoiceEmbedding
from bioattn.attention.mechanisms.fitting import FAN_IN_POWER
from bioattn.attention.mechanisms.learned import Learner
from bioattn.models.backbone import Backbone
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

IDENTITY_NOISE_STD = 0.3
"""Noise is added to each dimension of the identity e during training, to simulate unseen voices."""


class CueDriven(Learner):
    """g = 2 · sigmoid(W e + K * m + c), where e is the mean identity of the cue's clips and m their profile.

    W, K and c are specific to a site, but not to a speaker. Only `cue-freq` has K, a convolution along
    frequency whose weights all bands share, so that it needs far fewer training speakers than W.
    """

    by_trial = True
    per_cue = False
    needs_cue_clips = True
    rate = 0.2

    def make(self, observer: "Observer", sites: Sequence[Site], cues: Sequence[str]) -> nn.Module:
        """Return `CueGains` for `sites`, driven by the observer's voice embedding. `cues` is unused."""
        return CueGains(observer.remember("embedding", lambda: VoiceEmbedding(observer)), sites, self.axes)

    def check(self, backbone: Backbone, sites: Sequence[Site], paradigm: Paradigm, trials: Trials) -> None:
        """Raise an InputError if `Source.check` fails, or if a cued speaker has too few cue clips."""
        super().check(backbone, sites, paradigm, trials)
        trials[:4].cue_clips()

    def rates(self, gains: nn.Module, sites: Sequence[Site]) -> list[float]:
        """Return a learning rate per parameter of `gains`, scaled down by the fan-in of W as for modules."""
        assert isinstance(gains, CueGains)
        return [rate / gains.embedding.identity_size**FAN_IN_POWER for rate in super().rates(gains, sites)]


class CueGains(nn.Module):
    """Holds W, K and c of `CueDriven` for each site. They start at 0, so the gains start at 1."""

    def __init__(self, embedding: VoiceEmbedding, sites: Sequence[Site], axes: str | None) -> None:
        super().__init__()
        self.embedding, self.embedding_hash = embedding, embedding.content_hash
        size, profile_site = embedding.identity_size, embedding.profile_site
        self.from_identity = nn.ModuleList(nn.Linear(size, site.count_units(axes)) for site in sites)
        self.from_profile = nn.ModuleList()
        if axes == "freq" and "freq" in profile_site.axes:
            self.from_profile.extend(_FrequencyConvolution(profile_site.channels, site) for site in sites)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, trials: Trials, network: EagerExecutor) -> list[Tensor]:
        embeddings = [self.embedding.embed_clips(clips) for clips in trials.cue_clips()]
        return self.compute_patterns(np.stack(embeddings, 1))

    def compute_patterns(self, embeddings: np.ndarray) -> list[Tensor]:
        """Return f = gain − 1 as (voice, unit) for each site, from (voice, clip, value) `embeddings`."""
        mean = torch.from_numpy(embeddings.mean(1)).to(next(self.parameters()).device)
        size = self.embedding.identity_size
        identity, profile = functional.normalize(mean[:, :size]) * size**0.5, mean[:, size:]
        if self.training:
            identity = identity + IDENTITY_NOISE_STD * torch.randn_like(identity)
        logits = [linear(identity) for linear in self.from_identity]
        for index, convolve in enumerate(self.from_profile):
            logits[index] = logits[index] + convolve(profile)
        return [2 * torch.sigmoid(site_logits) - 1 for site_logits in logits]


class _FrequencyConvolution(nn.Module):
    """Computes K * m at one site, after pooling the profile m to that site's number of frequency bands."""

    def __init__(self, profile_channels: int, site: Site) -> None:
        super().__init__()
        self.band_count = site.count_units("freq") // site.channels
        self.convolution = nn.Conv1d(profile_channels, site.channels, 3, padding=1, bias=False)

    def forward(self, profile: Tensor) -> Tensor:
        """Map (voice, profile unit) to (voice, site unit). In both, the channel index varies fastest."""
        by_band = profile.unflatten(1, (-1, self.convolution.in_channels)).mT
        return self.convolution(functional.adaptive_avg_pool1d(by_band, self.band_count)).mT.flatten(1)
