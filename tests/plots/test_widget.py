"""The notebook widget."""

import io
from unittest import mock

import pytest
import zoo
from PIL import Image

import bioattn
from bioattn.plots.widget import ResponseFigure


def test_explore_controls_each_change_image(pictures):
    observer = bioattn.Observer(zoo.chain(), bioattn.load_corpus(pictures), precision="float32")
    controls, image, _ = bioattn.explore(observer).children
    images = {bytes(image.value)}
    for control, value in zip(controls.children, (3, "e", "together", 1.5), strict=True):
        control.value = value
        images.add(bytes(image.value))
    assert len(images) == 5
    assert Image.open(io.BytesIO(image.value)).width == 1100


def test_explore_follows_stimulus_and_reports_interrupt(pictures, monkeypatch):
    observer = bioattn.Observer(zoo.chain(), bioattn.load_corpus(pictures), precision="float32")
    controls, _, footer = bioattn.explore(observer).children
    (stimulus, cue, _, beta), (status,) = controls.children, footer.children[1].children
    captions = []
    monkeypatch.setattr(ResponseFigure, "render_png", lambda *args: captions.append(args[-2]) or b"")
    for label, index in stimulus.options[1:]:
        stimulus.value = index
        assert cue.value in label.split(" + ")
    assert len(captions) == len(stimulus.options) - 1
    cue.value = min(set("abcde") - set(label.split(" + ")))
    assert ["absent" in caption for caption in captions[-2:]] == [False, True]

    monkeypatch.setattr(ResponseFigure, "render_png", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        beta.value = 1.5
    assert status.value.startswith("Stopped")
