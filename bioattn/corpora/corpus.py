"""The `Corpus` class: labelled items, their split, and the function that decodes them."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image

from bioattn._core.cache_keys import hash_values
from bioattn._core.errors import InputError, format_names, make_unknown_choice_error
from bioattn._core.validation import as_list
from bioattn.corpora.labels import Aliases, resolve_category, sort_naturally
from bioattn.corpora.splitting import audio_duplicates, image_duplicates
from bioattn.corpora.splitting.groups import Fingerprint, FingerprintSet, compute_tie_ids

Modality = Literal["audio", "vision"]

ITEM_NOUNS: dict[Modality, str] = {"audio": "recordings", "vision": "images"}
_sort_categories = functools.lru_cache(8)(sort_naturally)  # `Corpus.categories` is read for every cue


@dataclass(frozen=True)
class ImageFormat:
    """The format of a decoded image: uint8 RGB of shape (*item_shape, 3).

    An image of another size is scaled to `size / crop` and centre-cropped. `Pixels` describes the crop modes.
    `shrink=2` halves the result, to give one tile of an array.
    """

    size: int | tuple[int, int] = 224
    crop: float = 1.0
    interpolation: str = "bilinear"
    shrink: int = 1
    crop_mode: str = "center"
    border: tuple[int, ...] = (0, 0, 0)
    """The RGB padding around an image that does not fill the frame."""

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of a whole stimulus."""
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @property
    def item_shape(self) -> tuple[int, int]:
        """The height and width of one decoded item."""
        height, width = self.shape
        return height // self.shrink, width // self.shrink


@dataclass(frozen=True)
class SoundFormat:
    """The format of a decoded clip: mono float32 at `rate` Hz, with full scale at ±1."""

    rate: int = 16_000


ItemFormat = ImageFormat | SoundFormat
DecodeFunction = Callable[[int, ItemFormat], np.ndarray]


@dataclass(frozen=True, eq=False)
class Decoder:
    """A `Corpus.decode` whose content hashes are precomputed, so that building a key needs no decoding."""

    decode_source: DecodeFunction
    digests: pd.Index  # The content hash at each index that `decode_source` accepts.
    source_indices: np.ndarray  # (row,): the index to pass to `decode_source` for each row of the corpus.

    @staticmethod
    def of(items: pd.DataFrame, decode: DecodeFunction) -> "Decoder":
        """Wrap `decode`, whose output for each row of `items` is identified by the `digest` column."""
        return Decoder(decode, pd.Index(items["digest"]), np.arange(len(items)))

    def __call__(self, row: int, item_format: ItemFormat) -> np.ndarray:
        """Return the image or clip of corpus item `row`, decoded to `item_format`."""
        return self.decode_source(int(self.source_indices[row]), item_format)

    def reindex(self, digests: pd.Series) -> "Decoder | None":
        """Return a decoder whose row i has the content hash `digests[i]`, or None if any is unknown."""
        unique_indices = np.flatnonzero(~self.digests.duplicated())
        indices = self.digests[unique_indices].get_indexer(pd.Index(digests))
        return None if (indices < 0).any() else replace(self, source_indices=unique_indices[indices])


