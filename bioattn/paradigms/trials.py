"""Trials specify items, positions and cues. Their stimuli are rendered on demand."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bioattn._core.cache_keys import build_portable_key, hash_values
from bioattn._core.components import copy_component, is_built_in, wrap_component_errors
from bioattn._core.errors import InputError, make_unknown_choice_error
from bioattn.paradigms.display import Display, Place, place_to_position, position_to_place, sample_positions
from bioattn.paradigms.image_displays import Array
from bioattn.paradigms.item_sampler import Split
from bioattn.paradigms.renderer import StimulusRenderer

BOX_COLUMNS = ["top", "bottom", "left", "right"]
"""The item columns that hold the target's box in a corpus of ready-made stimuli."""
_PER_TRIAL_FIELDS = ("items", "positions", "half", "cues")


@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """An indexable sequence of trials in one condition of a display, as `Observer.trials` returns.

    Args:
        materials: The renderer that decodes the corpus for the network.
        display: The display, with one value in each field.
        items: (trial, item) rows of the corpus. The target, or the item that replaces it, is first.
        positions: (trial, item) numbers from 0 to 1, for which `places` gives the names.
        half: (trial,) 0 or 1. Trials in different halves share no item.
        cues: (trial,) cued categories.
        cued_item: The item that a spatial cue points at; by default the first.
    """

    materials: StimulusRenderer
    display: Display
    items: np.ndarray
    positions: np.ndarray
    half: np.ndarray
    cues: np.ndarray
    cued_item: int = 0

    def __repr__(self) -> str:
        return f"<Trials: {len(self)} of {self.materials.corpus.name} in {self.display}>"

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Any) -> "Trials":
        """Return the trials that `rows` selects: an index, a slice, an index array or a boolean mask."""
        indices = np.atleast_1d(np.arange(len(self))[rows])
        return replace(self, **{name: getattr(self, name)[indices] for name in _PER_TRIAL_FIELDS})

    @property
    def cue(self) -> str:
        """The first trial's cue. All the trials that a source receives have the same cue."""
        return str(self.cues[0])

    @property
    def present(self) -> np.ndarray:
        """(trial,): whether the cued category is present."""
        if self.materials.cue_renderer:
            raise InputError("Trials.present is not known for ready-made stimuli")
        return self.labels("category")[:, 0] == self.cues

    @property
    def places(self) -> np.ndarray:
        """(trial, item): the name of each item's place or, in a display that has none, its position."""
        to_place = partial(position_to_place, self.display)
        return np.array([list(map(to_place, positions)) for positions in self.positions.tolist()])

    @property
    def boxes(self) -> np.ndarray:
        """(trial, 4): the top, bottom, left and right of the cued item's place, as fractions."""
        if self.materials.cue_renderer:
            return self._get_stored_boxes()
        # A single item has no distractor, so the opposite place, which is empty, is cued.
        has_item = self.cued_item < self.items.shape[1]
        positions = self.positions[:, self.cued_item] if has_item else (self.positions[:, 0] + 0.5) % 1
        with wrap_component_errors(display := self.display):
            places = (position_to_place(display, position) for position in positions.tolist())
            boxes = np.array([display.box(place) for place in places], float)
            if not ((boxes >= 0) & (boxes <= 1)).all() or (boxes[:, ::2] >= boxes[:, 1::2]).any():
                raise InputError(
                    f"a box of {display.name} must be (top, bottom, left, right), each from 0 to 1, "
                    "with top < bottom and left < right"
                )
        return boxes

    def _get_stored_boxes(self) -> np.ndarray:
        """Return the (trial, 4) target boxes that were supplied with ready-made stimuli."""
        if self.cued_item:
            raise InputError("ready-made stimuli specify only the target's place, so no other can be cued")
        rows = self.materials.corpus.items.take(self.items[:, 0])
        if len(ids := rows["id"][rows["top"].isna()]):
            raise InputError(
                f"a spatial cue needs a place for every stimulus, and {ids.iloc[0]} has none; "
                "if the target is absent, use a distractor's place, or the cue would give the answer away"
            )
        return np.array(rows[BOX_COLUMNS], float)

    @property
    def captions(self) -> list[str]:
        """A caption for each trial that lists its items' labels."""
        corpus = self.materials.corpus
        names = np.vectorize(corpus.label)(self.labels("category"))
        if corpus.report_word:
            names = names + ": " + self.labels("report")
        return [" + ".join(row) for row in names]

    @cached_property
    def key(self) -> str:
        """A portable key that identifies the stimuli, but not the cues."""
        renderer, display, corpus = self.materials, self.display, self.materials.corpus
        if not is_built_in(display):  # The source hash does not cover a user's code, so hash its output.
            return hash_values([hash_values(self[i : i + 32].render()) for i in range(0, len(self), 32)])
        items = corpus.digest(corpus.items.take(self.items.ravel()), renderer.get_item_format(display))
        masker = None
        if display.background:  # The masker is seeded by the items' rows, so those are part of its identity.
            masker = [renderer.get_masker(display.background).content_hash, self.items]
        return build_portable_key(
            display=display.name, fields=asdict(display), items=items, positions=self.positions, masker=masker
        )

    def labels(self, column: str) -> np.ndarray:
        """Look up a label for each item of each trial.

        Args:
            column: A column of `Corpus.items`, such as `category`, `report`, `sex` or `id`.

        Returns:
            (trial, item) text.
        """
        items = self.materials.corpus.items
        if column not in items:
            raise make_unknown_choice_error(f"column of {self.materials.corpus.name}:", column, items.columns)
        return items[column].take(self.items.ravel()).to_numpy(str).reshape(self.items.shape)

    def render(self) -> np.ndarray:
        """Render the stimuli.

        Returns:
            Pictures as (trial, row, column, RGB) from 0 to 255, or sounds as (trial, sample).
        """
        return self.materials.render(self.display, self.items, self.positions)

    def with_cues(self, cues: str | Sequence[str] | np.ndarray, item: int = 0) -> "Trials":
        """Return the same stimuli with different cues.

        Args:
            cues: A category of the corpus, or one for each trial.
            item: The item that a spatial cue points at; by default the first.

        Returns:
            The changed trials.
        """
        return replace(self, cues=np.broadcast_to(np.asarray(cues, str), len(self)), cued_item=item)

    def only(self, item: int, place: Place = None) -> "Trials":
        """Keep only one item of each trial. A tile keeps its size, and a voice its level.

        Args:
            item: The item's index. The cues are unchanged.
            place: A place of the display. By default the item keeps its place.

        Returns:
            The changed trials.
        """
        positions = self.positions[:, [item]]
        if place is not None:
            positions = np.full_like(positions, place_to_position(self.display, place))
        return replace(self, items=self.items[:, [item]], positions=positions)

    def cue_clips(self) -> list["Trials"]:
        """Sample, for each trial, clean fit items of its cued category that reveal nothing about the trial.

        Returns:
            One `Trials` per clip index, in which each trial presents that clip alone.
        """
        renderer, items, seeds = self.materials, self.items, self.items.tolist()
        if renderer.cue_renderer:  # Seed by content, since the row index depends on the table's order.
            renderer, items = renderer.cue_renderer, self.items[:, :0]
            seeds = [int(content_hash, 16) for content_hash in self.labels("digest")[:, 0]]
        clip_rows = [
            renderer.cue_sampler.sample_rows(cue, rows, renderer.cue_clip_count, np.random.default_rng(seed))
            for cue, rows, seed in zip(self.cues.tolist(), items, seeds, strict=True)
        ]
        display = renderer.clean_display
        if self.display.shrink > 1:  # A cue must be the same size as the items that it is matched with.
            display = copy_component(Array(1), grid=self.display.shrink)
        positions = np.full((len(self), 1), 0.5)
        columns = np.transpose(clip_rows)
        return [Trials(renderer, display, rows[:, None], positions, self.half, self.cues) for rows in columns]


