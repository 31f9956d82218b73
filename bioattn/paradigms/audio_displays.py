"""The display that mixes voices, and the normalization of their clips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bioattn._core.errors import InputError, format_names, format_option
from bioattn.paradigms.display import Box, Canvas, Display, Place, factor

if TYPE_CHECKING:
    from bioattn.corpora import Corpus

VOICE_RMS = 0.05  # of a clip after its silence is trimmed
SILENCE_THRESHOLD_DB = 30  # A 10 ms frame this far below a clip's loudest frame counts as silent.
BUILTIN_MASKERS = ("voice", "noise", "babble")  # Any other masker is the path of a directory of sounds.
BABBLE_VOICE_COUNT = 8


@dataclass(frozen=True)
class Mixture(Display):
    """Voices summed as waveforms. By default, two equally loud voices start at random and are not cut off.

    A place is a number from 0, for the earliest start, to 1 for the latest. Each argument may be a list.

    Args:
        level: The target's level over each distractor's, from −60 to 60 dB; 0 by default.
        distractors: How many other voices there are, 0 to 8; 1 by default. Any other masker counts as 1.
        sex: The distractors' sex relative to the cued speaker's: `same`, `different` or, by default, `any`.
        onset: Seconds from the target's start to the distractors'. By default each voice starts at random.
        masker: What competes with the target: `voice` (the default), `noise` (speech-shaped), `babble` or a
            directory of sounds. The last three fill the stimulus, and `level` is the signal-to-noise ratio.
    """

    level: Any = factor(0.0, "Target-to-distractor level (dB)", limits=(-60.0, 60.0))
    distractors: Any = factor(1, "Distractors", limits=(0, 8))
    sex: Any = factor("any", "Distractor's sex", choices=("any", "same", "different"))
    onset: Any = factor(None, "Distractor's delay (s)", limits=(-5.0, 5.0))
    masker: Any = factor("voice", "Masker")
    modality = "audio"

    @property
    def size(self) -> int:
        """The number of corpus items in a trial, including the target."""
        return 1 + self.distractors * {"voice": 1, "babble": BABBLE_VOICE_COUNT}.get(self.masker, 0)

    @property
    def background(self) -> str | None:
        """The masker, unless it consists of corpus items."""
        return self.masker if self.distractors and self.masker not in ("voice", "babble") else None

    def settle(self, corpus: "Corpus", conditions: Sequence[Self]) -> Self:
        # A masker other than voices counts as one distractor at most.
        return self if self.masker == "voice" else replace(self, distractors=min(self.distractors, 1))

    def condition(self, name: str) -> Any:
        # A masker directory is recorded by its base name.
        return Path(self.masker).resolve().name if name == "masker" else super().condition(name)

    def compose(self, items: list[np.ndarray], places: list[Place], canvas: Canvas) -> np.ndarray:
        # Sum the target and its distractors or masker, each at its start time, `level` dB apart.
        sound = np.zeros(canvas.shape, np.float32)
        if self.masker == "voice":
            starts = self._compute_starts(np.array([len(clip) for clip in items]), np.array(places), canvas)
        else:
            starts = np.array([int(places[0] * (len(sound) - len(items[0]))), 0])
            masker = _mix_babble(items[1:], places[1:], len(sound)) if items[1:] else canvas.background
            items = [items[0], np.zeros(0) if masker is None else masker]
        # The total power is that of two voices in every condition. The normalization uses `distractors`, not
        # `len(items)`, so that a voice has the same amplitude alone as in its mixture.
        powers = np.r_[10 ** (self.level / 10), np.ones(len(items) - 1)]
        amplitudes = np.sqrt(2 * powers / (powers[0] + self.distractors), dtype=np.float32)
        for clip, start, amplitude in zip(items, starts, amplitudes, strict=True):
            sound[start : start + len(clip)] += clip[: len(sound) - start] * amplitude
        return sound

    def _compute_starts(self, lengths: np.ndarray, places: np.ndarray, canvas: Canvas) -> np.ndarray:
        """Return each clip's start sample, from `lengths` in samples and `places` (0 earliest, 1 latest)."""
        (sample_count,) = canvas.shape
        if self.onset is None:
            return (places * (sample_count - lengths)).astype(int)
        if abs(self.onset) > (max_onset := sample_count / canvas.rate / 2):
            raise InputError(
                f"{format_option('onsets')} must be within ±{max_onset:g} s, half of the model's window; "
                f"got {self.onset:g}"
            )
        delays = np.where(np.arange(len(lengths)) == 0, 0, round(self.onset * canvas.rate))
        delays -= delays.min()
        # The clips are shifted together. If they do not all fit, the later ones are truncated.
        return delays + int(places[0] * max(0, sample_count - (delays + lengths).max()))

    def box(self, place: Place) -> Box:
        if self.onset is not None:
            raise InputError(
                f"a spatial cue in time needs random starts; leave out {format_option('onsets')}"
            )
        # The box always spans half of the stimulus, since the clip's true length would hint at the speaker.
        return 0, 1, place / 2, (1 + place) / 2

    def company(self, corpus: "Corpus", cue: str, present: bool) -> tuple[list[str], list[str]]:
        # Restrict the distractors to the speakers that `sex` allows.
        others, _ = super().company(corpus, cue, present)
        if self.sex == "any":
            return others, []
        sexes = corpus.items.groupby("category")["sex"].agg(lambda labels: "/".join(set(labels)))
        if unlabelled := [name for name in corpus.categories if sexes[name] not in ("female", "male")]:
            raise InputError(
                f"{format_option('sex')} needs each {corpus.category_word}'s sex, "
                f"which is not known for {format_names(unlabelled)}"
            )
        same_sex = [name for name in others if sexes[name] == sexes[cue]]
        distractors = same_sex if self.sex == "same" else [name for name in others if name not in same_sex]
        # The foil must have the target's sex, or the sexes alone would reveal whether the target is present.
        if not distractors or not (present or same_sex):
            relation = "the same" if distractors or self.sex == "same" else "a different"
            option = format_option("sex", self.sex)
            raise InputError(f"{option}: {corpus.name} has no other speaker of {relation} sex for {cue}")
        return distractors, same_sex if self.sex == "different" and not present else []


