"""Resolve a sweep's options into a `SweepPlan`, and reject invalid input before any long computation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from bioattn._core.cache_keys import build_portable_key, hash_values
from bioattn._core.errors import InputError
from bioattn._core.presets import LARGE_MODEL_MACS, Preset
from bioattn.attention.joint_training.speaker_split import hold_out
from bioattn.attention.mechanisms.mechanism import Mechanism, check_mechanism, resolve_mechanism
from bioattn.attention.mechanisms.plugin_validation import validate_user_components
from bioattn.attention.mechanisms.rules import get_rule_point
from bioattn.attention.mechanisms.source import can_reach_features, check_patch_reach
from bioattn.corpora import Corpus
from bioattn.corpora.stimulus_table import StimulusTable, load_stimulus_table
from bioattn.experiments.config.sweep import MAX_TRIALS, SweepOptions
from bioattn.experiments.sweep.backbone_providers import FrozenBackboneProvider, JointBackboneProvider
from bioattn.experiments.sweep.beta_grids import CellKey, build_beta_grids, resolve_references
from bioattn.experiments.sweep.sweep_plan import MAX_SCORES, SweepPlan
from bioattn.experiments.sweep.trial_list import build_table_trial_list, draw_trial_list, split_into_batches
from bioattn.models.backbone import Backbone
from bioattn.models.code_hash import hash_code
from bioattn.models.leakage import check_training_leakage
from bioattn.models.sites import Site
from bioattn.paradigms.cue_sampler import drop_uncueable_categories
from bioattn.paradigms.paradigm import Paradigm, resolve_conditions
from bioattn.paradigms.prerendered import infer_table_task
from bioattn.paradigms.renderer import StimulusRenderer
from bioattn.paradigms.tasks import Position

MIN_TRIALS_PER_CUE = 8
"""To meet its budget, a preset cues fewer categories instead of giving each fewer trials than this."""


def build_plan(options: SweepOptions, corpus: Corpus | None = None, with_rivals: bool = True) -> SweepPlan:
    """Build and validate the plan of a sweep. It is deterministic, so each worker can build its own copy.

    `corpus` is the result of `options.load_corpus()`, if already loaded. `with_rivals` adds a learned gain
    and a refitted readout beside any module: like it, they are fitted on clutter and can act as classifiers.
    """
    seeds = options.seeds or (options.seed,)
    mechanisms = [resolve_mechanism(attention, options.registry) for attention in options.attention]
    needs_rivals = with_rivals and any(mechanism.is_module for mechanism in mechanisms)
    if needs_rivals:
        names = {mechanism.name for mechanism in mechanisms}
        rival_names = ["learned", "da:one-key"] if "da" in names else ["learned"]
        mechanisms += [resolve_mechanism(name) for name in rival_names if name not in names]
    mechanisms, references = resolve_references(mechanisms, options.betas)
    _check_unique_names("mechanisms", (mechanism.name for mechanism in mechanisms))

    provider = _build_backbone_provider(options, corpus or options.load_corpus(), mechanisms)
    corpus = provider.test_corpus
    table = load_stimulus_table(options.stimuli, corpus, seed=options.seed) if options.stimuli else None
    backbone = provider.build_backbone(seeds[0])
    renderer = StimulusRenderer(corpus, backbone.frontend, cue_clip_count=options.cue_clips)
    preset = renderer.defaults.presets[options.preset]
    cues, trial_count = _select_cues(options, corpus, table, preset, backbone)

    layers = _resolve_layers(options.layers, backbone)
    skipped = _find_unreachable_cells(mechanisms, layers, backbone, can_skip="all" in options.layers)
    skipped_counts = Counter(cell.layer for cell in skipped)
    layers = {layer: sites for layer, sites in layers.items() if skipped_counts[layer] < len(mechanisms)}
    cells = {  # layer by layer, so that the mechanisms fitted at a layer share the activity before it
        cell: (mechanism_index, layer_index)
        for layer_index, layer in enumerate(layers)
        for mechanism_index, mechanism in enumerate(mechanisms)
        if (cell := CellKey(mechanism.name, layer)) not in skipped
    }
    provider.select_baseline(backbone, mechanisms, layers)
    notes = [f"{name} skips {layer}, where features read only the class token." for name, layer in skipped]

    paradigms = _build_paradigms(options, renderer, table)
    grids = build_beta_grids(options.betas, preset, paradigms, mechanisms, layers)
    condition_count = max(len(paradigm.conditions.displays) for paradigm in paradigms)
    total_trial_count = len(cues) * trial_count * condition_count
    score_count = grids.count_scores_per_trial(paradigms) * len(seeds) * total_trial_count
    if score_count > MAX_SCORES or total_trial_count > MAX_TRIALS:
        raise InputError(
            f"this sweep would hold {score_count:,} scores of {total_trial_count:,} trials, past the limit "
            f"of {MAX_SCORES:,} scores or {MAX_TRIALS:,} trials; split it by layer, mechanism or category"
        )
    if table:
        check_training_leakage(backbone.model, backbone.name, table.stimuli)
        trial_lists = [build_table_trial_list(table, paradigms[0], cues, options.conditions)]
    else:
        trial_lists = [draw_trial_list(paradigm, cues, trial_count, options.seed) for paradigm in paradigms]
    provider.validate(mechanisms, paradigms, table)

    plan = SweepPlan(
        options=options,
        seeds=seeds,
        corpus=corpus,
        stimulus_table=table,
        renderer=renderer,
        backbone_provider=provider,
        backbone=backbone,
        mechanisms=mechanisms,
        references=references,
        layers=layers,
        cells=cells,
        grids=grids,
        paradigms=paradigms,
        cues=cues,
        trial_count=trial_count,
        total_trial_count=total_trial_count,
        fit_trials=options.fit_trials or preset.fit_trials,
        refit=needs_rivals or options.refit,
        trial_lists=trial_lists,
        batches=split_into_batches(trial_lists, cues, backbone.macs),
        notes=tuple(notes),
    )
    return _add_keys(plan, _validate_and_hash_components(plan))


def _build_backbone_provider(
    options: SweepOptions, corpus: Corpus, mechanisms: Sequence[Mechanism]
) -> FrozenBackboneProvider:
    """Separate the tested part of `corpus` from any training speakers, and build the provider for it."""
    training_data = list(options.train_data)
    if options.hold_out:
        training_corpus, corpus = hold_out(corpus, options.hold_out, seed=options.seed)
        training_data.append(training_corpus)
    if any(source.needs_cue_clips for mechanism in mechanisms for source in mechanism.sources):
        corpus = drop_uncueable_categories(corpus)
    if options.train_together:
        return JointBackboneProvider(options, corpus, training_data)
    return FrozenBackboneProvider(options, corpus)


def _select_cues(
    options: SweepOptions, corpus: Corpus, table: StimulusTable | None, preset: Preset, backbone: Backbone
) -> tuple[list[str], int]:
    """Return the cued categories and maximum trials per cue, from `table`, `options` or `preset`."""
    cues, trial_count = corpus.find_categories(options.categories), preset.trials
    if table:
        row_counts = table.trials["cue"].value_counts()
        if options.categories and (missing := set(cues) - set(row_counts.index)):
            raise InputError(f"no row of {table.name} has the cue {min(missing)}")
        return [cue for cue in cues if cue in row_counts], int(row_counts.max())
    if budget := preset.budget:
        if backbone.macs > LARGE_MODEL_MACS:
            budget = preset.large_model_budget or budget
        max_cue_count = budget * 10 // (MIN_TRIALS_PER_CUE * 9)  # a tenth of slack admits 20 categories
        if not options.categories and len(cues) > max_cue_count:
            cues = [cues[index] for index in np.linspace(0, len(cues) - 1, max_cue_count).round().astype(int)]
        trial_count = int(np.clip(budget // len(cues) // 4 * 4, MIN_TRIALS_PER_CUE, trial_count))
    return cues, options.trials or trial_count


def _resolve_layers(layer_names: Sequence[str], backbone: Backbone) -> dict[str, list[Site]]:
    """Map each requested layer's result name to its sites, ordered by site count and then by depth."""
    sites, layers = backbone.sites, dict[str, list[Site]]()
    last_index = len(sites) - 1
    aliases = {"middle": sites[last_index // 2], "late": sites[last_index - max(1, len(sites) // 6)]}
    for name in layer_names:
        if name == "all":
            layers |= {site.name: [site] for site in sites}
        elif name in aliases.keys() - {site.name for site in sites}:
            layers[aliases[name].name] = [aliases[name]]
        else:
            members = backbone.site_set(name)
            layers[name if name == "together" else "+".join(site.name for site in members)] = members
    return dict(sorted(layers.items(), key=lambda item: (len(item[1]), sites.index(item[1][0]))))


def _find_unreachable_cells(
    mechanisms: Sequence[Mechanism], layers: dict[str, list[Site]], backbone: Backbone, can_skip: bool
) -> list[CellKey]:
    """Return the (mechanism, layer) cells at which a gain over patches cannot change the features.

    Such a cell raises an InputError unless `can_skip` is true and the mechanism works at some other site.
    """
    cells = []
    for mechanism, (layer, sites) in product(mechanisms, layers.items()):
        if not can_reach_features(mechanism.sources, sites):
            if not (can_skip and can_reach_features(mechanism.sources, backbone.sites)):
                source = next(source for source in mechanism.sources if source.varies_over_grid)
                check_patch_reach(source, sites)
            cells.append(CellKey(mechanism.name, layer))
    return cells


def _build_paradigms(
    options: SweepOptions, renderer: StimulusRenderer, table: StimulusTable | None
) -> list[Paradigm]:
    """Build a paradigm per task, detection first; by default, those that `table` or the corpus support."""
    corpus, tasks, display, factors = renderer.corpus, options.task, options.display, options.factor_values
    if table:
        tasks = tasks or (infer_table_task(table, corpus),)
        display = display or ("array" if any(table.trials["place"]) else None)
    elif not tasks:  # readout needs a label or a position to report
        has_places = resolve_conditions(corpus, display, factors, Position()).standard.places
        tasks = ("detection", "readout") if corpus.report_word or has_places else ("detection",)
    paradigms = [Paradigm(renderer, task, display, factors, options.fit_in) for task in tasks]
    _check_unique_names("tasks", (paradigm.name for paradigm in paradigms))
    return sorted(paradigms, key=lambda paradigm: paradigm.name != "detection")


def _check_unique_names(kind: str, names: Iterable[str]) -> None:
    """Raise an InputError for a duplicate in `names`. `kind` is the plural noun for the message."""
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two {kind} are called {duplicates[0]}; give each a unique name")


def _validate_and_hash_components(plan: SweepPlan) -> list[str]:
    """Run every mechanism, task and display on sample input, and return hashes of their behaviour."""
    sites, hashes = plan.sites, []
    for mechanism, site in product(plan.mechanisms, sites):
        get_rule_point(mechanism.rule, site)  # raises if the rule cannot act at the site
    for mechanism in plan.mechanisms:
        validate = partial(validate_user_components, mechanism, sites, plan.corpus.categories)
        validate()
        components = [mechanism.sources, mechanism.rule, mechanism.control]
        hashes.append(hash_code(components, run_once=validate).portable_key)
    for trial_list in plan.trial_lists:
        trial_list.validate_task(plan.backbone)
        for block, mechanism in product(trial_list.blocks, plan.mechanisms):
            check_mechanism(mechanism, plan.backbone, sites, trial_list.paradigm, block.trials)
        hashes += trial_list.validate_and_hash_display()
    return hashes


def _add_keys(plan: SweepPlan, component_hashes: Sequence[str]) -> SweepPlan:
    """Return `plan` with its data digest, portable key and code hashes (`component_hashes`, the model's)."""
    options, backbone, trial_list = plan.options, plan.backbone, plan.trial_lists[0]
    data_digest = plan.corpus.digest(plan.corpus.items, backbone.frontend.form)
    if table := plan.stimulus_table:
        blocks = [[block.trials.key, block.answers, block.trials.half] for block in trial_list.blocks]
        data_digest = hash_values(data_digest, blocks, table.trials.to_json())
    fit_settings = [options.seed, options.precision, options.fit_items, plan.fit_trials, plan.seeds]
    maskers = [display.background for display in trial_list.paradigm.conditions.displays]
    masker_hashes = [plan.renderer.get_masker(name).content_hash for name in maskers if name]
    portable_key = build_portable_key(
        data=data_digest,
        network=[backbone.digests().local_hash, plan.backbone_provider.get_training_key(backbone)],
        cues=plan.cues,
        trial_count=plan.trial_count,
        fit_settings=[*fit_settings, options.cue_clips, *options.fit_in, *masker_hashes],
        conditions=trial_list.conditions.drop_duplicates().to_dict("list"),
    )
    code_hashes = (*component_hashes, backbone.hash_state().portable_key)
    return replace(plan, user_code_hashes=code_hashes, data_digest=data_digest, portable_key=portable_key)
