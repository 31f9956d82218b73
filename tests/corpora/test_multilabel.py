import pytest
from corpus_files import write_categories
from timm.data import ImageNetInfo

from bioattn import InputError, load_corpus
from bioattn.corpora.discovery.multilabel import check_single_labels


@pytest.mark.parametrize(
    "template",
    [
        *("{};{}", "{} | {}", "{},{}", "{}, {}", "{}+{}", "{} & {}", "{}/{}", "{} and {}"),
        *("['{}', '{}']", '["{}","{}"]', "['{}' '{}']", "[{}, {}]", "('{}', '{}')", 'c("{}", "{}")'),
    ],
)
@pytest.mark.parametrize("single_labels", [[], ["ball", "dog", "cat"]])
def test_check_single_labels_rejects_joined_labels(template, single_labels):
    pairs = [("ball", "dog"), ("cat", "dog"), ("ball", "cat")]
    with pytest.raises(InputError, match="join several categories"):
        check_single_labels([*single_labels, *(template.format(*pair) for pair in pairs)], "scenes")


@pytest.mark.parametrize(
    "labels",
    [
        ["dog", "cat", "dog;frisbee"],
        ["[1]", "[2]", "[1, 2]"],
        ["ball", "dog", "cat", "ball dog", "cat dog", "ball cat"],
    ],
)
def test_check_single_labels_rejects_other_notations(labels):
    with pytest.raises(InputError, match="join several categories"):
        check_single_labels(labels, "scenes")


@pytest.mark.parametrize(
    "labels",
    [
        ImageNetInfo().label_descriptions(detailed=False),
        ["Smith, Ann", "Smith, Bo", "Jones, Ann", "Jones, Bo"],
        ["animal|dog", "animal|cat", "plant|oak"],
        ["0", "0,5", "1", "1,5", "5", "1/5"],
        ["[0, 10]", "[10, 20]", "[20, 30]"],
        ["ski", "mask", "ski mask", "dog", "hot dog", "salt and pepper"],
        ["['dog']", "['cat']"],
    ],
)
def test_check_single_labels_accepts_single_labels(labels):
    assert check_single_labels(set(labels), "scenes") is None


def test_load_corpus_rejects_joined_directory_names(tmp_path):
    write_categories(tmp_path, ["cat", "dog", "cat+dog"], count=4)
    with pytest.raises(InputError, match=r"'cat\+dog'"):
        load_corpus(tmp_path)
    assert load_corpus(tmp_path, only=["cat", "dog"]).categories == ["cat", "dog"]
