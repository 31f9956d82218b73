"""Pool speech corpora with speed perturbation, to train networks that generalize to new speakers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from bioattn._core.cache_keys import hash_values
from bioattn.corpora.corpus import Corpus, Decoder, ItemFormat, SoundFormat
from bioattn.corpora.decoding.audio import resample_audio
from bioattn.corpora.splitting.groups import compute_canonical_digests, compute_tie_ids

SPEED_FACTORS = (0.84, 0.92, 1.0, 1.09, 1.2, 1.35)
"""A change of playback speed shifts pitch and formants, so each speed counts as another speaker."""
MAX_CACHED_CLIPS = 8000


def pool_speakers(corpora: Sequence[Corpus]) -> Corpus:
    """Return one corpus whose fit items are all the items of `corpora`, at each of `SPEED_FACTORS`."""
    tables, sources = [], []
    fingerprints = {key: value for corpus in corpora for key, value in corpus.fingerprints.items()}
    for corpus_index, corpus in enumerate(corpora):
        for speed in SPEED_FACTORS:
            items, prefix = corpus.items, f"{corpus_index}/{speed:g}/"
            # `seconds` stays the original duration, which determines a network's input window.
            table = items.filter(["report", "sitting", "tie", "seconds"]).assign(original=items["digest"])
            tables.append(table.assign(id=prefix + items["id"], category=prefix + items["category"]))
            sources += [(corpus, row, speed) for row in items.index]
    items = pd.concat(tables, ignore_index=True).assign(split="fit", half=-1)
    originals = items["original"].tolist()
    items["digest"] = list(map(hash_values, originals, (speed for *_, speed in sources), strict=True))
    if len(corpora) > 1:  # near copies within one corpus are already tied
        clip_fingerprints = [fingerprints.get(key, b"") for key in originals]
        originals = compute_canonical_digests(originals, clip_fingerprints, "audio")
    items["tie"] = compute_tie_ids(items.assign(copy_of=originals))

    @lru_cache(MAX_CACHED_CLIPS)
    def decode_original(corpus: Corpus, row: int, sound_format: SoundFormat) -> np.ndarray:
        """Decode item `row` of a source `corpus` at its original speed."""
        return corpus.decode(row, sound_format)

    def decode(row: int, sound_format: ItemFormat) -> np.ndarray:
        """Decode item `row` of the pooled corpus: its source clip, resampled to its speed factor."""
        assert isinstance(sound_format, SoundFormat)
        corpus, source_row, speed = sources[row]
        waveform = decode_original(corpus, source_row, sound_format)
        return resample_audio(waveform, round(sound_format.rate * speed), sound_format)

    name, first = "+".join(corpus.name for corpus in corpora), corpora[0]
    are_digests_valid = all(isinstance(corpus.decode, Decoder) for corpus in corpora)
    decoder = Decoder.of(items, decode) if are_digests_valid else decode
    return Corpus(
        name, "audio", items, decoder, first.category_word, first.report_word, fingerprints=fingerprints
    )
