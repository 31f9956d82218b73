"""Build trials from ready-made stimuli: arrays in memory, or the files that a stimulus table lists."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bioattn._core.cache_keys import hash_values
from bioattn._core.components import wrap_component_errors
from bioattn._core.errors import InputError, format_option
from bioattn.corpora import Corpus
from bioattn.corpora.stimulus_table import StimulusTable
from bioattn.paradigms.audio_displays import VOICE_RMS, trim_silence
from bioattn.paradigms.display import Box, Canvas, Display, Place, place_to_position
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.tasks import Detection
from bioattn.paradigms.trials import BOX_COLUMNS, Trials

YES_ANSWERS = ("yes", "y", "present", "true", "1", "1.0")
NO_ANSWERS = ("no", "n", "absent", "false", "0", "0.0")
MAX_LEVEL_CLIPS = 200  # for estimating the median level


@dataclass(frozen=True)
class ReadyMade(Display):
    """Presents one stimulus, scaled by `amplitude`. A short sound is padded with silence."""

    amplitude: float = 1.0
    name = "ready-made"
    size = 1

    def compose(self, items: list[np.ndarray], places: list[Place], canvas: Canvas) -> np.ndarray:
        """Return the single item scaled by `amplitude`, cropped or zero-padded to the canvas's length."""
        stimulus, item = np.zeros(canvas.shape, np.float32), items[0][: canvas.shape[0]]
        stimulus[: len(item)] = self.amplitude * item
        return stimulus


def _build_trials(
    stimuli: Corpus, renderer: StimulusRenderer, display: ReadyMade, half: np.ndarray
) -> Trials:
    """Build a trial per item of `stimuli`, cued from `renderer`'s corpus. `half` is its 0/1 fold for β."""
    rows, cues = np.arange(len(half))[:, None], stimuli.items["category"].to_numpy(str)
    stimulus_renderer = StimulusRenderer(stimuli, renderer.frontend, cue_renderer=renderer)
    return Trials(stimulus_renderer, display, rows, np.zeros(rows.shape), half, cues)


def get_place_box(display: Display, place: Place) -> Box:
    """Return the (top, bottom, left, right) of `place`. Raise an InputError if it is not in `display`."""
    place_to_position(display, place)  # validates `place`
    with wrap_component_errors(display):
        return display.box(place)


def build_array_trials(
    stimuli: np.ndarray, renderer: StimulusRenderer, cues: np.ndarray, boxes: np.ndarray
) -> Trials:
    """Build a trial per stimulus, cued by `cues`. `boxes` is each target's (4,) `Box`, NaN if unknown."""
    if stimuli.shape[1:] != (shape := renderer.stimulus_shape):
        raise InputError(f"this network takes stimuli of shape (stimulus, *{shape}); got {stimuli.shape}")
    ids = [f"stimulus {index}" for index in range(len(stimuli))]
    hashes = [hash_values(stimulus.astype(np.float32)) for stimulus in stimuli]
    items = pd.DataFrame(boxes, columns=BOX_COLUMNS).assign(id=ids, category=cues, digest=hashes)
    corpus = Corpus("the stimuli", renderer.corpus.modality, items, lambda row, _: stimuli[row])
    return _build_trials(corpus, renderer, ReadyMade(), np.zeros(len(stimuli), int))


