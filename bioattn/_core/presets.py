"""The defaults of each modality: data, model, trial counts and β grids."""

from dataclasses import dataclass, field

BetaGrid = tuple[float, ...]

LARGE_MODEL_MACS = 3e9
"""A model is large if one forward pass takes more multiply-accumulates than this."""
DEFAULT_CUE_CLIPS = 3
MAX_CUE_CLIPS = 32
WINDOW_RANGE = (0.25, 30.0)
"""The minimum and maximum duration of an audio model's input, in seconds."""


@dataclass(frozen=True)
class Preset:
    """The trial counts and β grids of a sweep. The grids are for tuning gains at a single layer."""

    trials: int
    """Test trials per cued category, task and condition."""
    fit_trials: int
    """Cluttered fit trials per category, for gradients, learned gains and the refitted readout."""
    detection_betas: BetaGrid
    """The grid for yes/no tasks."""
    choice_betas: BetaGrid
    """The grid for tasks that choose among several answers."""
    budget: int | None = None
    """The approximate maximum of trials per task, met by cutting trials per category and then categories."""
    large_model_budget: int | None = None
    built_in_betas: dict[str, BetaGrid] = field(default_factory=dict)
    """Replaces `detection_betas` for a built-in corpus that has a published grid, by corpus name."""
    extends_grids: bool = True
    """Whether a grid grows when the best β lies at one of its ends."""


@dataclass(frozen=True)
class ModalityDefaults:
    """The default options of one modality."""

    data: str
    model: str
    display: str
    """The display that presents an item at full size."""
    fit_items: int
    """Items per category for tuning and readouts. 35 is Lindsay and Miller's."""
    fit_trials: int
    """Cluttered fit trials per category, outside a sweep."""
    clean_items: int
    """The approximate maximum number of test items on which clean accuracy is measured."""
    presets: dict[str, Preset]


def _make_linear_grid(step: float, last: float) -> BetaGrid:
    """Return the multiples of `step` from `step` to `last` inclusive, rounded to two decimals."""
    return tuple(round(step * count, 2) for count in range(1, round(last / step) + 1))


_OBJECT_BETAS = _make_linear_grid(0.15, 11.85)
_BUILT_IN_BETAS = {"gratings": _make_linear_grid(0.2, 4.8)}
_VISION_PRESETS = {
    "quick": Preset(16, 32, (0.25, 0.5, 1), (0.5, 2, 8), budget=144),
    "poster": Preset(60, 64, (0.25, 0.5, 0.75, 1, 2), (0.5, 1, 2, 4, 8)),
    "paper": Preset(
        150, 128, _OBJECT_BETAS, _OBJECT_BETAS, built_in_betas=_BUILT_IN_BETAS, extends_grids=False
    ),
}
_FULL_AUDIO_PRESET = Preset(400, 1024, (0.0625, 0.125, 0.25, 0.5, 1, 2), (0.0625, 0.125, 0.25, 0.5, 1, 2, 8))
_AUDIO_PRESETS = {
    "quick": Preset(
        80, 1024, (0.125, 0.25, 0.5, 1), (0.125, 0.25, 0.5, 1, 4), budget=640, large_model_budget=240
    ),
    "poster": _FULL_AUDIO_PRESET,
    "paper": _FULL_AUDIO_PRESET,
}
MODALITIES = {
    "vision": ModalityDefaults("gratings", "vgg16", "merged", 35, 64, 200, _VISION_PRESETS),
    "audio": ModalityDefaults("voices", "audio-cnn", "mixture", 150, 1024, 2000, _AUDIO_PRESETS),
}
PRESETS = tuple(_VISION_PRESETS)
