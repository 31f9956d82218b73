"""Train a network on mixtures together with its gains, or with no cue as their baseline."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bioattn._core.cache import Arrays
from bioattn._core.cache_keys import build_cache_key, build_portable_key
from bioattn._core.devices import find_device, get_memory_format
from bioattn._core.errors import InputError, format_option
from bioattn._core.precision import enforce_strict_arithmetic, select_fastest_dtype
from bioattn._core.validation import validate_integer
from bioattn._core.weight_store import load_or_train_weights
from bioattn.attention.joint_training.mixtures import MIXTURES_PER_STEP, TRIAL_MIXTURE_INDICES, MixtureSampler
from bioattn.attention.joint_training.model import JointModel
from bioattn.attention.joint_training.speaker_split import adapt_frontend_for_new_speakers
from bioattn.attention.mechanisms.learned import Gains, Learner, hash_learner
from bioattn.attention.mechanisms.mechanism import Mechanism, resolve_mechanism
from bioattn.attention.mechanisms.name_parser import DEFAULT_RULE
from bioattn.attention.observer import Layer, Observer
from bioattn.corpora import Corpus, load_corpus
from bioattn.corpora.speaker_pooling import pool_speakers
from bioattn.models.audio_cnn import AudioCNN, train_audio_cnn
from bioattn.models.backbone import Backbone
from bioattn.models.code_hash import CodeHash
from bioattn.models.engine.batch_scoring import build_edits
from bioattn.models.engine.eager_executor import EagerExecutor
from bioattn.models.leakage import record_training_items
from bioattn.models.loading import Model, build_backbone, needs_training
from bioattn.models.model_hash import ModelHash
from bioattn.models.sites import Site
from bioattn.models.training.checkpoints import Checkpoint, run_cached_training
from bioattn.models.training.loop import get_state_arrays, load_state_arrays, minimize_loss, use_seed
from bioattn.models.training.schedules import OneCycleSchedule
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.renderer import StimulusRenderer

DEFAULT_STEPS = 1000
NEW_SPEAKER_STEPS = 8000
LEARNING_RATE = 3e-4
NEW_SPEAKER_LEARNING_RATE = 3e-3
"""Only for the audio CNN, which has little pretraining to preserve."""
MIN_READOUT_LEARNING_RATE = 1e-3
GAIN_RATE_FACTOR = 0.5
"""Multiplies the learning rates that the gains have in a frozen network."""
WEIGHT_DECAY = 0.05


def train_together(
    backbone: Model,
    corpus: Corpus | str,
    attention: Any = "learned-freq",
    layer: Layer = "together",
    *,
    new_speakers: bool = False,
    steps: int | None = None,
    window: float | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Backbone:
    """Train a copy of a network on mixtures of fit clips, together with its gains and its readouts.

    Args:
        backbone: The network to start from, or a name that `load_backbone` takes. It is not modified.
        corpus: Recordings: a `Corpus`, or a name or path that `load_corpus` takes.
        attention: `learned` or `cue`, with any axes, or a `Learner`; `learned-freq` by default. None trains a
            baseline on the same mixtures with no cue.
        layer: Where the gains act: a depth, a name or a list. By default `together`, which is every site.
        new_speakers: Whether it will be tested on speakers outside the corpus, which needs `cue`. It then
            trains on every clip, including test clips, at several speeds. False by default.
        steps: The number of steps, of 12 mixtures each. By default 1,000, or 8,000 for new speakers.
        window: As for `load_backbone`.
        seed: The seed for the mixtures and the initial parameters; 0 by default.
        device: `cpu`, `cuda`, `cuda:1` or `mps`; by default the best available.

    Returns:
        A backbone that carries its gains and readouts, for `listen`. An `Observer` or a sweep uses them for
        this attention at this layer, and fits any other mechanism as in a frozen network. The backbone also
        carries a copy that was trained with no cue, which a sweep uses as the baseline of the gains.
    """
    corpus = load_corpus(corpus)
    if corpus.modality != "audio":
        raise InputError(f"{format_option('train_together', True)} is for audio")
    steps = validate_integer("steps", get_default_steps(new_speakers) if steps is None else steps, 10)
    learner = None if attention is None else get_trainable_learner(resolve_mechanism(attention), new_speakers)
    training_corpus = pool_speakers([corpus]) if new_speakers else corpus
    initial = build_backbone(backbone, training_corpus, window=window, seed=validate_integer("seed", seed, 0))
    if new_speakers:
        initial = adapt_frontend_for_new_speakers(backbone, initial, [corpus])
    sites = initial.site_set(layer)
    if needs_training(backbone, untrained=False):
        train_audio_cnn(initial, training_corpus, seed, find_device(device))
    trainer = JointTrainer(initial, training_corpus, new_speakers, steps, seed, device)
    result = trainer.train(learner, sites)
    if learner and result.trained:
        result.trained.baseline = trainer.train(None, [])
    return result


def get_trainable_learner(mechanism: Mechanism, new_speakers: bool) -> Learner:
    """Return the mechanism's only source; raise unless joint training (for `new_speakers`) supports it."""
    (learner, *other_sources), name = mechanism.sources, mechanism.name
    if other_sources or not isinstance(learner, Learner) or mechanism.rule.name != DEFAULT_RULE:
        raise InputError(f"{format_option('train_together', True)} takes learned or cue gains, not {name}")
    if new_speakers and learner.per_cue:
        raise InputError(f"training for new speakers takes cue gains, which have per_cue=False; got {name}")
    return learner


