"""Draw example trials of a corpus. Unlike `image_grids`, this module imports torch."""

import xarray as xr

from bioattn._core.components import resolve_component
from bioattn._core.registry import DISPLAYS
from bioattn.attention.physiology.stimuli import sample_stimuli
from bioattn.corpora import Corpus
from bioattn.models.audio_cnn import build_log_mel
from bioattn.models.frontends import Pixels
from bioattn.paradigms.display import Display
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.plots.figure import PaperFigure
from bioattn.plots.image_grids import stimuli

MAX_CATEGORIES = 6


def draw_example_trials(corpus: Corpus, seed: int = 0) -> PaperFigure:
    """Draw a row of clean test items, then a row of cluttered trials per display of the corpus's modality."""
    frontend = build_log_mel(corpus) if "seconds" in corpus.items else Pixels()
    renderer, cues = StimulusRenderer(corpus, frontend), corpus.categories[:MAX_CATEGORIES]
    rows = [sample_stimuli(renderer, cues, renderer.clean_display, False, seed)]
    for display in (resolve_component(Display, name, DISPLAYS) for name in DISPLAYS):
        if display.modality in (None, renderer.clean_display.modality):
            rows.append(sample_stimuli(renderer, cues, display, True, seed))
    examples = xr.concat([row.drop_vars("place") for row in rows], "stimulus")
    title = f"{corpus.name}{' (built in)' if corpus.builtin else ''}: test items, alone and in clutter"
    captions = examples["caption"].values.tolist()
    return stimuli(frontend.depict(examples), captions, columns=len(cues), title=title)
