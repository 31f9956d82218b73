"""Supply a sweep's networks: a frozen one per seed, or one trained jointly with each set of gains."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from bioattn._core.components import is_built_in
from bioattn._core.devices import find_device
from bioattn._core.errors import InputError, format_option
from bioattn.analysis.schema import Training
from bioattn.attention.joint_training import mixtures, speaker_split
from bioattn.attention.joint_training.trainer import JointTrainer, get_default_steps, get_trainable_learner
from bioattn.attention.mechanisms.learned import Learner, hash_learner
from bioattn.attention.mechanisms.mechanism import Mechanism
from bioattn.corpora import Corpus
from bioattn.corpora.speaker_pooling import pool_speakers
from bioattn.corpora.stimulus_table import StimulusTable
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.sweep.beta_grids import CellKey
from bioattn.models.audio_cnn import count_training_examples, train_audio_cnn
from bioattn.models.backbone import Backbone
from bioattn.models.leakage import check_speaker_leakage, check_training_leakage
from bioattn.models.loading import build_backbone, needs_training
from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm

BackboneSelector = Callable[[Mechanism | None, Sequence[Site]], Backbone]
"""Returns the network for a mechanism at some sites or, for None, the baseline network."""

PASSES_PER_TRAINING_EXAMPLE = 7  # the cost in forward passes
PASSES_PER_JOINT_EXAMPLE = 13


class FrozenBackboneProvider:
    """Provides one network per seed, shared by every mechanism."""

    training = Training.FROZEN

    def __init__(self, options: SweepOptions, corpus: Corpus) -> None:
        self.options, self.test_corpus = options, corpus
        self.training_corpus = corpus  # networks are trained on its fit split
        self.notes: list[str] = []
        self.baseline: Backbone | None = None
        """The network that gives the scores at β = 0, if it is not the attended one."""
        self.cells_with_own_baseline: set[CellKey] = set()
        """The cells that take their scores at β = 0 from the attended network despite `baseline`."""

    def build_backbone(self, seed: int) -> Backbone:
        """Build the network that `seed` starts from, without training it."""
        options, corpus, sites = self.options, self.training_corpus, self.options.sites or None
        backbone = build_backbone(
            options.model, corpus, sites=sites, window=options.window, untrained=options.untrained, seed=seed
        )
        check_training_leakage(backbone.model, backbone.name, self.test_corpus)
        return backbone

    def select_baseline(
        self, backbone: Backbone, mechanisms: Sequence[Mechanism], layers: Mapping[str, Sequence[Site]]
    ) -> None:
        """Set `baseline` to the no-cue network if `backbone` was trained with gains of `mechanisms`."""
        # A network from `train_together` never ran without its gains, so its own β = 0 is no fair baseline.
        trained = backbone.trained
        if self.options.train_together or not (trained and trained.gains and trained.baseline):
            return
        other_cells = {
            CellKey(mechanism.name, layer)
            for mechanism, (layer, sites) in product(mechanisms, layers.items())
            if not any(
                isinstance(source, Learner) and trained.gains.matches(source, sites)
                for source in mechanism.sources
            )
        }
        if len(other_cells) < len(mechanisms) * len(layers):
            self.baseline, self.cells_with_own_baseline = trained.baseline, other_cells
            self.training = self.training if other_cells else Training.JOINT
            self.notes.append("The baseline of the jointly trained gains is a network trained with no cue.")

    def get_training_key(self, backbone: Backbone) -> list[object]:
        """Return the values that determine training besides `backbone` and the seed: none if frozen."""
        return []

    def validate(
        self, mechanisms: Sequence[Mechanism], paradigms: Sequence[Paradigm], table: StimulusTable | None
    ) -> None:
        """Accept any mechanisms, tasks and stimulus `table`. A subclass may raise an InputError."""

    def train_backbones(self, backbone: Backbone, seed: int, device: str | None) -> BackboneSelector:
        """Train `backbone` if needed; return a function from (mechanism, sites) to the network to use."""
        if needs_training(self.options.model, self.options.untrained):
            train_audio_cnn(backbone, self.training_corpus, seed, find_device(device))
        return lambda mechanism, sites: backbone if mechanism else self.baseline or backbone

    def estimate_training_passes(self, gain_set_count: int) -> float:
        """Estimate one seed's training in forward passes. Only joint training uses `gain_set_count`."""
        if not needs_training(self.options.model, self.options.untrained):
            return 0
        return PASSES_PER_TRAINING_EXAMPLE * count_training_examples(self.training_corpus)


