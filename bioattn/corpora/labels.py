"""Normalize, sort, validate and resolve category names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from bioattn._core.errors import InputError, make_unknown_choice_error

Aliases = Mapping[str, tuple[str, ...]]  # Other names of each category, the preferred one first.

_WORD_PATTERN = re.compile(r"(?:(?<!\w)-(?=\d))?(?:\w|(?<=\d)\.(?=\d))+")
"""A word, or a number with its sign and decimals."""
_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_TO_ASCII |= {0xFEE0 + code: code for code in range(33, 127)}
"""Translates curly quotation marks and full-width characters."""


def fold_case(text: str) -> str:
    """Normalize `text` for comparisons that ignore letter case and the Unicode encoding of accents."""
    return unicodedata.normalize("NFC", text).casefold()


def normalize_name(text: str) -> str:
    """Fold the case of `text`, and replace each run of underscores and whitespace with one space."""
    return " ".join(fold_case(text).replace("_", " ").split())


def sort_naturally(labels: Iterable[str]) -> list[str]:
    """Sort labels with runs of digits compared as numbers, so that 20 precedes 100."""

    def build_key(label: str) -> tuple[list[str | int], str]:
        return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", label))], label

    return sorted(labels, key=build_key)


def is_one_to_one(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two labellings of the same files partition them identically."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def check_spelling(labels: pd.Series) -> None:
    """Raise an InputError if two labels differ only by a likely typo. `labels` is indexed by line number."""
    spellings: dict[str, str] = {}
    for line, label in labels.drop_duplicates().items():
        key = " ".join(fold_case(label).translate(_TO_ASCII).split()).lstrip('" ').rstrip('". ') or label
        if (first := spellings.setdefault(key, label)) != label:
            punctuation = "a quotation mark, a full stop or the width of a letter or space"
            difference = "letter case" if fold_case(first) == fold_case(label) else punctuation
            raise InputError(
                f"{labels.name} {label!r} on line {line} differs from {first!r} only in {difference}; "
                "use one spelling, or clearly distinct labels"
            )


def resolve_category(name: str, categories: list[str], aliases: Aliases, category_word: str) -> str:
    """Return the one category that `name` matches, or raise an InputError that lists the candidates.

    A category's own name takes precedence over an alias, and both over a match of whole words, such as `dog`
    in `001 - Dog bark`. `category_word` is the noun for a category in messages.
    """
    if name in categories:
        return name
    query = normalize_name(name)
    names = {key: list(map(normalize_name, (key, *aliases.get(key, ())))) for key in categories}
    matches = (
        [key for key in categories if query == names[key][0]]
        or [key for key in categories if query in names[key]]
        or [key for key in categories if any(_contains_words(text, query) for text in names[key])]
    )
    if len(matches) == 1:
        return matches[0]
    choices = [f"{key} ({aliases[key][0]})" if key in aliases else key for key in matches or categories]
    if matches:
        raise InputError(f"{category_word} {name!r} is ambiguous; choose from {', '.join(choices)}")
    raise make_unknown_choice_error(category_word, name, choices)


def _contains_words(text: str, query: str) -> bool:
    """Return whether the words of `query` occur consecutively in `text`."""
    text, query = " ".join(_WORD_PATTERN.findall(text)), " ".join(_WORD_PATTERN.findall(query))
    return bool(query) and f" {query} " in f" {text} "
