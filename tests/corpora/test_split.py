import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bioattn.corpora.splitting.split import assign_fit_halves, split_items, split_large_categories

hypothesis_settings = settings(derandomize=True, deadline=None, max_examples=40, database=None)
seeds = st.integers(0, 2**32)
sizes = st.lists(st.lists(st.integers(1, 25), min_size=1, max_size=4), min_size=1, max_size=4)
tied_rows = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 30), st.sampled_from(["", "", "", *"uvwxyz"])),
    min_size=1,
    max_size=50,
)


def make_items(sizes):
    """Return a table with `sizes[category][report]` distinct items."""
    rows = [
        (f"c{c}/r{r}_{take}.wav", f"c{c}", f"r{r}", f"{c} {r} {take}")
        for c, reports in enumerate(sizes)
        for r, size in enumerate(reports)
        for take in range(size)
    ]
    return pd.DataFrame(rows, columns=["id", "category", "report", "digest"])


def make_tied_items(rows):
    items = pd.DataFrame(rows, columns=["category", "digest", "group"])
    return items.assign(id=[f"{number}.wav" for number in items.index])


@pytest.mark.parametrize(
    ("size", "fit", "halves"),
    [(50, 35, [8, 7]), (20, 14, [3, 3]), (10, 7, [2, 1]), (4, 2, [1, 1]), (3, 1, [1, 1]), (1, 1, [0, 0])],
)
def test_split_items_partition_sizes(size, fit, halves):
    half = split_items(make_items([[size]]), seed=0)["half"].tolist()
    assert [half.count(side) for side in (-1, 0, 1)] == [fit, *halves]


@hypothesis_settings
@given(sizes, seeds)
def test_split_items_stratifies_by_category_and_report(sizes, seed):
    items = split_items(make_items(sizes), seed)
    assert sorted(items["id"]) == sorted(make_items(sizes)["id"])
    assert ((items["half"] == -1) == (items["split"] == "fit")).all()
    if items["report"].value_counts().min() < 7:
        return  # The fractions are relaxed to put a rare label in every partition.
    for _, category in items.groupby("category"):
        for tolerance, rows in [(0.5, category), *((1, rows) for _, rows in category.groupby("report"))]:
            half = rows["half"].tolist()
            assert abs(half.count(0) - half.count(1)) <= 1
            if len(category) >= 7:
                assert abs(len(rows) - half.count(-1) - 0.3 * len(rows)) <= tolerance + 1e-9


@hypothesis_settings
@given(sizes, seeds)
def test_split_items_cycles_through_reports(sizes, seed):
    for _, rows in split_items(make_items(sizes), seed).groupby(["category", "split"]):
        assert rows.groupby("report").cumcount().is_monotonic_increasing


@hypothesis_settings
@given(tied_rows, seeds)
def test_split_items_keeps_ties_together(rows, seed):
    items = make_tied_items(rows)
    items["half"] = items["id"].map(split_items(items, seed).set_index("id")["half"])
    assert items.groupby("digest")["half"].nunique().max() == 1
    assert (items[items["group"] != ""].groupby("group")["half"].nunique() == 1).all()


@hypothesis_settings
@given(tied_rows, seeds, seeds)
def test_split_items_ignores_row_order_extension_and_digest(rows, seed, shuffle):
    items = make_tied_items(rows)
    resaved = items.sample(frac=1, random_state=shuffle % 1000)
    resaved = resaved.assign(id="all/" + resaved["id"].str.replace("wav", "FLAC"), digest=-resaved["digest"])
    first, second = split_items(items, seed), split_items(resaved, seed)
    assert first["half"].tolist() == second["half"].tolist()
    assert first["id"].tolist() == [name[4:].replace("FLAC", "wav") for name in second["id"]]


@pytest.mark.parametrize(("groups", "expected"), [(3, [1, 1, 1]), (10, [7, 2, 1]), (20, [14, 3, 3])])
def test_split_items_stratifies_groups_that_span_categories(groups, expected):
    items = make_items([[groups, groups]] * 3)
    items["group"] = items["digest"].str.split().str[-1]
    counts = split_items(items, seed=0).groupby(["category", "report"])["half"].value_counts().unstack()
    assert counts[[-1, 0, 1]].to_numpy().tolist() == [expected] * 6


@pytest.mark.parametrize("name", ["c0/{}.png", "c0/{}/image.png"])
def test_split_items_depends_on_seed(name):
    items = make_items([[40]]).assign(id=[name.format(number) for number in range(40)])
    test_sets = {frozenset(split_items(items, seed).query("split == 'test'")["id"]) for seed in (0, 0, 1, 2)}
    assert len(test_sets) == 3


def get_partitions(items):
    """Return each item's partition: 0 and 1 for the test halves, 2 for training and 3 for validation."""
    return assign_fit_halves(items)["half"] + 2 * (items["split"] == "fit")


@pytest.mark.parametrize(
    ("speakers", "words", "takes"), [(30, 10, 1), (4, 6, 1), (12, 10, 2), (6, 4, 3), (8, 6, 5)]
)
def test_split_items_balances_words_with_few_takes(speakers, words, takes):
    items = split_items(make_items([[takes] * words] * speakers), seed=3)
    side = get_partitions(items)
    counts = pd.crosstab(items["report"], side)
    assert counts.shape == (words, 4)
    assert (counts > 0).all(axis=None)
    assert (counts >= counts.mean() / 2).all(axis=None)
    assert (pd.crosstab(items["category"], side) > 0).all(axis=None)


@pytest.mark.parametrize("seed", range(3))
def test_split_items_puts_whole_groups_in_every_partition(seed):
    items = make_tied_items(
        [
            (c, f"{c}{g}{n}", c + g)
            for c in "ab"
            for g, size in zip("wxyz", (20, 1, 2, 7), strict=True)
            for n in range(size)
        ]
    )
    split = split_items(items, seed)
    sides = get_partitions(split).groupby(split["digest"].str[:2]).agg(set)
    assert sorted(map(sorted, sides)) == [[0], [0], [1], [1], [2], [2], [3], [3]]


def test_split_items_divides_sittings_only_when_needed():
    items = make_items([[24]] * 4).drop(columns="report")
    items["sitting"] = [str(take % count) for count in (1, 2, 3, 6) for take in range(24)]
    items = split_items(items, seed=0)
    sides = (
        get_partitions(items)
        .groupby([items["category"], items["sitting"]])
        .agg(lambda values: sorted(set(values)))
    )
    assert sorted(sides["c0"]) == [[0, 1, 2, 3]]
    assert sorted(sides["c1"]) == [[0, 1], [2, 3]]
    assert sorted(sides["c2"]) == [[0], [1], [2, 3]]
    assert sorted(sides["c3"]) == [[0], [1], [2], [2], [2], [3]]


@pytest.mark.parametrize(("sizes", "too_small"), [([4, 9, 3, 1], ["c2", "c3"]), ([9, 3, 2], [])])
def test_split_large_categories_drops_small_ones_if_two_remain(sizes, too_small):
    items, names = split_large_categories(make_items([[size] for size in sizes]), seed=0)
    assert names == too_small
    assert items["category"].nunique() == len(sizes) - len(too_small)


def test_split_items_covers_every_word_in_small_corpus():
    items = split_items(make_items([[1, 1, 1, 2, 2], [0, 1, 0, 2, 2], [2, 1, 1, 1, 0], [1, 1, 1, 1, 0]]), 0)
    assert items.groupby("half")["report"].nunique().tolist() == [5, 5, 5]
