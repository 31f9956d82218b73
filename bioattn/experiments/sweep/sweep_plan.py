"""The immutable description of a sweep. `plan_builder.build_plan` derives it from the options."""

from dataclasses import dataclass

from bioattn._core.cache_keys import build_cache_key
from bioattn.attention.mechanisms.mechanism import Mechanism
from bioattn.corpora import Corpus
from bioattn.corpora.stimulus_table import StimulusTable
from bioattn.experiments.config import SweepOptions
from bioattn.experiments.sweep.backbone_providers import FrozenBackboneProvider
from bioattn.experiments.sweep.beta_grids import BetaGrids, CellKey
from bioattn.experiments.sweep.trial_list import Batch, TrialList
from bioattn.models.backbone import Backbone
from bioattn.models.sites import Site
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.renderer import StimulusRenderer

MAX_SCORES = 250_000_000
"""One gigabyte of float32 scores: 80 times Lindsay and Miller's whole design."""


@dataclass(frozen=True, eq=False, repr=False)
class SweepPlan:
    """The data, network, mechanisms, trials and β grids of a sweep."""

    options: SweepOptions
    seeds: tuple[int, ...]
    corpus: Corpus
    stimulus_table: StimulusTable | None
    renderer: StimulusRenderer
    backbone_provider: FrozenBackboneProvider
    backbone: Backbone
    """The first seed's network, before any training."""
    mechanisms: list[Mechanism]
    references: dict[str, str]
    """For each control of the cue, the name of the mechanism at whose β it is scored."""
    layers: dict[str, list[Site]]
    cells: dict[CellKey, tuple[int, int]]
    """The index along (attention, layer) of each cell that is scored, ordered by layer."""
    grids: BetaGrids
    paradigms: list[Paradigm]
    cues: list[str]
    trial_count: int
    """Test trials per cue and condition; for a stimulus table, the maximum per cue."""
    total_trial_count: int
    """Test trials of the largest task, over all cues and conditions."""
    fit_trials: int
    refit: bool  # whether to also score a readout that is refitted on clutter
    trial_lists: list[TrialList]
    batches: list[Batch]
    notes: tuple[str, ...]
    """Notes on skipped cells, and on grids that could not be extended."""
    user_code_hashes: tuple[str, ...] = ()
    """Hashes of the mechanisms' code, of sample trials with their answers, and of the model's state."""
    data_digest: str = ""
    portable_key: str = ""
    """Equal for runs that differ at most in tasks, display, mechanisms, layers, β and `refit`."""

    @property
    def sites(self) -> list[Site]:
        """The attended sites, in the network's order."""
        return [site for site in self.backbone.sites if any(site in sites for sites in self.layers.values())]

    def get_backbone(self, seed: int) -> Backbone:
        """Return the network that `seed` starts from, building it unless `seed` is the first."""
        return self.backbone if seed == self.seeds[0] else self.backbone_provider.build_backbone(seed)

    def compute_code_key(self) -> str:
        """Return a key of the code that computes the scores: bioattn's, its libraries' and the user's."""
        return build_cache_key("sweep", user_code_hashes=self.user_code_hashes)