def concatenate_trials(blocks: Sequence[Trials]) -> Trials:
    """Concatenate `blocks` of trials that share one renderer and one display."""
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(block, name) for block in blocks]) for name in _PER_TRIAL_FIELDS
    }
    return replace(blocks[0], **arrays)


def sample_cluttered_trials(
    renderer: StimulusRenderer, display: Display, split: Split, cue: str, count: int, present: bool, seed: int
) -> Trials:
    """Sample `count` trials with the category `cue` among distractors or, unless `present`, without it."""
    with wrap_component_errors(display):
        sample = renderer.get_item_sampler(split).sample_trials(display, cue, count, present, seed)
    return Trials(renderer, display, *sample, np.full(count, cue))


def build_clean_trials(
    renderer: StimulusRenderer, items: pd.DataFrame, seed: int, display: Display | None = None
) -> Trials:
    """Build a one-item trial per corpus row in `items`, cued with its category, by default at full size."""
    display, rng = display or renderer.clean_display, np.random.default_rng(seed)
    positions = np.stack([sample_positions(display, rng, 1, index) for index in range(len(items))])
    rows, half, cues = items.index.to_numpy(), items["half"].to_numpy(), items["category"].to_numpy(str)
    return Trials(renderer, display, rows[:, None], positions, half, cues)
