"""Infer the labels and the split of the files under a directory from its layout."""

import re
from pathlib import Path

import pandas as pd

from bioattn._core.errors import InputError, format_names
from bioattn.corpora.corpus import ITEM_NOUNS, Modality
from bioattn.corpora.discovery import file_index, imagenet, speech_layouts
from bioattn.corpora.discovery.file_index import SPLIT_NAMES, FileIndex, Listing
from bioattn.corpora.discovery.manifest import is_manifest, read_manifest
from bioattn.corpora.discovery.speaker_metadata import SEX_NAMES, read_audiomnist_sexes, read_speaker_sexes
from bioattn.corpora.labels import sort_naturally

_CROSS_VALIDATION_FOLD = re.compile(r"(?i)fold[-_ ]?\d+")


def read_directory(
    directory: Path,
    modality: Modality | None,
    cue_column: str | None = None,
    report_column: str | None = None,
) -> Listing:
    """List the media files under `directory`, labelled by its layout or else by a manifest in it.

    The basic layout is `[wrappers/][train|val|test/]category/file`; docs/data.md describes the others.
    `cue_column` and `report_column` name a manifest's label columns. A `modality` of None is inferred.
    """
    all_files = file_index.find_files(directory)
    modalities = {path: file_index.get_file_modality(path) for path in all_files}
    modality = file_index.choose_modality(modalities.values(), modality, directory)
    media = {path: parts for path, parts in all_files.items() if modalities[path] == modality}
    # Kaggle's TIMIT has a converted SA1.WAV.wav beside each SA1.WAV.
    duplicates = {path for path in media if path.lower().endswith(".wav.wav") and path[:-4] in media}
    media = {path: parts for path, parts in media.items() if path not in duplicates}
    if modality == "audio" and (manifest := speech_layouts.find_public_manifest(directory, all_files, media)):
        return read_manifest(manifest, modality, cue_column, report_column)

    root, files = directory, imagenet.label_tiny_imagenet(media, all_files) if modality == "vision" else media
    while len(names := _get_top_directories(files)) == 1:  # Descend through the wrapper directories.
        root /= names.pop()
        files = {path: parts[1:] for path, parts in files.items() if len(parts) > 1}
    splits, category_files = _strip_split_directories(files)
    if has_categories := bool(_get_top_directories(category_files)):
        category_files = {path: parts for path, parts in category_files.items() if len(parts) > 1}

    if modality == "vision":
        listing = _list_images(root, category_files) if has_categories else None
    elif (labels := speech_layouts.parse_public_layout(root, files)) is not None:
        sexes = read_speaker_sexes(root, all_files, set(labels["category"]))
        if "sex" in labels:
            sexes |= dict(zip(labels["category"], labels["sex"].str.lower().map(SEX_NAMES), strict=True))
        listing = _build_speaker_listing(labels.reset_index(names="path"), sexes)
    else:
        listing = _list_recordings(root, category_files, all_files)
    if listing is None:
        return read_manifest(_find_manifest(root, all_files, modality), modality, cue_column, report_column)

    root_depth = len(root.parts) - len(directory.parts)
    listing.files.insert(0, "id", ["/".join(all_files[path][root_depth:]) for path in listing.files["path"]])
    _apply_directory_split(listing, splits)
    _record_unused_files(listing, all_files, media)
    listing.left_out |= {"/".join(all_files[path]): "a converted duplicate" for path in sorted(duplicates)}
    return listing


def _get_top_directories(files: FileIndex) -> set[str]:
    """Return the names of the first-level directories that contain any of `files`."""
    return {parts[0] for parts in files.values() if len(parts) > 1}


def _strip_split_directories(files: FileIndex) -> tuple[dict[str, str], FileIndex]:
    """Return ({path: fit or test}, `files` without their leading train/, val/ etc.), or ({}, `files`)."""
    names = {name for name in _get_top_directories(files) if name.lower() in SPLIT_NAMES}
    if len(names) < 2:  # A single train/ is a category, as in bus/, car/, train/.
        return {}, files
    splits = {path: SPLIT_NAMES[parts[0].lower()] for path, parts in files.items() if parts[0] in names}
    return splits, {path: files[path][1:] for path in splits}


def _list_images(root: Path, files: FileIndex) -> Listing:
    """Return a listing of the image `files` under `root`, with each one's top directory as its category."""
    _check_not_nested(root, files)
    categories = [parts[0] for parts in files.values()]
    return Listing("vision", pd.DataFrame({"path": list(files), "category": categories}))


