"""Load a corpus from a name, a directory or a manifest."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path

import pandas as pd

from bioattn._core.errors import InputError, format_names, format_option, make_unknown_choice_error
from bioattn._core.validation import as_list
from bioattn.corpora.builtin import load_gratings, load_voices
from bioattn.corpora.corpus import ITEM_NOUNS, Corpus, Modality
from bioattn.corpora.decoding import validation
from bioattn.corpora.decoding.conversions import describe_conversions
from bioattn.corpora.discovery import file_index, imagenet
from bioattn.corpora.discovery.directories import read_directory
from bioattn.corpora.discovery.file_index import Listing, check_modality, expand_path, get_file_modality
from bioattn.corpora.discovery.manifest import MANIFEST_SUFFIXES, read_manifest
from bioattn.corpora.discovery.multilabel import check_single_labels
from bioattn.corpora.download import DOWNLOADS, fetch_corpus
from bioattn.corpora.labels import resolve_category, sort_naturally
from bioattn.corpora.splitting import groups
from bioattn.corpora.splitting.recording_cuts import find_source_recordings
from bioattn.corpora.splitting.split import MIN_ITEMS_MESSAGE, split_large_categories

BUILTIN: dict[str, Callable[[int], Corpus]] = {"gratings": load_gratings, "voices": load_voices}
MIN_MASKER_RECORDINGS = 4


class UnknownCorpusError(InputError):
    """`data` is not a directory, a manifest or one of the corpus names in `choices`."""

    def __init__(self, data: str, choices: Sequence[str]) -> None:
        super().__init__(data, choices)
        self.data, self.choices = data, choices

    def __str__(self) -> str:
        is_file = expand_path(self.data).is_file()
        cause = "is neither a directory nor a .csv, .tsv or .txt manifest" if is_file else "does not exist"
        return f"{self.data!r} {cause}; pass a directory, a manifest or one of {', '.join(self.choices)}"


def load_corpus(
    data: Corpus | str | os.PathLike[str],
    *,
    modality: Modality | None = None,
    seed: int = 0,
    cue_column: str | None = None,
    report_column: str | None = None,
    skip_unreadable: bool = False,
    only: Sequence[str] | str | None = None,
) -> Corpus:
    """Discover, validate and split a corpus. docs/data.md describes the layouts.

    Args:
        data: A built-in corpus ("gratings", "voices"), one to download ("audiomnist", "fsdd", "imagenette"),
            a directory or a manifest. A `Corpus` is used as it is, with its existing split.
        modality: "audio" or "vision", to select from a directory that has both. By default, that of the
            majority of the files.
        seed: The seed of the split. Default 0.
        cue_column: A manifest's cued column. By default, `category`, `speaker`, `label` or `class`.
        report_column: A manifest's reported column. By default, `report`, `digit`, `word` or `colour`.
        skip_unreadable: Whether to exclude files that cannot be used. By default they raise an error.
        only: One category or several to keep. Files of other categories are not opened. By default, all.

    Returns:
        The corpus, split into fit items and two halves of test items.

    Examples:
        >>> corpus = load_corpus("gratings")
        >>> corpus.categories[:3], corpus.items["split"].value_counts().to_dict()
        (['0', '20', '40'], {'fit': 360, 'test': 180})
    """
    if modality not in (None, *ITEM_NOUNS):
        raise make_unknown_choice_error("modality", modality, ITEM_NOUNS)
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be 0 or more, and a whole number; got {seed!r}")
    if not isinstance(data, Corpus | str | os.PathLike):
        raise InputError(f"data must be a Corpus, a corpus's name or a path; got {type(data).__name__}")
    only = None if only is None else [str(name) for name in as_list(only)]
    if isinstance(data, Corpus) or data in BUILTIN:
        corpus = data if isinstance(data, Corpus) else _load_builtin(str(data), seed)
        _check_no_columns(corpus.name, cue_column, report_column)
        check_modality(corpus.name, corpus.modality, modality)
        if only is None:
            return corpus
        return dataclasses.replace(corpus, items=_select_categories(corpus.items, only, corpus.category_word))

    path = expand_path(data)
    if isinstance(data, str) and data in DOWNLOADS and not path.is_dir():
        _check_no_columns(data, cue_column, report_column)
        check_modality(data, DOWNLOADS[data].modality, modality)
        path = fetch_corpus(data)
    if data and path.is_dir():
        path = path.resolve()
        name, listing = path.name, read_directory(path, modality, cue_column, report_column)
    elif path.suffix.lower() in MANIFEST_SUFFIXES and path.is_file():
        name, listing = path.stem, read_manifest(path, modality, cue_column, report_column)
    else:
        raise UnknownCorpusError(str(data), [*BUILTIN, *DOWNLOADS])
    if not listing.is_from_manifest:
        _check_no_columns(data, cue_column, report_column)
    if only is not None:
        listing.files = _select_categories(listing.files, only, listing.category_word)
    corpus = _build_corpus(name, listing, seed, skip_unreadable)
    corpus.find_categories(only)  # raises if a requested category was excluded as too small
    return corpus


def load_masker_corpus(directory: str) -> Corpus:
    """Load every recording under `directory` as a one-category corpus of background sounds, with ties."""
    root = expand_path(directory).resolve()
    all_files = file_index.find_files(root) if root.is_dir() else {}
    ids = {path: "/".join(parts) for path, parts in all_files.items() if get_file_modality(path) == "audio"}
    if not ids:
        raise InputError(f"a masker must be voice, noise, babble or a directory of sounds; got {directory!r}")
    files = pd.DataFrame({"id": list(ids.values()), "path": list(ids), "category": root.name})
    with suppress(InputError):  # an unrecognized layout implies no ties
        ties = read_directory(root, "audio").files.filter(["path", "group", "sitting"])
        files = files.merge(ties, how="left").fillna("")
    if len(files) >= MIN_MASKER_RECORDINGS:
        corpus = _build_corpus(root.name, Listing("audio", files), seed=0, min_categories=1)
        if len(set(groups.compute_tie_ids(corpus.items))) >= MIN_MASKER_RECORDINGS:
            return corpus
    raise InputError(
        f"the masker {root.name} needs at least {MIN_MASKER_RECORDINGS} unrelated recordings to be split; "
        "copies, and cuts such as name_part2.wav, count once"
    )


def _load_builtin(name: str, seed: int) -> Corpus:
    """Load a built-in corpus, with a note if it shadows a directory of the same name."""
    corpus = BUILTIN[name](seed)
    if not Path(name).is_dir():
        return corpus
    option = format_option("data", f"./{name}")
    note = f"These are the built-in {name}. For the directory of that name, pass {option}."
    return dataclasses.replace(corpus, notes=(*corpus.notes, note))


def _check_no_columns(data: object, cue_column: str | None, report_column: str | None) -> None:
    """Raise an InputError if `cue_column` or `report_column` is set for `data`, a corpus with no manifest."""
    if cue_column or report_column:
        options = f"{format_option('cue_column')} and {format_option('report_column')}"
        raise InputError(f"{options} are for a manifest, which {data} is not")


def _select_categories(items: pd.DataFrame, names: Sequence[str], category_word: str) -> pd.DataFrame:
    """Return the `items` of the categories that `names` match. `category_word` is the noun in errors."""
    categories = sort_naturally(items["category"].unique())
    aliases = imagenet.read_english_names(categories)
    selected = [resolve_category(name, categories, aliases, category_word) for name in names]
    return items[items["category"].isin(selected)]


def _build_corpus(
    name: str, listing: Listing, seed: int, skip_unreadable: bool = False, min_categories: int = 2
) -> Corpus:
    """Validate, tie and split the files of `listing` into corpus `name`, recording exclusions in both."""
    check_single_labels(listing.files["category"].unique().tolist(), name)
    modality, noun = listing.modality, listing.category_word
    files = listing.files.sort_values("id").join(validation.validate_files(listing.files["path"], modality))
    if problems := validation.get_problems(files):
        if not skip_unreadable:
            remedy = f"repair or remove them, or pass {format_option('skip_unreadable', True)}"
            raise validation.make_unusable_files_error(name, problems, remedy)
        listing.notes.append(f"Unusable files left out: {len(problems)}.")
        listing.left_out |= problems
        files = files[files["problem"] == ""]
    listing.notes += describe_conversions(files)
    files = _tie_related_files(files, listing)

    if len(categories := files["category"].unique()) < min_categories:
        actual = f"only {categories[0]!r}" if len(categories) else "no usable file"
        raise InputError(f"a corpus needs more than one {noun}, but {name} has {actual}")
    items, too_small = split_large_categories(files, seed)
    excluded = files.loc[files["category"].isin(too_small), ["id", "category"]].to_numpy()
    listing.left_out |= {file_id: f"too few items of {category}" for file_id, category in excluded}
    if test_only := sort_naturally(set(items["category"]) - set(items["category"][items["split"] == "fit"])):
        raise InputError(f"{name} has no fit items for {noun} {format_names(test_only)}; {MIN_ITEMS_MESSAGE}")
    if modality == "vision":
        items = items.drop(columns=["seconds", "sex"], errors="ignore")
        listing.notes += imagenet.describe_training_overlap(items)
    elif "sex" not in items:
        items["sex"] = ""
    return Corpus(
        name,
        modality,
        items.drop(columns="path"),
        validation.make_file_decoder(items),
        category_word=noun,
        report_word=listing.report_word,
        aliases=imagenet.read_english_names(categories),
        notes=tuple(listing.notes),
        left_out=listing.left_out,
        fingerprints=dict(zip(files["digest"], files["fingerprint"], strict=True)),
    ).without(too_small, MIN_ITEMS_MESSAGE)


def _tie_related_files(files: pd.DataFrame, listing: Listing) -> pd.DataFrame:
    """Return `files` with `copy_of` and `cut_of`, less test files tied to fit files; update `listing`."""
    modality, notes = listing.modality, listing.notes
    copy_of = groups.compute_canonical_digests(files["digest"], files["fingerprint"], modality)
    files = files.assign(copy_of=copy_of, cut_of=find_source_recordings(files) if modality == "audio" else "")
    if "split" in files and (leaks := groups.find_leaked_items(files)):
        relation = "copies or cuts" if (files["cut_of"] != "").any() else "copies"
        notes.append(f"Test files left out because they are {relation} of fit files: {len(leaks)}.")
        listing.left_out |= leaks
        files = files[~files["id"].isin(leaks)]
    if count := files["digest"].duplicated().sum():
        notes.append(f"Files that repeat another's content, kept on its side of every split: {count}.")
    if count := files["digest"].nunique() - files["copy_of"].nunique():
        notes.append(f"Files that are near copies of another, kept on its side of every split: {count}.")
    if count := ((files["cut_of"] != "") & files["cut_of"].duplicated(keep=False)).sum():
        notes.append(
            f"Files named as cuts of one recording, kept on one side of every split: {count}. "
            "A manifest's `group` column overrides their names."
        )
    return files