def build_table_trials(table: StimulusTable, paradigm: Paradigm, half: np.ndarray) -> Trials:
    """Build a trial per `table` row, with the places of `paradigm`. `half` is its fold for β, 0 or 1."""
    renderer, rows, items = paradigm.renderer, table.trials, table.stimuli.items
    boxes, display = np.array(rows[BOX_COLUMNS], float), ReadyMade()
    for place in set(rows["place"]) - {""}:
        boxes[rows["place"] == place] = get_place_box(paradigm.display, place)
    if renderer.sample_rate:
        window = renderer.stimulus_shape[0] / renderer.sample_rate
        if len(long_items := items[items["seconds"] > window + 0.01]):
            raise InputError(
                f"{long_items['id'].iloc[0]} lasts {long_items['seconds'].iloc[0]:.2f} s, and the model "
                f"hears only {window:g} s; cut the stimuli, or use a model with a longer window"
            )
        has_times = rows["start"].notna().to_numpy()
        boxes[has_times, :2], boxes[has_times, 2:] = (0, 1), rows[["start", "stop"]][has_times] / window
        display = ReadyMade(_compute_amplitude(table.stimuli, renderer))
    else:
        # An image with a different aspect ratio is letterboxed, so its box shrinks towards the center.
        ratio = items["aspect"].to_numpy() * renderer.stimulus_shape[0] / renderer.stimulus_shape[1]
        boxes = 0.5 + (boxes - 0.5) * np.minimum(1, np.c_[1 / ratio, 1 / ratio, ratio, ratio])
    items = items.assign(**dict(zip(BOX_COLUMNS, boxes.T, strict=True)), group=rows["group"])
    return _build_trials(replace(table.stimuli, items=items), renderer, display, half)


def _compute_amplitude(stimuli: Corpus, renderer: StimulusRenderer) -> float:
    """Return the gain nearest 1 that brings the median RMS of `stimuli` within 6 dB of `VOICE_RMS`."""
    clips = stimuli.read(stimuli.items.sort_values("digest").index[:MAX_LEVEL_CLIPS], renderer.frontend.form)
    median_rms = np.median([trim_silence(clip, renderer.sample_rate).std() for clip in clips])
    return float(np.clip(median_rms, VOICE_RMS / 2, 2 * VOICE_RMS) / median_rms)


def infer_table_task(table: StimulusTable, corpus: Corpus) -> str:
    """Return "detection" if all the answers in `table` mean yes or no, and otherwise "readout"."""
    answers = set(table.trials["answer"].str.lower())
    if not answers <= {*YES_ANSWERS, *NO_ANSWERS}:
        return "readout"
    if corpus.report_word and answers <= set(corpus.items["report"].str.lower()):
        raise InputError(
            f"the answers of {table.name} fit both detection and readout; set {format_option('task')}"
        )
    return "detection"


def encode_table_answers(table: StimulusTable, paradigm: Paradigm) -> np.ndarray:
    """Return `table`'s answers as indices into `paradigm.choices`, or booleans. Case is ignored if needed."""
    exact_codes = {choice: index for index, choice in enumerate(paradigm.choices)}
    codes: dict[str, int] = {choice.lower(): index for choice, index in exact_codes.items()}
    codes = codes or dict.fromkeys(YES_ANSWERS, True) | dict.fromkeys(NO_ANSWERS, False)
    answers = [exact_codes.get(answer, codes.get(answer.lower())) for answer in table.trials["answer"]]
    if None in answers:
        row = table.trials.iloc[answers.index(None)]
        raise InputError(
            f"line {row['line']} of {table.name}: {row['answer']!r} is no answer to {paradigm.question}; "
            f"choose from {', '.join(paradigm.choices or codes)}"
        )
    _check_consistent_answers(table, np.array(answers), type(paradigm.task) is Detection)
    return np.array(answers)


def _check_consistent_answers(table: StimulusTable, answers: np.ndarray, ignore_location: bool) -> None:
    """Raise an InputError if per-row `answers` differ for one stimulus, cue and location (unless ignored)."""
    rows = table.trials.join(table.stimuli.items[["id", "digest"]]).assign(answer_index=answers)
    key = ["digest", "cue", *([] if ignore_location else ["place", *BOX_COLUMNS, "start", "stop"])]
    distinct = rows.drop_duplicates([*key, "answer_index"])
    for _, conflicting in distinct[distinct.duplicated(key, keep=False)].groupby(key, dropna=False):
        first, second = conflicting.iloc[0], conflicting.iloc[1]
        raise InputError(
            f"lines {first['line']} and {second['line']} of {table.name} have the same stimulus "
            f"({' = '.join(conflicting['id'][:2].unique())}) and cue {first['cue']!r}, but both answers "
            f"{first['answer']!r} and {second['answer']!r}; `answer` must be the correct answer, "
            "not a participant's response"
        )
