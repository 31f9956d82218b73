"""Test that near copies are detected, and that merely similar items are not."""

import io

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from bioattn.corpora import load_corpus
from bioattn.corpora.splitting import audio_duplicates, image_duplicates
from bioattn.corpora.splitting.nearest_neighbors import NEIGHBOR_COUNT, ORDERING_COUNT, find_candidate_pairs

RATE = 16_000


def make_scene(seed):
    """Return random detail at two scales, over a colour gradient that all scenes share."""
    rng, layout = np.random.default_rng(seed), np.linspace((60, 90, 160), (150, 130, 60), 96)[:, None]
    layers = (Image.fromarray(rng.integers(0, 60, (n, n, 3), np.uint8)).resize((96, 96)) for n in (8, 32))
    return Image.fromarray((layout + sum(np.asarray(layer, float) - 30 for layer in layers)).astype(np.uint8))


def reencode_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file)


def make_utterance(seed, seconds=0.6):
    """Return seeded noise with a pitch, spectrum and rhythm that all utterances share."""
    time = np.arange(int(seconds * RATE)) / RATE
    noise = np.convolve(np.random.default_rng(seed).normal(0, 0.02, len(time)), np.hanning(7), "same")
    return ((noise + 0.05 * np.sin(2 * np.pi * 140 * time)) * np.sin(10 * time) ** 2).astype(np.float32)


def reencode_vorbis(waveform):
    soundfile.write(file := io.BytesIO(), waveform, RATE, format="OGG")
    file.seek(0)
    return soundfile.read(file, dtype="float32")


@pytest.mark.parametrize(
    "transform",
    [
        reencode_jpeg,
        lambda image: image.resize((50, 70)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.15),
        lambda image: image.convert("L").convert("RGB"),
        ImageOps.mirror,
        ImageOps.flip,
        lambda image: image.rotate(180),
        lambda image: reencode_jpeg(ImageOps.mirror(image)),
    ],
)
def test_find_duplicates_matches_transformed_image(transform):
    images = [*map(make_scene, range(12)), transform(make_scene(5))]
    assert image_duplicates.find_duplicates(list(map(image_duplicates.compute_fingerprint, images))) == [
        (5, 12)
    ]


def test_find_duplicates_ignores_gratings_blanks_and_edited_images():
    phase_ramp = np.add.outer(np.arange(64), 2 * np.arange(64)) / 5
    gratings = [np.uint8(128 + 100 * np.sin(phase_ramp + phase)) for phase in np.linspace(0, 0.3, 5)]
    blanks = [np.full((64, 64), level, np.uint8) for level in (0, 1, 200, 201)]
    grey = np.asarray(make_scene(0).convert("L"))
    tinted = [np.uint8(grey[..., None] * np.array(tint)) for tint in ((1, 0.5, 0.5), (0.5, 0.7, 1))]
    marked = np.array(make_scene(1))
    marked[:8, :8] = 255
    images = [Image.fromarray(variant).convert("RGB") for variant in (*gratings, *blanks, *tinted, marked)]
    assert (
        image_duplicates.find_duplicates(
            list(map(image_duplicates.compute_fingerprint, [*images, make_scene(1)]))
        )
        == []
    )


def make_disc(x=112, radius=45, colour="white"):
    image = Image.new("RGB", (224, 224), "grey")
    ImageDraw.Draw(image).circle((x, 112), radius, colour)
    return image


def make_grating(degrees, cycles):
    rows, columns = np.mgrid[-0.5:0.5:64j, -0.5:0.5:64j]
    phase = 2 * np.pi * cycles * (columns * np.cos(np.radians(degrees)) + rows * np.sin(np.radians(degrees)))
    return Image.fromarray(np.uint8(128 + 100 * np.cos(phase))).convert("RGB")


def make_landolt_c():
    image = Image.new("RGB", (224, 224), "grey")
    ImageDraw.Draw(image).arc((34, 34, 190, 190), 20, 340, "white", 28)
    return image


@pytest.mark.parametrize(
    "image", [make_grating(30, 1), make_grating(45, 5), make_disc(x=60), make_landolt_c()]
)
def test_find_duplicates_ignores_mirrored_simple_stimuli(image):
    fingerprints = [
        image_duplicates.compute_fingerprint(variant) for variant in (image, ImageOps.mirror(image))
    ]
    assert image_duplicates.find_duplicates(fingerprints) == []


def test_find_duplicates_matches_mirrored_cutout():
    image = Image.new("RGB", (224, 224), "white")
    image.paste(make_scene(0).resize((80, 80)), (60, 70))
    fingerprints = [
        image_duplicates.compute_fingerprint(variant) for variant in (image, ImageOps.mirror(image))
    ]
    assert image_duplicates.find_duplicates(fingerprints) == [(0, 1)]


def test_find_duplicates_ignores_noise_samples_on_symmetric_pattern():
    pattern = np.asarray(make_scene(0).resize((80, 160)))
    noise = np.random.default_rng(0).normal(0, 20, (4, 160, 160, 3))
    images = np.uint8((np.hstack([pattern, pattern[:, ::-1]]) + noise).clip(0, 255))
    assert (
        image_duplicates.find_duplicates(
            [image_duplicates.compute_fingerprint(Image.fromarray(x)) for x in images]
        )
        == []
    )


