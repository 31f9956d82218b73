"""Draw Grad-CAM maps of the cued speaker's digit in built-in mixtures, without and with some mechanisms.

    python figures/grad_cam.py

It trains the audio CNN unless that is cached.
"""

from pathlib import Path

import bioattn

MECHANISMS = ["tuning", "gam", "coord", "learned-freq"]
LAYER = 5


def main() -> None:
    corpus = bioattn.load_corpus("voices")
    backbone, cue = bioattn.load_backbone("audio-cnn", corpus), corpus.categories[0]
    observer = bioattn.Observer(backbone, corpus, task="readout", fit_trials=512)
    sounds = bioattn.sample_trials(backbone, corpus, 5, cue=cue)
    # The network's outputs are the speakers, and then the digits.
    digits = len(corpus.categories) + sounds["report"].values.astype(int)
    maps = {"no attention": bioattn.grad_cam(backbone, sounds, digits, LAYER)}
    for name in MECHANISMS:
        with bioattn.attend(backbone, observer.using(name), cue, LAYER, beta=1):
            maps[name] = bioattn.grad_cam(backbone, sounds, digits, LAYER)
    figure = bioattn.plots.grad_cam_maps(backbone, sounds, maps)
    figure.suptitle(f"Grad-CAM of {cue}'s digit at layer {LAYER}, in built-in voices", fontsize=11)
    figure.savefig(Path(__file__).with_name("grad-cam.png"), dpi=80)


if __name__ == "__main__":
    main()
