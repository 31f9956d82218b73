"""Embed the voice of a clean clip, from the network's own activity."""

from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from bioattn._core.cache import Arrays, load_or_compute
from bioattn._core.cache_keys import build_cache_key, build_portable_key, hash_values
from bioattn._core.weight_store import load_or_train_weights
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.models.engine.recorder import Recorder
from bioattn.paradigms.trials import Trials

if TYPE_CHECKING:
    from bioattn.attention.observer import Observer

MAX_IDENTITY_SIZE = 32
MAX_COMPONENTS = 384
"""Activity is reduced to at most this many principal components before the discriminant analysis."""
MAX_FIT_ITEMS = 6000


class VoiceEmbedding:
    """Maps a clip to an identity and a profile, from activity averaged over all but channel and frequency.

    The identity is a few linear discriminants between speakers, of an early, a middle and the last site. The
    profile is the early site's activity itself, compressed and standardized.
    """

    def __init__(self, observer: "Observer") -> None:
        self.backbone, self._network = observer.backbone, observer.network
        sites, speaker_count = self.backbone.sites, len(observer.corpus.categories)
        last = len(sites) - 1
        self._sites = [sites[index] for index in sorted({min(1, last), min(len(sites) // 2, last), last})]
        self.profile_site = self._sites[0]
        self.identity_size = min(MAX_IDENTITY_SIZE, speaker_count - 1)
        self._clip_cache = WeakKeyDictionary[Any, dict[Any, np.ndarray]]()
        """Embeddings by renderer, and then by display and corpus row."""

        items = observer.corpus.items.loc[observer.clean_fit.items[:, 0]]
        index_in_speaker = items.groupby("category").cumcount().to_numpy()
        trials = observer.clean_fit[index_in_speaker < max(2, MAX_FIT_ITEMS // speaker_count)]
        portable_key = build_portable_key(observer=observer.portable_key, trials=trials.key, kind="embedding")
        cache_key = build_cache_key("observer", embedding=portable_key, network=observer.cache_key)
        # The sign of a discriminant can differ between machines, so the projection is saved with the gains.
        fit = partial(load_or_compute, "readouts", cache_key, lambda: self._fit(trials))
        self._weights = load_or_train_weights(portable_key, fit, observer.model_hash.calls_hash)
        self.content_hash = hash_values(self._weights)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the executor and the clip cache, which cannot be pickled. A copy gets an eager executor."""
        return {name: value for name, value in vars(self).items() if name not in ("_network", "_clip_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _clip_cache=WeakKeyDictionary())
        device = next(self.backbone.model.parameters()).device
        self._network = EagerExecutor(self.backbone, device, torch.float32)

    def embed_stimuli(self, stimuli: np.ndarray) -> np.ndarray:
        """Return (stimulus, value) embeddings: the identity, of unit length, followed by the profile."""
        weights, by_site = self._weights, self._record_activity(stimuli)
        activity = np.concatenate(by_site, axis=1) - weights["centre"]
        # Multiply in torch, whose threads are already running; NumPy's would compete with them.
        identity = torch.from_numpy(activity) @ torch.from_numpy(weights["directions"])
        profile = (_compress_activity(by_site[0]) - weights["usual profile"]) / weights["spread"]
        return np.concatenate([torch.nn.functional.normalize(identity).numpy(), profile], axis=1)

    def embed_clips(self, clips: Trials) -> np.ndarray:
        """Return the memoized (clip, value) embeddings of `clips`, one element of `Trials.cue_clips`."""
        renderer, display, rows = clips.materials, clips.display, clips.items[:, 0].tolist()
        embeddings = self._clip_cache.setdefault(renderer, {})
        for row, cue in zip(rows, clips.cues.tolist(), strict=True):
            if (display, row) not in embeddings:
                # Run all of a speaker's cue clips as one batch, so that rounding ignores the request.
                cue_rows = renderer.cue_sampler.rows_by_category[cue]
                stimuli = renderer.render(display, cue_rows[:, None], clips.positions[[0] * len(cue_rows)])
                for cue_row, embedding in zip(cue_rows.tolist(), self.embed_stimuli(stimuli), strict=True):
                    embeddings[display, cue_row] = embedding
        return np.stack([embeddings[display, row] for row in rows])

    def _record_activity(self, stimuli: np.ndarray | Trials) -> list[np.ndarray]:
        """Return (stimulus, unit) activity for each of the embedding's sites, averaged over time."""
        recorder = Recorder(self._network, len(stimuli), self._sites, lambda site, x: site.mean(x, "freq"))
        for rows in recorder.split_chunks(np.arange(len(stimuli))):
            recorder.run(rows, stimuli[rows].render() if isinstance(stimuli, Trials) else stimuli[rows])
        return [recorder.arrays[site.point] for site in self._sites]

    def _fit(self, trials: Trials) -> Arrays:
        """Fit the embedding on clean clips, and return four arrays, under the names that weights files use.

        `centre` is the (unit,) mean activity, and `directions` the (unit, identity) projection.
        `usual profile` and `spread` are the mean and the regularized SD of each unit of the profile.
        """
        from sklearn.decomposition import PCA
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        by_site, size = self._record_activity(trials), self.identity_size
        # Give each site the same total variance, whatever its size and scale.
        scales = np.concatenate([np.full(x.shape[1], np.sqrt(x.var(0).sum()) or 1) for x in by_site])
        activity = np.concatenate(by_site, axis=1)
        mean = activity.mean(0)
        activity /= scales
        # With as many components as degrees of freedom, any labels would be separable.
        degrees_of_freedom = len(trials) - len(set(trials.cues))
        component_count = min(max(size, min(MAX_COMPONENTS, degrees_of_freedom // 4)), activity.shape[1])
        pca = PCA(component_count, copy=False, svd_solver="randomized", random_state=0)
        lda = LinearDiscriminantAnalysis().fit(pca.fit_transform(activity), trials.cues)
        discriminants = lda.scalings_[:, :size]
        directions = np.zeros((len(mean), size), np.float32)  # a narrow network can give fewer discriminants
        directions[:, : discriminants.shape[1]] = pca.components_.T @ discriminants / scales[:, None]
        profiles = _compress_activity(by_site[0])
        std = profiles.std(0)
        std += 0.1 * std.mean() or 1  # so that a nearly constant unit is not amplified
        return {"centre": mean, "directions": directions, "usual profile": profiles.mean(0), "spread": std}


def _compress_activity(activity: np.ndarray) -> np.ndarray:
    """Return the signed square root of each element of `activity`."""
    return np.sign(activity) * np.sqrt(np.abs(activity))