def make_noisy_image(seed):
    pattern = np.asarray(make_scene(0).resize((160, 160)))
    return Image.fromarray(
        np.uint8((pattern + np.random.default_rng(seed).normal(0, 10, pattern.shape)).clip(0))
    )


@pytest.mark.parametrize(
    "family",
    [
        [make_disc(x) for x in range(112, 116)],
        [make_disc(radius=radius) for radius in range(45, 49)],
        [make_disc(radius=22, colour=colour) for colour in ("red", "green", "blue")],
        [make_noisy_image(seed) for seed in range(4)],
    ],
)
def test_find_duplicates_separates_stimuli_of_one_family(family):
    fingerprints = list(map(image_duplicates.compute_fingerprint, [*family, reencode_jpeg(family[0])]))
    assert (0, len(family)) in image_duplicates.find_duplicates(fingerprints)
    assert image_duplicates.find_duplicates(fingerprints[:-1]) == []


@pytest.mark.parametrize(
    "transform",
    [
        reencode_vorbis,
        lambda waveform: (soxr.resample(waveform, RATE, 11_025), 11_025),
        lambda waveform: (-waveform / 8, RATE),
        lambda waveform: (np.pad(waveform, (1234, 500)), RATE),
        lambda waveform: (waveform[777:-400], RATE),
    ],
)
def test_find_duplicates_matches_transformed_clip(transform):
    clips = [*((make_utterance(seed), RATE) for seed in range(12)), transform(make_utterance(5))]
    assert audio_duplicates.find_duplicates(
        [audio_duplicates.compute_fingerprint(*clip) for clip in clips]
    ) == [(5, 12)]


def test_find_duplicates_matches_overlapping_cuts():
    recording = make_utterance(0, seconds=8)
    cuts = [recording[start : start + 3 * RATE] for start in (0, 27_001, 5 * RATE)]
    assert audio_duplicates.find_duplicates(
        [audio_duplicates.compute_fingerprint(cut, RATE) for cut in cuts]
    ) == [(0, 1)]


def make_tone(hertz, phase=0.0):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(RATE // 4) / RATE + phase)).astype(np.float32)


@pytest.mark.parametrize(
    "waveform",
    [make_tone(440), make_tone(6000), make_tone(300) + make_tone(750), make_utterance(0)[2000:2600]],
)
def test_find_duplicates_matches_attenuated_stationary_sound(waveform):
    takes = [make_tone(500) + np.random.default_rng(seed).normal(0, 1e-3, RATE // 4) for seed in range(3)]
    others = [
        make_tone(440, phase=0.02),
        make_tone(441),
        make_tone(6000) + make_tone(7000),
        make_tone(300),
        *takes,
    ]
    clips = [waveform, *others, np.rint(-waveform * 2**13) / 2**15]
    fingerprints = [audio_duplicates.compute_fingerprint(clip.astype(np.float32), RATE) for clip in clips]
    assert audio_duplicates.find_duplicates(fingerprints) == [(0, len(clips) - 1)]


def test_find_duplicates_ignores_tones_clicks_and_silence():
    time = np.arange(3000) / RATE
    tones = [np.pad(np.sin(2 * np.pi * (440 + step / 2) * time), 2000) for step in range(8)]
    clips = [*tones, np.eye(1, 4000, 900)[0], np.eye(1, 4000, 2000)[0], np.zeros(4000), np.zeros(160)]
    fingerprints = [audio_duplicates.compute_fingerprint(clip.astype(np.float32), RATE) for clip in clips]
    assert audio_duplicates.find_duplicates(fingerprints) == []


def test_find_candidate_pairs_scales_linearly_for_equal_vectors():
    pairs = find_candidate_pairs(np.ones((1000, 8)))
    assert set(pairs.flat) == set(range(1000))
    assert len(pairs) <= 1000 * NEIGHBOR_COUNT * ORDERING_COUNT


def test_load_corpus_ties_near_copies_and_drops_leaks(tmp_path):
    rows = ["path,category,split"]
    for number in range(16):
        for name, image in (
            (f"a/{number}.png", make_scene(number)),
            (f"b/{number}x.jpg", make_scene(number).reduce(2)),
        ):
            (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
            rows.append(f"photos/{name},{name[0]},{'test' if number > 9 or name == 'b/0x.jpg' else 'fit'}")
    corpus = load_corpus(tmp_path / "photos")
    assert corpus.items.groupby(corpus.items["id"].str.extract(r"(\d+)")[0])["half"].nunique().max() == 1
    assert "near copies" in corpus.notes[0]

    (tmp_path / "list.csv").write_text("\n".join(rows))
    assert load_corpus(tmp_path / "list.csv").left_out == {
        "photos/b/0x.jpg": "a near copy of the fit item photos/a/0.png"
    }


def test_load_corpus_does_not_tie_real_takes_of_one_word(real_data):
    assert "tie" not in load_corpus(real_data / "fsdd", only=["nicolas", "george"]).items
