"""Compute ties: the sets of copies, near copies, cuts and group members that no split may separate."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bioattn._core import cache
from bioattn._core.cache_keys import build_cache_key
from bioattn._core.errors import InputError
from bioattn.corpora.splitting import audio_duplicates, image_duplicates

Fingerprint = bytes | Callable[[], bytes]
"""The features by which an item's near copies are found, or a function that computes them on demand."""

TIE_COLUMNS = ("digest", "copy_of", "cut_of", "group", "tie")
"""Items that have the same value in any of these columns are tied."""
_MAX_UNCACHED_SEARCH_SIZE = 500
DUPLICATE_FINDERS = {"vision": image_duplicates.find_duplicates, "audio": audio_duplicates.find_duplicates}


@dataclass(frozen=True, eq=False)
class FingerprintSet:
    """The result of `Corpus.remember`, by which `Corpus.recognise` finds the same items in any corpus."""

    modality: str
    fingerprints: Mapping[str, Fingerprint] = field(repr=False)  # Keyed by digest.

    def match_items(self, items: Sequence[tuple[str, Fingerprint]], tied_keys: Container[str]) -> np.ndarray:
        """Return, for each (digest, fingerprint), whether it is in this set or is a near copy of a member.

        `tied_keys` has the digests whose near copies the caller has tied; exact matches to them skip the
        search.
        """
        digests = pd.Index([digest for digest, _ in items])
        is_match = digests.isin(list(self.fingerprints))
        skipped = {digest for digest in digests[is_match] if digest in tied_keys}
        queries = [(key, value) for key, value in self.fingerprints.items() if key not in skipped]
        if queries and not is_match.all():
            all_digests, fingerprints = zip(*queries, *items, strict=True)
            canonical = pd.Index(compute_canonical_digests(all_digests, fingerprints, self.modality))
            is_match |= canonical[len(queries) :].isin(canonical[: len(queries)])
        return is_match


def compute_tie_ids(items: pd.DataFrame, columns: Iterable[str] = TIE_COLUMNS) -> np.ndarray:
    """Return each item's tie id: the lowest row index linked to it by equal non-empty values in `columns`."""
    edges = [np.empty((0, 2), int)]
    for _, column in items.filter(columns).items():
        codes, _ = pd.factorize(column.mask(column == ""))
        rows = np.flatnonzero(codes >= 0)
        _, first_indices = np.unique(codes[rows], return_index=True)
        edges.append(np.stack([rows, rows[first_indices][codes[rows]]], axis=1))
    return _label_components(len(items), np.concatenate(edges))


def compute_canonical_digests(
    digests: Iterable[str], fingerprints: Iterable[Fingerprint], modality: str
) -> list[str]:
    """Return, for each of `digests` (content hashes), the lowest among its near copies by `fingerprints`."""
    digests = list(digests)
    by_digest = dict(zip(digests, fingerprints, strict=True))
    unique = sorted(by_digest)
    values = [value() if callable(value) else value for value in map(by_digest.__getitem__, unique)]
    rows = np.flatnonzero(list(map(len, values)))  # An empty fingerprint matches nothing.

    def find_components() -> cache.Arrays:
        """Return {"labels": for each unique digest, the lowest index among itself and its near copies}."""
        pairs = DUPLICATE_FINDERS[modality]([values[row] for row in rows]) if len(rows) else []
        return {"labels": _label_components(len(unique), rows[np.array(pairs, int).reshape(-1, 2)])}

    if len(rows) > _MAX_UNCACHED_SEARCH_SIZE:
        cache_key = build_cache_key("corpus", digests=unique, searched_rows=rows)
        labels = cache.load_or_compute("copies", cache_key, find_components)["labels"]
    else:
        labels = find_components()["labels"]
    canonical = {digest: unique[label] for digest, label in zip(unique, labels.tolist(), strict=True)}
    return [canonical[digest] for digest in digests]


def find_leaked_items(items: pd.DataFrame) -> dict[str, str]:
    """Return {`id`: reason} for the test rows of `items` that are tied to a fit row of a predefined split."""
    if "group" in items:
        split_counts = items[items["group"] != ""].groupby("group")["split"].nunique()
        if (split_counts > 1).any():
            raise InputError(f"group {split_counts.idxmax()!r} is on both sides of the split; put it on one")
    items = items.assign(tie=compute_tie_ids(items))
    fit, test = items[items["split"] == "fit"].sort_values("id"), items[items["split"] == "test"]
    reasons: dict[str, str] = {}
    # A later, more specific relation overwrites an earlier one.
    relation_notes = {"tie": "tied to a copy", "cut_of": "a cut of the recording"}
    relation_notes |= {"copy_of": "a near copy", "digest": "a copy"}
    for column, relation in relation_notes.items():
        pairs = test.merge(fit[fit[column] != ""].drop_duplicates(column), on=column, suffixes=("", "_fit"))
        notes = f"{relation} of the fit item " + pairs["id_fit"]
        reasons |= dict(zip(pairs["id"], notes, strict=True))
    return reasons


def check_ties(items: pd.DataFrame, corpus_name: str) -> None:
    """Raise an InputError if tied rows of `items` differ in split or test half, as after a manual edit."""
    tie_ids = compute_tie_ids(items)
    partitions = items["half"].where(items["split"] == "test", -1).to_numpy()
    if len(rows := np.flatnonzero(partitions != partitions[tie_ids])):
        first, second = items["id"].take([tie_ids[rows[0]], rows[0]])
        raise InputError(
            f"{corpus_name} has {first} and {second} on different sides of its split, but they are copies or "
            "of one group; give items with the same `tie` the same `split` and `half`"
        )


def _label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the lowest node of each node's connected component. `edges` is (edge, 2)."""
    edges = edges[edges[:, 0] != edges[:, 1]]
    if not len(edges):
        return np.arange(node_count)

    from scipy.sparse import coo_array, csgraph  # Slow to import, and most corpora have no ties.

    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    _, components = csgraph.connected_components(graph, directed=False)
    return np.unique(components, return_index=True)[1][components]
