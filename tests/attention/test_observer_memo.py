"""What an observer memoizes, and how often it hashes the user's model."""

import zoo

import bioattn
from bioattn.attention.memo import LruCache
from bioattn.models.backbone import Backbone


def test_lru_cache_evicts_least_recently_used_past_capacity():
    cache, computed = LruCache(capacity=4, get_size=len), []
    for key in ["aa", "bb", "aa", "cc", "aa", "bb", "too long", "too long"]:
        assert cache.get_or_compute(key, lambda key=key: computed.append(key) or key) == key
    assert computed == ["aa", "bb", "cc", "bb", "too long", "too long"]


def test_observer_copies_share_fits_and_hash_model_once(pictures, monkeypatch):
    backbone, calls, hash_state = zoo.chain(), [], Backbone.hash_state
    monkeypatch.setattr(Backbone, "hash_state", lambda self: calls.append(self) or hash_state(self))
    observer = bioattn.Observer(backbone, pictures, fit_items=4, fit_trials=16, precision="float32")
    first, second = observer.using("learned"), observer.using("learned:negated")
    trials = observer.trials(2, "a")
    assert first.fitting("a") is second.fitting("a")
    assert first.attention(trials, 3).fit == second.attention(trials, 3).fit
    assert len(calls) == 1