@dataclass(frozen=True, eq=False)
class Corpus:
    """Labelled images or audio clips, split into fit items and test items.

    `items` has one row per item, indexed from 0. Within a category and split, the rows are in a seeded
    random order that cycles through the report labels, so the first n rows are a balanced sample.

    | Column | Meaning |
    |---|---|
    | `id` | The item's name in results: its path within the corpus |
    | `category` | The label that is cued |
    | `report` | The label that the readout task asks for; only if `report_word` is set |
    | `split` | `fit` or `test` |
    | `half` | 0 or 1 for a test item, -1 for a fit item. β is chosen on one half and scored on the other |
    | `digest` | A hash of the item's content |
    | `tie` | Equal for near copies and for the members of a group; only if the corpus has any |
    | `sitting` | The recording session; only if the data state it |
    | `seconds` | The clip's duration; audio only |
    | `sex` | `female`, `male` or empty; audio only |

    `load_corpus` makes a corpus from files, and `dataclasses.replace` makes one with other `items` or another
    `decode`. Dropping or reordering rows does not change what the remaining rows decode to.

    Args:
        name: The name in results and messages.
        modality: "audio" or "vision".
        items: The table above.
        decode: Called as `decode(row, format)`. It returns the image or clip of that row, in the
            `ImageFormat` or `SoundFormat` of `bioattn.corpora` that is passed.
        category_word: The noun for a category, such as "speaker". Default "category".
        report_word: The noun for a report label, such as "digit". By default there are no report labels.
        builtin: Whether the items are synthetic ones that ship with bioattn. Default False.
        aliases: Other names of each category, the preferred one first, such as ImageNet's English names.
        notes: Caveats that are reported with every result on this corpus.
        left_out: The reason that each excluded file is not used.
        too_small: For each category that is excluded for too few items, the requirement that it fails.
        fingerprints: Each item's fingerprint for finding near copies, keyed by its `digest` or by that of its
            `original`. By default, fingerprints are computed from the decoded items on demand.
        usual_display: The name of the default display for these items. By default, the task's.

    Examples:
        >>> from bioattn import load_corpus
        >>> corpus = load_corpus("gratings")
        >>> corpus.read(corpus.fit_items(per_category=1).index, ImageFormat(32))[0].shape
        (32, 32, 3)
    """

    name: str
    modality: Modality
    items: pd.DataFrame = field(repr=False)
    decode: DecodeFunction = field(repr=False)
    category_word: str = "category"
    report_word: str | None = None
    builtin: bool = False
    aliases: Aliases = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict, repr=False)
    too_small: Mapping[str, str] = field(default_factory=dict, repr=False)
    fingerprints: Mapping[str, Fingerprint] = field(default_factory=dict, repr=False)
    usual_display: str | None = None

    def __post_init__(self) -> None:
        """Renumber the rows from 0, and remap `decode` to the new row numbers."""
        if self.modality not in ITEM_NOUNS:
            raise make_unknown_choice_error("modality", self.modality, ITEM_NOUNS)
        items, decode = self.items, self.decode
        if isinstance(decode, Decoder) and "digest" in items and (decoder := decode.reindex(items["digest"])):
            object.__setattr__(self, "decode", decoder)
        elif not items.index.equals(pd.RangeIndex(len(items))):
            object.__setattr__(self, "decode", lambda row, form: decode(items.index[row], form))
        object.__setattr__(self, "items", items.reset_index(drop=True))

    @property
    def categories(self) -> list[str]:
        """The cued labels, in natural sort order."""
        return list(_sort_categories(tuple(self.items["category"].unique())))

    def label(self, category: str) -> str:
        """Return the display name of a category.

        Args:
            category: One of `categories`.

        Returns:
            Its first alias, or `category` itself if it has none.
        """
        return self.aliases.get(category, (category,))[0]

    def find_category(self, name: str) -> str:
        """Resolve a name to a category.

        Args:
            name: A category or an alias in any letter case, or whole words of either.

        Returns:
            One of `categories`.
        """
        noun, too_small = self.category_word, self.too_small
        category = resolve_category(str(name), [*self.categories, *too_small], self.aliases, noun)
        if category not in self.categories:
            raise InputError(f"{noun} {category} of {self.name} has too few items: {too_small[category]}")
        return category

    def find_categories(self, names: str | Iterable[str] | None) -> list[str]:
        """Resolve several names to categories.

        Args:
            names: One name or several, as for `find_category`. None selects every category.

        Returns:
            The categories in the order of `names`, without duplicates.
        """
        return list(dict.fromkeys(map(self.find_category, as_list(names)))) or self.categories

    def without(self, too_small: Collection[str], need: str) -> "Corpus":
        """Exclude categories that have too few items.

        Args:
            too_small: A subset of `categories`.
            need: A description of the requirement that they fail.

        Returns:
            The rest of the corpus, with a note that names the excluded categories.
        """
        if not too_small:
            return self
        names = sort_naturally(as_list(too_small))
        note = f"Left out for too few items ({need}): {self.category_word} {format_names(names, 40)}."
        items = self.items[~self.items["category"].isin(names)]
        requirements = {**self.too_small, **dict.fromkeys(names, need)}
        return replace(self, items=items, notes=(*self.notes, note), too_small=requirements)

    def fit_items(self, per_category: int | None = None) -> pd.DataFrame:
        """Select the items of the fit split.

        Args:
            per_category: The maximum number per category, as a balanced sample. By default, all.

        Returns:
            Those rows of `items`.
        """
        items = self.items[self.items["split"] == "fit"]
        return items if per_category is None else items.groupby("category").head(per_category)

    def digest(self, items: pd.DataFrame, form: ItemFormat) -> str:
        """Hash a selection of items, for use in cache keys.

        Args:
            items: Rows of `items`.
            form: The `ImageFormat` or `SoundFormat` in which they are read.

        Returns:
            A hash of their content, labels, split and order.
        """
        if isinstance(self.decode, Decoder):
            digests = self.decode.digests[self.decode.source_indices[items.index]]
        else:
            # A user's `decode` can change between calls, so its output is hashed every time.
            rows = items.index.unique()
            with ThreadPoolExecutor() as pool:
                hashes = pool.map(lambda row: hash_values(np.asarray(self.decode(row, form))), rows)
                digests = pd.Index(list(hashes))[rows.get_indexer(items.index)]
        return hash_items(items.assign(digest=digests))

    def remember(self, items: pd.DataFrame) -> FingerprintSet:
        """Collect the fingerprints of items, so that `recognise` can find them in any corpus.

        Args:
            items: Rows of `items`. Items that are tied to them are included too.

        Returns:
            The fingerprints, to pass to `recognise`.
        """
        tie_ids = compute_tie_ids(self.items)
        rows = self.items.index[np.isin(tie_ids, tie_ids[items.index])]
        return FingerprintSet(self.modality, dict(self._collect_fingerprints(rows)))

    def recognise(self, known: FingerprintSet) -> pd.Series:
        """Find the items of this corpus that match a set of fingerprints.

        Args:
            known: The result of `remember`, on this corpus or another.

        Returns:
            For each row of `items`, whether it is in `known`, is a near copy of an item there, or is tied to
            such a row.
        """
        is_match = np.zeros(len(self.items), bool)
        if known.modality == self.modality:
            is_match = known.match_items(self._collect_fingerprints(self.items.index), self.fingerprints)
        tie_ids = compute_tie_ids(self.items)
        return pd.Series(np.isin(tie_ids, tie_ids[is_match]), self.items.index)

    def _collect_fingerprints(self, rows: pd.Index) -> list[tuple[str, Fingerprint]]:
        """Return (content hash, near-copy fingerprint) for these `rows` of `items`, stored or computed."""
        keys = self.items.get("original", self.items.get("digest", self.items["id"]))
        return [
            (key, self.fingerprints[key]) if key in self.fingerprints else self._compute_fingerprint(row)
            for row, key in keys[rows].items()
        ]

    def _compute_fingerprint(self, row: int) -> tuple[str, Fingerprint]:
        """Decode the item at `row` of `items`, and return its (content hash, near-copy fingerprint)."""
        if self.modality == "vision":
            pixels = np.asarray(self.decode(row, ImageFormat()), np.uint8)
            image = Image.fromarray(pixels.squeeze()).convert("RGB")
            return hash_values(pixels), image_duplicates.compute_fingerprint(image)
        waveform = np.asarray(self.decode(row, SoundFormat()), np.float32)
        return hash_values(waveform), audio_duplicates.compute_fingerprint(waveform, SoundFormat.rate)

    def read(self, rows: Iterable[int], form: ItemFormat) -> list[np.ndarray]:
        """Decode items in parallel.

        Args:
            rows: Their row numbers in `items`.
            form: An `ImageFormat` or `SoundFormat` from `bioattn.corpora`, such as a front end's `form`.

        Returns:
            One array per item: uint8 (row, column, RGB) or float32 (sample,).
        """
        # Threads, because worker processes fail in notebooks and on macOS and Windows.
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda row: self.decode(row, form), rows))


def hash_items(items: pd.DataFrame) -> str:
    """Hash the content, labels, ties, split and order of rows of `Corpus.items`."""
    columns = ["digest", "category", "report", "split", "half", "tie", "group", "sitting"]
    return hash_values(items.filter(columns).to_dict("list"))
