import pytest

from bioattn._core.errors import InputError
from bioattn.corpora.labels import resolve_category

CATEGORIES = [
    "001 - Dog bark",
    "002 - Rain",
    "rain_on_glass",
    "sea-waves",
    "Sea",
    "hotdog",
    "-20",
    "0.5",
    "n1",
]
ALIASES = {"n1": ("garden spider", "Aranea diademata")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dog", "001 - Dog bark"),
        ("DOG_BARK", "001 - Dog bark"),
        ("001", "001 - Dog bark"),
        ("glass", "rain_on_glass"),
        ("sea", "Sea"),
        ("sea waves", "sea-waves"),
        ("spider", "n1"),
    ],
)
def test_resolve_category_matches_whole_words(name, expected):
    assert resolve_category(name, CATEGORIES, ALIASES, "category") == expected


@pytest.mark.parametrize("name", ["do", "bark dog", "", "-", "20", "5", "0"])
def test_resolve_category_rejects_partial_words_and_numbers(name):
    with pytest.raises(InputError, match="unknown category"):
        resolve_category(name, CATEGORIES, ALIASES, "category")


def test_resolve_category_rejects_ambiguous_words():
    with pytest.raises(InputError, match=r"ambiguous; choose from 002 - Rain, rain_on_glass$"):
        resolve_category("rain", CATEGORIES, ALIASES, "category")