def _list_recordings(root: Path, files: FileIndex, all_files: FileIndex) -> Listing | None:
    """Label `files` by speaker (from paths or `all_files` metadata) or top directory; None if unlabelled."""
    path_parts, top_names = list(files.values()), _get_top_directories(files)
    if top_names and all(map(_CROSS_VALIDATION_FOLD.fullmatch, top_names)):
        return None
    sexes = read_speaker_sexes(root, all_files, top_names)
    # Metadata that omits some directories may belong to another corpus with the same speaker numbers.
    sexes = read_audiomnist_sexes(root) or (sexes if len(sexes) == len(top_names) else {})
    labels = speech_layouts.parse_filenames(path_parts) or speech_layouts.parse_word_directories(path_parts)
    # The subdirectories of a speaker in the metadata are chapters or videos, unless they are words.
    has_chapters = bool(sexes) and not labels and set(map(len, path_parts)) == {3}
    has_sessions = has_chapters or speech_layouts.has_sessions(path_parts)
    table = pd.DataFrame({"path": list(files)})
    if labels:
        table["category"] = labels.speakers
        if len(set(labels.words)) > 1:
            table["report"] = labels.words
    elif not top_names:
        return None
    else:
        if not has_sessions:
            _check_not_nested(root, files)
        table["category"] = [parts[0] for parts in path_parts]
    if has_sessions:
        table["sitting"] = ["/".join(parts[:2]) for parts in path_parts]
    table = speech_layouts.add_filename_ties(table)
    if "report" in table or sexes or speech_layouts.are_speaker_names(root.name, set(table["category"])):
        return _build_speaker_listing(table, sexes)
    return Listing("audio", table)


def _build_speaker_listing(table: pd.DataFrame, sexes: dict[str, str]) -> Listing:
    """Return a listing of the file `table`, whose categories are speakers; `sexes` maps speaker to sex."""
    table["sex"] = [sexes.get(speaker, "") for speaker in table["category"].tolist()]
    if "report" in table and len(words := set(table["report"].unique())) > 1:
        return Listing("audio", table, "speaker", "digit" if words <= set("0123456789") else "word")
    return Listing("audio", table.drop(columns="report", errors="ignore"), "speaker")


def _check_not_nested(root: Path, files: FileIndex) -> None:
    """Raise an InputError if a top directory has several subdirectories and no files, like a whole corpus."""
    subdirectories: dict[str, set[str | None]] = {}
    for parts in files.values():
        subdirectories.setdefault(parts[0], set()).add(parts[1] if len(parts) > 2 else None)
    if nested := [top for top, names in subdirectories.items() if len(names) > 1 and None not in names]:
        raise InputError(
            f"cannot infer the category directories under {root}: some contain only subdirectories "
            f"({format_names(sort_naturally(nested))}); pass the parent of the categories, or a manifest"
        )


def _find_manifest(root: Path, all_files: FileIndex, modality: Modality) -> Path:
    """Return the only manifest in `all_files`, or raise an InputError that explains how to add labels."""
    manifests = [path for path in all_files if is_manifest(Path(path))]
    if len(manifests) == 1:
        return Path(manifests[0])
    remedy = "make one directory per category, or pass a manifest"
    if manifests:
        remedy = f"pass one of the manifests {format_names(('/'.join(all_files[p]) for p in manifests), 10)}"
    elif modality == "audio":
        remedy += ", or name the files word_speaker_take"
    raise InputError(f"{root} has no category directories; {remedy}")


def _apply_directory_split(listing: Listing, splits: dict[str, str]) -> None:
    """Set `listing.files["split"]` from `splits`, {path: fit or test}, if that gives a usable split."""
    files = listing.files
    split = files["path"].map(splits.get)
    if split.nunique() < 2 or split.isna().any():
        return
    if listing.category_word == "speaker" and (split.groupby(files["category"]).nunique() == 1).all():
        listing.notes.append("The directories' split has no speaker on both sides, so it is not used.")
        return
    imagenet_split = imagenet.infer_original_split(files)
    files["split"] = split if imagenet_split is None else imagenet_split
    if (files["split"] != split).any():
        listing.notes.append("The test items are all the ILSVRC2012_val files; the rest are fit.")


def _record_unused_files(listing: Listing, all_files: FileIndex, media: FileIndex) -> None:
    """Add unlisted `all_files` to `listing.left_out`, noting how many are `media` (images or recordings)."""
    listed_paths = set(listing.files["path"].tolist())
    if count := len(media) - len(listed_paths):
        noun = ITEM_NOUNS[listing.modality]
        listing.notes.append(f"Left out because they are in no category directory: {count} of the {noun}.")
    reason = "not a recording" if listing.modality == "audio" else "not an image"
    for path, parts in all_files.items():
        if path not in listed_paths:
            listing.left_out["/".join(parts)] = "not in a category directory" if path in media else reason
