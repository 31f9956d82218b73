import pytest
import zoo

import bioattn


@pytest.fixture(scope="session")
def corpus(pictures):
    return bioattn.load_corpus(pictures)


@pytest.fixture(scope="session")
def backbone():
    return zoo.residual()


@pytest.fixture(scope="session")
def tuning(backbone, corpus):
    return bioattn.compute_tuning(backbone, corpus, precision="float32")


@pytest.fixture(scope="session")
def stimuli(backbone, corpus):
    """One image of a single item, and one of two merged items."""
    ids = corpus.items["id"]
    return bioattn.make_stimuli(backbone, corpus, [ids[0], [ids[50], ids[100]]])