class JointBackboneProvider(FrozenBackboneProvider):
    """Trains a network jointly with each mechanism at each layer. The mechanism's controls share it."""

    training = Training.JOINT

    def __init__(self, options: SweepOptions, corpus: Corpus, training_data: Sequence[Any]) -> None:
        """`training_data` are corpora of other speakers, or their names. If empty, `corpus` is trained on."""
        super().__init__(options, corpus)
        self.tests_new_speakers = bool(training_data)
        self.step_count = options.train_steps or get_default_steps(self.tests_new_speakers)
        self.notes = ["Network and gains were trained together. The baseline was trained with no cue."]
        if training_data:
            self.training = Training.JOINT_OTHER_SPEAKERS
            self.training_corpora = speaker_split.load_training_corpora(training_data, corpus)
            self.training_corpus = pool_speakers(self.training_corpora)
            self.notes.append(f"Trained only on {self.training_corpus.name}.")

    def build_backbone(self, seed: int) -> Backbone:
        """Build the initial network of `seed`; for new speakers, check leakage and adapt its front end."""
        backbone = super().build_backbone(seed)
        if not self.tests_new_speakers:
            return backbone
        check_speaker_leakage(backbone.model, backbone.name, self.test_corpus)
        corpora = [*self.training_corpora, self.test_corpus]
        return speaker_split.adapt_frontend_for_new_speakers(self.options.model, backbone, corpora)

    def get_training_key(self, backbone: Backbone) -> list[object]:
        """Return the step count, and a hash of the training corpus in the input format of `backbone`."""
        corpus = self.training_corpus
        return [self.step_count, corpus.digest(corpus.items, backbone.frontend.form)]

    def validate(
        self, mechanisms: Sequence[Mechanism], paradigms: Sequence[Paradigm], table: StimulusTable | None
    ) -> None:
        """Reject a stimulus `table` with training clips, an untrainable mechanism, or a user's task."""
        corpus = self.training_corpus
        if table and table.stimuli.recognise(corpus.remember(corpus.fit_items())).any():
            raise InputError(
                f"{table.stimuli.name} has clips of {corpus.name}, on which the network is trained"
            )
        for mechanism in mechanisms:
            get_trainable_learner(mechanism, self.tests_new_speakers)  # raises if it has none
        if names := [paradigm.name for paradigm in paradigms if not is_built_in(paradigm.task)]:
            option = format_option("train_together", True)
            raise InputError(f"{option} trains for detection and readout, and no other task; got {names[0]}")

    def train_backbones(self, backbone: Backbone, seed: int, device: str | None) -> BackboneSelector:
        """Return a function that trains `backbone` jointly with a mechanism at given sites, once each."""
        super().train_backbones(backbone, seed, device)
        new_speakers = self.tests_new_speakers
        trainer = JointTrainer(backbone, self.training_corpus, new_speakers, self.step_count, seed, device)
        backbones: dict[object, Backbone] = {}

        def get_or_train_backbone(mechanism: Mechanism | None, sites: Sequence[Site]) -> Backbone:
            learner = get_trainable_learner(mechanism, new_speakers) if mechanism else None
            code = learner and hash_learner(learner)
            key = code and (code.content_hash if code.unhashable else code.cache_key, *sites)
            if key not in backbones:
                backbones[key] = trainer.train(learner, sites)
            return backbones[key]

        return get_or_train_backbone

    def estimate_training_passes(self, gain_set_count: int) -> float:
        """Estimate one seed's training in forward passes, for `gain_set_count` (source, layer) pairs."""
        examples_per_step = mixtures.MIXTURES_PER_STEP + len(mixtures.TRIAL_MIXTURE_INDICES) * gain_set_count
        joint_passes = PASSES_PER_JOINT_EXAMPLE * self.step_count * examples_per_step
        return super().estimate_training_passes(gain_set_count) + joint_passes