def _mix_babble(clips: Sequence[np.ndarray], phases: Sequence[float], sample_count: int) -> np.ndarray:
    """Return the sum of `clips`, each looped to `sample_count` from its phase in [0, 1), at `VOICE_RMS`."""
    shifted = (np.roll(clip, int(phase * len(clip))) for clip, phase in zip(clips, phases, strict=True))
    babble = np.sum([np.resize(clip, sample_count) for clip in shifted], 0)
    return babble * (VOICE_RMS / babble.std())


def trim_silence(clip: np.ndarray, sample_rate: int) -> np.ndarray:
    """Remove the DC offset of `clip`, and its leading and trailing silence."""
    clip = clip - clip.mean()
    frame_length = sample_rate // 100
    energies = np.add.reduceat(np.square(clip, dtype=float), np.arange(0, len(clip), frame_length))
    active_frames = np.flatnonzero(energies >= energies.max() * 10 ** (-SILENCE_THRESHOLD_DB / 10))
    # A margin of 5 frames at each end keeps weak consonants.
    return clip[max(0, active_frames[0] - 5) * frame_length : (active_frames[-1] + 6) * frame_length]


def normalize_clip(clip: np.ndarray, sample_rate: int, max_length: int) -> np.ndarray:
    """Trim silence from `clip`, crop it to its loudest `max_length` samples, and scale it to `VOICE_RMS`."""
    # This keeps a recording's DC offset, silence and level from identifying the speaker.
    clip = trim_silence(clip, sample_rate)
    if len(clip) > max_length:
        cumulative_energy = np.cumsum(np.square(clip, dtype=float))
        start = np.argmax(cumulative_energy[max_length:] - cumulative_energy[:-max_length])
        clip = clip[start : start + max_length]
    return clip * np.float32(VOICE_RMS / max(clip.std(), np.finfo(np.float32).tiny))
