"""Detect multi-label data, whose label combinations would otherwise be read as unrelated categories."""

import re
from collections import defaultdict
from collections.abc import Collection

from bioattn._core.errors import InputError, format_names
from bioattn.corpora.labels import fold_case

_LIST_LITERAL = re.compile(r"""\[(.*)\]|\{(.*)\}|c\((.*)\)|\((['"].*)\)""")
"""A list in the syntax of Python, JSON, SQL or R."""
_LIST_SEPARATOR = re.compile(r"""[,;]|['"]\s+['"]""")
_STRONG_SEPARATOR = re.compile(r"[;|]")
_WEAK_SEPARATOR = re.compile(r"[,+&/]| and ")
"""These also occur within single labels, such as ImageNet's "tench, Tinca tinca"."""
_NUMBER = re.compile(r"[-+]?\d+[,/]\d+")  # A decimal comma or a fraction.
MIN_SPACE_JOINED_COUNT, MIN_SPACE_JOINED_FRACTION = 3, 1 / 3
"""Spaces are separators only if this many labels, and this fraction of all, consist of other labels."""


def check_single_labels(labels: Collection[str], corpus_name: str) -> None:
    """Raise an InputError if any of the distinct `labels` is a list of labels."""
    if joined := sorted(_find_joined_labels(labels)):
        raise InputError(
            f"{corpus_name} has labels that join several categories: {format_names(map(repr, joined))}; "
            "a file must have one category, or a cued category could be present in a distractor. "
            "Remove those files or, if each label is one category, rename it with underscores"
        )


def _find_joined_labels(labels: Collection[str]) -> set[str]:
    """Return the `labels` that join several: list literals, or delimited parts that recur in other labels."""
    folded = {label: fold_case(label) for label in labels if not _NUMBER.fullmatch(label)}
    whole_labels, joined, numeric_lists = set(folded.values()), set[str](), set[str]()
    for label, text in folded.items():
        literal = _LIST_LITERAL.fullmatch(text)
        if literal and len(elements := _split_label("".join(literal.groups("")), _LIST_SEPARATOR)) > 1:
            # Numbers may be an interval or a one-hot code.
            is_numeric = all(re.fullmatch(r"[-+.\d]+", element) for element in elements)
            (numeric_lists if is_numeric else joined).add(label)
            folded[label] = ",".join(elements)
        elif literal:
            whole_labels.update(elements)

    for separator in (_STRONG_SEPARATOR, _WEAK_SEPARATOR):
        parts_by_label = {label: _split_label(text, separator) for label, text in folded.items()}
        indices: dict[str, list[int]] = defaultdict(list)
        for parts in parts_by_label.values():
            for index, part in enumerate(parts):
                indices[part].append(index)
        for label, parts in parts_by_label.items():
            if len(parts) < 2 or len(set(parts)) < len(parts):
                continue
            has_whole_label = not whole_labels.isdisjoint(parts)
            all_recur = all(len(indices[part]) > 1 or part in whole_labels for part in parts)
            # The factors of "red, circle" and the levels of "animal|dog" keep their indices.
            changes_index = label not in numeric_lists and any(len(set(indices[part])) > 1 for part in parts)
            if (has_whole_label or changes_index) and (all_recur or separator is _STRONG_SEPARATOR):
                joined.add(label)

    spaced = {label for label, text in folded.items() if " " in text and set(text.split()) <= whole_labels}
    if len(spaced) >= max(MIN_SPACE_JOINED_COUNT, MIN_SPACE_JOINED_FRACTION * len(labels)):
        joined |= spaced
    return joined


def _split_label(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split `text` at `separator`, and return the non-empty parts stripped of spaces and quotation marks."""
    return [stripped for part in separator.split(text) if (stripped := part.strip(" '\""))]
