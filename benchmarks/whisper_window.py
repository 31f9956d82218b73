"""Compare Whisper's encoder on a short window with the 30-second window that it was trained on.

    python benchmarks/whisper_window.py CORPUS [--model openai/whisper-tiny] [--items 50]

The reference is transformers' own processor and encoder, which pad each stimulus with silence. Activity is
compared over the frames that contain the clip. Readouts of the word are fitted on fit items and scored on
test items.
"""

import argparse
import time
from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperModel

import bioattn
from bioattn.paradigms.readouts import Readout, fit_logistic_readout
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.trials import build_clean_trials


def compute_correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--items", type=int, default=50, help="per speaker, from each split")
    options = parser.parse_args()
    corpus = bioattn.load_corpus(options.corpus)
    backbone = bioattn.load_backbone(f"hf/{options.model}", corpus)
    processor = WhisperFeatureExtractor.from_pretrained(options.model)
    full_encoder = WhisperModel.from_pretrained(options.model).encoder.float()

    test = corpus.items[corpus.items["split"] == "test"]
    test = test.sample(frac=1, random_state=0).groupby("category").head(options.items)
    items = pd.concat([corpus.fit_items(options.items), test])
    sounds = build_clean_trials(StimulusRenderer(corpus, backbone.frontend), items, seed=0).render()
    frames = backbone.sites[-1].grid[0]
    activations: dict[str, list[Tensor]] = {"short": [], "padded": []}
    pooled: dict[str, list[Tensor]] = defaultdict(list)
    seconds = np.zeros(2)
    for sound in sounds:
        times = [time.process_time()]
        short = backbone.model(backbone.preprocess([sound]), output_hidden_states=True).hidden_states
        times.append(time.process_time())
        inputs = processor(sound, sampling_rate=processor.sampling_rate, return_tensors="pt").input_features
        padded = full_encoder(inputs, output_hidden_states=True).hidden_states
        seconds += np.diff([*times, time.process_time()])
        first, last = np.flatnonzero(sound)[[0, -1]] * frames // len(sound)
        for name, states in (("short", short), ("padded", padded)):
            activations[name].append(torch.cat([state[:, first : last + 1] for state in states]))
        pooled["short"].append(short[-1].mean(1))
        pooled["padded, mean of the window"].append(padded[-1][:, :frames].mean(1))
        pooled["padded, mean of all"].append(padded[-1].mean(1))

    # The last hidden state is after the encoder's final norm.
    names = ["stem", *(f"block{depth}" for depth in range(1, len(short) - 1)), "output"]
    for name, *pair in zip(names, *(torch.cat(clips, dim=1) for clips in activations.values()), strict=True):
        centered = compute_correlation(*(activity - activity.mean(0) for activity in pair))
        print(f"{name}: r = {compute_correlation(*pair):.3f}; with each channel centered, {centered:.3f}")
    words, choices = pd.factorize(items["report"])
    is_fit = (items["split"] == "fit").to_numpy()
    for name, means in pooled.items():
        features = torch.cat(means).numpy()
        readout = Readout("features", **fit_logistic_readout(features[is_fit], words[is_fit], len(choices)))
        accuracy = readout.compute_balanced_accuracy({"features": features[~is_fit]}, words[~is_fit])
        print(f"{name}: {accuracy:.1%} of {len(test)} test items")
    print("CPU milliseconds per clip, short and padded:", (1000 * seconds / len(sounds)).round())


if __name__ == "__main__":
    main()