def get_default_steps(new_speakers: bool) -> int:
    """Return the default number of joint training steps, which is higher for unseen test speakers."""
    return NEW_SPEAKER_STEPS if new_speakers else DEFAULT_STEPS


class JointTrainer:
    """Trains copies of the `initial` backbone on one corpus. They share what is measured in that backbone."""

    def __init__(
        self, initial: Backbone, corpus: Corpus, new_speakers: bool, steps: int, seed: int, device: str | None
    ) -> None:
        """Store the settings. `new_speakers` is whether the test speakers are outside `corpus`."""
        self.initial, self.corpus, self.new_speakers = initial, corpus, new_speakers
        self.steps, self.seed, self.device = steps, seed, find_device(device)
        self.paradigm = Paradigm(StimulusRenderer(corpus, initial.frontend))

    @cached_property
    def observer(self) -> Observer:
        """An observer of the initial backbone. It uses float32, as a pickled copy of the gains does."""
        options: dict[str, Any] = {"seed": self.seed, "device": str(self.device), "precision": "float32"}
        return Observer(self.initial, self.corpus, task=self.paradigm, **options)

    def train(self, learner: Learner | None, sites: Sequence[Site]) -> Backbone:
        """Return a copy of `initial`, trained with the gains of `learner` at `sites`; with None, uncued."""
        initial, corpus, seed, device = self.initial, self.corpus, self.seed, self.device
        sampler = MixtureSampler(self.paradigm.renderer, bool(learner and learner.needs_cue_clips))
        sample = sampler.sample_trials(seed, 0)[:4]
        gains, gains_key, gains_code = None, None, CodeHash()
        if learner:
            learner.check(initial, sites, self.paradigm, sample)
            gains = Gains(learner, self.observer, sites, corpus.categories)
            gains_key = gains.compute_portable_key(sample, self.observer.network)
            gains_code = hash_learner(learner)
        with use_seed(seed):
            model = JointModel(initial, gains, corpus, self.new_speakers)
        backbone = initial.changed(model=model.model)

        weights_hash, backbone_key = initial.digests()
        model_hash = ModelHash(initial, sample.render())
        portable_key = build_portable_key(
            initial_model=[backbone_key, gains_key],
            fit_split=corpus.digest(corpus.fit_items(), initial.frontend.form),
            settings=[self.steps, model.speakers, model.words, seed],
        )
        code = [weights_hash, model_hash.cache_key, gains_code.cache_key]
        arithmetic = [device.type, str(select_fastest_dtype(device))]
        cache_key = build_cache_key("joint", training=portable_key, code=code, arithmetic=arithmetic)
        optimize = partial(self._optimize_weights, model, backbone, sampler)
        train = partial(run_cached_training, "networks", cache_key, optimize)
        arrays = load_or_train_weights(portable_key, train, model_hash.calls_hash, gains_code.portable_key)

        model.seconds = arrays.pop("seconds").item()
        load_state_arrays(model.to("cpu"), arrays)
        record_training_items(model.model, corpus, corpus.fit_items())
        backbone.trained = model
        return backbone

    def _optimize_weights(
        self, model: JointModel, backbone: Backbone, sampler: MixtureSampler, checkpoint: Checkpoint
    ) -> Arrays:
        """Train `model`, whose network `backbone` wraps; return its state by name, and `seconds` spent."""
        device, gains = self.device, model.gains
        # In training mode, batch normalization compensates for the overall size of the gains.
        model.to(device, torch.float32).requires_grad_().train()
        for weight in (parameter for parameter in model.model.parameters() if parameter.ndim == 4):
            weight.data = weight.data.to(memory_format=get_memory_format(device))
        network = EagerExecutor(backbone, device, select_fastest_dtype(device))

        def compute_loss(step: int) -> Tensor:
            trials = sampler.sample_trials(self.seed, step)
            inputs = backbone.frontend(torch.from_numpy(trials[:MIXTURES_PER_STEP].render()).to(device))
            edits = build_edits(gains(trials, network), 1.0) if gains else {}
            with network.use_precision():
                if gains:
                    features = backbone.outputs(inputs[TRIAL_MIXTURE_INDICES], edits)["features"]
                else:  # with no cue, all trials of a mixture have the same features
                    features = backbone.outputs(inputs, {})["features"][TRIAL_MIXTURE_INDICES]
            return model.compute_loss(features, trials)

        is_audio_cnn = isinstance(model.model, AudioCNN)
        rate = NEW_SPEAKER_LEARNING_RATE if self.new_speakers and is_audio_cnn else LEARNING_RATE
        rates = dict.fromkeys(model.model.parameters(), rate)
        rates |= dict.fromkeys(model.readouts.parameters(), max(rate, MIN_READOUT_LEARNING_RATE))
        if gains:
            rates |= zip(gains.parameters(), GAIN_RATE_FACTOR * np.array(gains.rates), strict=True)
        with enforce_strict_arithmetic(), use_seed(self.seed, device):
            history = minimize_loss(
                compute_loss,
                rates,
                OneCycleSchedule(self.steps),
                list(rates.values()),
                checkpoint=checkpoint,
                buffers=model.buffers,
                weight_decay=WEIGHT_DECAY,
                max_grad_norm=1.0,
                label=f"Training on mixtures with {'gains' if gains else 'no cue'}",
            )
        return get_state_arrays(model) | {"seconds": np.array(history.seconds)}
