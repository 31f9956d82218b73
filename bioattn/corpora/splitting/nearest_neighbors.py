"""Find pairs of vectors with high cosine similarity by locality-sensitive hashing."""

import numpy as np

ORDERING_COUNT = 40
NEIGHBOR_COUNT = 4  # In each ordering, a vector is compared with this many of those that follow it.
KEY_BITS = 32
SKETCH_BITS = 256
DEFAULT_MAX_ANGLE = 0.35
"""A cosine of 0.45. The angle over π is estimated by the fraction of bits in which two sketches differ."""
_BATCH_SIZE = 4096


def find_candidate_pairs(vectors: np.ndarray, max_angle: float = DEFAULT_MAX_ANGLE) -> np.ndarray:
    """Return (pair, 2) row indices, the lower first, of the rows of `vectors` that are likely to be similar.

    A vector's key has one bit per random hyperplane (Charikar, 2002). Similar vectors share a key prefix, so
    they are likely to be neighbours in at least one of several sorted orderings. `max_angle` is the largest
    estimated angle of a pair, as a fraction of π.
    """
    (count, dimension), rng = vectors.shape, np.random.default_rng(0)
    planes = rng.standard_normal((dimension, ORDERING_COUNT * KEY_BITS), dtype=np.float32)
    batches = np.array_split(vectors, 1 + count // _BATCH_SIZE)
    bits = np.concatenate([np.packbits(batch.astype(np.float32) @ planes > 0, axis=1) for batch in batches])
    sketches = np.ascontiguousarray(bits[:, : SKETCH_BITS // 8]).view(np.uint64)

    pair_codes = []
    for keys in bits.view(">u4").T:
        order = np.argsort(keys.astype(np.uint32), kind="stable")
        sorted_sketches = sketches[order]
        for offset in range(1, NEIGHBOR_COUNT + 1):
            distances = np.bitwise_count(sorted_sketches[:-offset] ^ sorted_sketches[offset:]).sum(axis=1)
            matches = np.flatnonzero(distances <= max_angle * SKETCH_BITS)
            first, second = order[matches], order[matches + offset]
            pair_codes.append(np.minimum(first, second) * count + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), max(count, 1)), axis=1)
