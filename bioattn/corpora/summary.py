"""Summarize a corpus as text."""

import os

import pandas as pd

from bioattn._core.errors import format_names
from bioattn.corpora.corpus import ITEM_NOUNS, Corpus
from bioattn.corpora.labels import sort_naturally
from bioattn.corpora.loading import load_corpus

_HALF_HEADINGS = {-1: "fit", 0: "test, half 0", 1: "test, half 1"}


def describe(corpus: Corpus | str | os.PathLike[str]) -> str:
    """Summarize a corpus, as `bioattn data` does.

    Args:
        corpus: A `Corpus`, or the name or path of one.

    Returns:
        Text to print: item counts by category and split, notes, and the excluded files with their reasons.

    Examples:
        >>> describe("gratings").splitlines()[:2]
        ['gratings (built in): 540 images, 360 fit and 180 test', 'Cued: orientation (9)']
    """
    corpus = load_corpus(corpus)
    items = corpus.items
    title = f"{corpus.name} (built in)" if corpus.builtin else corpus.name
    fit_count, test_count = (items["split"] == "fit").sum(), (items["split"] == "test").sum()
    lines = [
        f"{title}: {len(items)} {ITEM_NOUNS[corpus.modality]}, {fit_count} fit and {test_count} test",
        f"Cued: {corpus.category_word} ({len(corpus.categories)})",
    ]
    if corpus.report_word:
        labels = sort_naturally(items["report"].unique())
        lines.append(f"Reported: {corpus.report_word} ({format_names(labels, 20)})")
    if "seconds" in items:
        seconds = items["seconds"]
        lines.append(f"Length: {seconds.min():.2f} to {seconds.max():.2f} s, median {seconds.median():.2f} s")

    counts = pd.crosstab(items["category"], items["half"].map(_HALF_HEADINGS))
    counts = counts.reindex(index=corpus.categories, columns=list(_HALF_HEADINGS.values()), fill_value=0)
    incomplete = counts.index[(counts == 0).any(axis=1)]
    if corpus.aliases:
        counts.insert(0, "name", [corpus.aliases.get(category, ("",))[0] for category in counts.index])
    if "sex" in items and (items["sex"] != "").any():
        counts.insert(0, "sex", items.groupby("category")["sex"].agg(lambda sex: "/".join(sorted(set(sex)))))
    table = counts.rename_axis(corpus.category_word).reset_index(allow_duplicates=True)
    lines += ["", table.to_string(index=False)]
    notes = list(corpus.notes)
    if len(incomplete):
        notes.append(f"Too few items or groups to test in both halves: {format_names(incomplete)}.")
    if notes:
        lines += ["", *notes]
    if corpus.left_out:
        groups = pd.Series(corpus.left_out.keys()).groupby(pd.Series(corpus.left_out.values()), sort=False)
        lines += ["", "Left out:", *(f"  {reason}: {format_names(files)}" for reason, files in groups)]
    return "\n".join(lines)
