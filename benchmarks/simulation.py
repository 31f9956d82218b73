"""Simulate results with a known effect and no network, to check the statistics or to plan a design."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from scipy.special import ndtr

BETAS = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)
_UNATTENDED_MARGIN = 0.5
_CHOICES = np.array(["a", "b", "c", "d"])


def simulate_task(
    task: str = "detection",
    *,
    effects: Mapping[str, Sequence[float]] | None = None,
    shift: float = 0.0,
    category_shift: float = 0.0,
    betas: Sequence[float] = BETAS,
    categories: int = 6,
    cued: int | None = None,
    trials: int = 60,
    sources: int = 15,
    items: int = 2,
    variance_fractions: tuple[float, float, float] = (0.1, 0.25, 0.25),
    memory: float = 0.5,
    networks: int = 1,
    network_sd: float = 0.0,
    seed: int = 0,
) -> xr.Dataset:
    """Simulate one task of a sweep, with the population's `true_accuracy` and `true_auc` as extra variables.

    A trial is correct if its margin is positive. The margin is normal with variance 1, and is the sum of
    random effects of the category, the target item, the distractor items and the trial.

    Args:
        task: "detection", or "readout" with four choices.
        effects: For each mechanism, an effect per layer. The mean margin gains effect × β·exp(1 − β).
        shift: The conservative bias of detection at β = 0, which falls linearly to 0 at β = 1.
        category_shift: The SD of a further such bias, drawn for each category.
        betas: The grid, increasing from 0.
        categories: The number of categories.
        cued: The number of them that are cued; by default all.
        trials: The number of trials per cued category.
        sources: The number of items per category.
        items: The number of items per trial.
        variance_fractions: The variances of the category, target and distractor effects.
        memory: The autocorrelation of each random effect across one unit of β, in an AR(1) process.
        networks: The number of seeds. Each has its own trial effects.
        network_sd: The SD of each of `effects` between seeds.
        seed: The seed of the random generator.
    """
    rng = np.random.default_rng(seed)
    effects = effects or {"tuning": (0.0, 0.25, 0.5)}
    effect, grid = np.array(list(effects.values()), float), np.array(betas, float)
    cued = cued or categories
    half = np.tile(np.arange(trials) // 2 % 2, (cued, 1))
    present = np.tile(np.arange(trials) % 2 == 0 if task == "detection" else np.ones(trials, bool), (cued, 1))
    source = _sample_sources(rng, half, present, categories, sources, items)

    def sample_effects(*shape: int) -> np.ndarray:
        """Sample standard normal effects as (attention, layer, β, *shape), equal in all cells at β = 0."""
        steps = [np.broadcast_to(rng.standard_normal(shape), (*effect.shape, *shape))]
        for rho in memory ** np.abs(np.diff(grid)):
            steps.append(rho * steps[-1] + np.sqrt(1 - rho**2) * rng.standard_normal(steps[-1].shape))
        return np.stack(steps, axis=2)

    category_variance, target_variance, distractor_variance = variance_fractions
    trial_variance = 1 - sum(variance_fractions) + target_variance * ~present
    is_distractor = (np.arange(items) > 0) | ~present[..., None]
    distractor_weights = is_distractor / np.sqrt(is_distractor.sum(axis=-1, keepdims=True))
    mean = _UNATTENDED_MARGIN + effect[..., None] * grid * np.exp(1 - grid)
    item_count = categories * sources
    margin = mean[..., None, None, None] + np.sqrt(category_variance) * sample_effects(1, cued, 1)
    margin = margin + np.sqrt(target_variance) * sample_effects(1, item_count)[..., source[..., 0]] * present
    distractor_effects = (sample_effects(1, item_count)[..., source] * distractor_weights).sum(axis=-1)
    margin = margin + np.sqrt(distractor_variance) * distractor_effects
    margin = margin + np.sqrt(trial_variance) * sample_effects(networks, cued, trials)
    profile = grid * np.exp(1 - grid)
    if network_sd:
        margin += rng.normal(0, network_sd, (*effect.shape, 1, networks, 1, 1)) * profile[:, None, None, None]
    margin_sd = np.hypot(1, network_sd * profile)

    cell_dims, trial_dims = ("attention", "layer", "beta"), ("category", "trial")
    score_dims, depths = (*cell_dims, "seed", *trial_dims), np.arange(1.0, effect.shape[1] + 1)
    result = xr.Dataset(
        {"swept": (cell_dims, np.ones(mean.shape, bool)), "half": (trial_dims, half)},
        {"attention": list(effects), "layer": [f"conv{depth:g}" for depth in depths], "beta": grid},
        {"task": task, "question": f"simulated {task}", "model": "no network", "data": "simulation"},
    ).assign_coords(depth=("layer", depths), category=[f"c{index}" for index in range(cued)])
    result["source"] = (*trial_dims, "item"), source
    if task == "detection":
        bias = shift * (grid - 1)
        scores = np.where(present, margin, -margin) + bias[:, None, None, None]
        if category_shift:
            scores += (grid - 1)[:, None, None, None] * rng.normal(0, category_shift, (cued, 1))
        result["score"], result["truth"] = (score_dims, scores), (trial_dims, present)
        score_sd = np.hypot(margin_sd, category_shift * (grid - 1))
        hit_rate, rejection_rate = ndtr((mean + bias) / score_sd), ndtr((mean - bias) / score_sd)
        result["true_accuracy"] = cell_dims, (hit_rate + rejection_rate) / 2
        # A present and an absent trial share their category and, occasionally, a distractor.
        distractor_count = (categories - 1) * sources / 2
        covariance = category_variance + distractor_variance * np.sqrt(items * (items - 1)) / distractor_count
        result["true_auc"] = cell_dims, ndtr(2 * mean / np.sqrt(2 + 2 * covariance + 4 * (margin_sd**2 - 1)))
    else:
        truth, result["choice"] = rng.choice(_CHOICES, half.shape), _CHOICES
        result["score"] = (*score_dims, "choice"), margin[..., None] * (truth[..., None] == _CHOICES)
        result["truth"], result["true_accuracy"] = (trial_dims, truth), (cell_dims, ndtr(mean / margin_sd))
    result.attrs |= {"builtin": 0, "notes": "", "chance": 1 / result.sizes.get("choice", 2)}
    return result if networks > 1 else result.squeeze("seed")


def _sample_sources(
    rng: np.random.Generator, half: np.ndarray, present: np.ndarray, categories: int, sources: int, items: int
) -> np.ndarray:
    """Sample (category, trial, item) ids. Targets cycle; distractors are the half's other-category items."""
    ids = np.arange(categories * sources)
    item_category, item_half = ids // sources, ids % sources % 2
    source = np.empty((*half.shape, items), int)
    for category, half_index in np.ndindex(len(half), 2):
        in_half = half[category] == half_index
        distractors = ids[(item_category != category) & (item_half == half_index)]
        source[category, in_half] = rng.permuted(np.tile(distractors, (in_half.sum(), 1)), axis=1)[:, :items]
        targets = ids[(item_category == category) & (item_half == half_index)]
        has_target = in_half & present[category]
        source[category, has_target, 0] = np.resize(targets, has_target.sum())
    return source
